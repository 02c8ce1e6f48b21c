"""A process's latest rows, in a mapped file of a fixed size, so that they outlive its death.

The file holds a header, then the signatures as lines of JSON, then the rows, of which the newest replace the oldest.
"""

import functools
import math
import mmap
import operator
import os
import struct
import threading
import time

import msgspec
import numpy as np

from labkit.watch.record import ROW_TYPE, Call, Log, Signature

VERSION = 1  # of this layout, which recorded folders hold
CAPACITY = 100_000
RING_BYTES = 16 << 20  # only the pages that are written take room
_MAGIC = b"labkit\0\0"
_HEADER = struct.Struct("<8sq64sq2d")  # magic, version, the process's name, its rank, Log.queued
_COUNTS = struct.Struct("<3q")  # rows written, calls among them, bytes of signatures
_ROW = struct.Struct("<7q9d")
_TIMES = struct.Struct("<9d")  # the end of a row
_numbers_of = operator.attrgetter(*(ROW_TYPE.names or ())[1:])  # all of a row but its signature
_by_clock = operator.itemgetter(0, 3, 6, 1, 4, 7, 2, 5, 8)  # three readings of three clocks, in a row's order
_SIGNATURES_AT = _HEADER.size + _COUNTS.size
_ROWS_AT = RING_BYTES - CAPACITY * _ROW.size
_SPARE = 1 << 16  # for the bare signatures that stand in once the room for full ones is used up


def ring_bytes(capacity: int) -> int:
    return _ROWS_AT + capacity * _ROW.size


class Ring:
    def __init__(self, fd: int, capacity: int = CAPACITY) -> None:
        self._memory = mmap.mmap(fd, ring_bytes(capacity))
        self._capacity = capacity
        self._lock = threading.RLock()
        self._numbers: dict[Signature, int] = {}
        self._rows = self._calls = self._signature_bytes = 0
        self._opened, self._queued = 0.0, (math.nan, math.nan)

    def begin(self, rank: int, queued: float) -> None:
        """Forget what was written: a new piece of work begins."""
        with self._lock:
            self._numbers.clear()
            self._rows = self._calls = self._signature_bytes = 0
            self._opened, self._queued = time.monotonic(), (queued, math.nan)
            _COUNTS.pack_into(self._memory, _HEADER.size, 0, 0, 0)
            self.name(rank)

    def end(self, rank: int, queued: float) -> None:
        self._queued = self._queued[0], queued
        self.name(rank)

    def name(self, rank: int) -> None:
        process = f"{os.getpid()}@{os.uname().nodename}".encode()
        _HEADER.pack_into(self._memory, 0, _MAGIC, VERSION, process, rank, *self._queued)

    def add(self, call: Call) -> None:
        with self._lock:
            call.index = self._rows
            self._rows += 1
            self._calls += call.signature.kind == "call"
            self.update(call)
            _COUNTS.pack_into(self._memory, _HEADER.size, self._rows, self._calls, self._signature_bytes)

    def withdraw(self, call: Call) -> None:
        """torch refused its arguments, so it never was a call."""
        with self._lock:
            call.signature, call.seq = call.signature._replace(kind="refused"), 0
            self._calls -= 1
            self.update(call)
            _COUNTS.pack_into(self._memory, _HEADER.size, self._rows, self._calls, self._signature_bytes)

    def update(self, call: Call) -> None:
        with self._lock:
            if call.start >= self._opened and call.index >= self._rows - self._capacity:
                self.set_row(call.index, self.number(call.signature), *_numbers_of(call))

    def add_row(self, *row: float) -> int:
        """Add a call that is given as the numbers of ROW_TYPE. Returns its index."""
        with self._lock:
            index = self._rows
            self._rows += 1
            self._calls += 1
            self.set_row(index, *row)
            _COUNTS.pack_into(self._memory, _HEADER.size, self._rows, self._calls, self._signature_bytes)
        return index

    def set_row(self, index: int, *row: float) -> None:
        _ROW.pack_into(self._memory, _ROWS_AT + index % self._capacity * _ROW.size, *row)

    def set_times(self, index: int, start: tuple, blocked: tuple, end: tuple) -> None:
        """Each of the three is a reading of the clocks."""
        at = _ROWS_AT + (index % self._capacity + 1) * _ROW.size - _TIMES.size
        _TIMES.pack_into(self._memory, at, *_by_clock(start + blocked + end))

    def number(self, signature: Signature) -> int:
        if (known := self._numbers.get(signature)) is not None:
            return known
        line, at = msgspec.json.encode(signature) + b"\n", _SIGNATURES_AT + self._signature_bytes
        bare = Signature(signature.op if signature.kind == "call" else signature.kind, kind=signature.kind)
        if at + len(line) > _ROWS_AT - _SPARE and signature != bare:
            return self.number(bare)
        self._memory[at : at + len(line)] = line
        self._signature_bytes += len(line)
        return self._numbers.setdefault(signature, len(self._numbers))

    def calls_made(self) -> int:
        return _COUNTS.unpack_from(self._memory, _HEADER.size)[1]

    def read(self) -> Log:
        return read_log(self._memory, self._capacity)

    def close(self) -> None:
        self._memory.close()


def read_log(memory: mmap.mmap | bytes, capacity: int = CAPACITY) -> Log:
    """A copy of a ring, which its process may still be writing. Of one that was cut off, the rows that are left."""
    magic, version, process, rank, *queued = _HEADER.unpack_from(memory)
    if magic == bytes(8):  # its process has not begun
        return Log()
    if (magic, version) != (_MAGIC, VERSION):
        raise ValueError(f"this is not a labkit record of format {VERSION}")
    written, calls_made, signature_bytes = _COUNTS.unpack_from(memory, _HEADER.size)
    lines = memory[_SIGNATURES_AT : _SIGNATURES_AT + signature_bytes].split(b"\n")[:-1]
    signatures = [_signature(line) for line in lines]
    kept = min(written, capacity)
    data = memory[_ROWS_AT : _ROWS_AT + kept * _ROW.size]
    rows = np.frombuffer(data, ROW_TYPE, count=len(data) // _ROW.size)
    rows = np.roll(rows, kept - written) if len(rows) == kept else rows[: written % capacity or None]
    first = written - kept if len(data) == kept * _ROW.size else written - written % capacity
    name = process.rstrip(b"\0").decode(errors="replace")
    return Log(name, rank, signatures, first, calls_made, tuple(queued), rows[rows["signature"] < len(signatures)])


@functools.lru_cache(maxsize=4096)  # a thousand ranks write the same lines
def _signature(line: bytes) -> Signature:
    return msgspec.json.decode(line, type=Signature)
