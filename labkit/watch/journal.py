"""A rank's latest calls, in shared memory of a fixed size, so that they outlive a crash."""

import io
import mmap
import pickle
import struct
import threading
from typing import NamedTuple

import numpy as np

from labkit.watch.board import BOARD_BYTES
from labkit.watch.calls import Call, Note

CAPACITY = 100_000
_INTEGERS, _TIMES = ("note", "peer", "tag", "size", "nbytes", "seq"), ("start", "blocked", "end")
ROW_TYPE = np.dtype([(name, "i8") for name in _INTEGERS] + [(name, "f8") for name in _TIMES])
_ROW = struct.Struct("6q3d")
_HEADER = struct.Struct("3q")  # rows written, calls among them, bytes of notes
_NOTES_AT = _HEADER.size + CAPACITY * _ROW.size
_BYTES = 12 << 20
_SPARE = 1 << 16  # for the plain notes that stand in once the space for notes is used up


def memory_needed(ranks: int) -> int:
    """For the board and every journal. Only the pages that are written take memory."""
    return BOARD_BYTES + ranks * _BYTES


class Pages(NamedTuple):
    """A copy of a journal."""

    rows: np.ndarray
    notes: list[Note]
    first_index: int
    calls_made: int


class Journal:
    def __init__(self, fd: int, rank: int) -> None:
        self._memory = mmap.mmap(fd, _BYTES, offset=memory_needed(rank))
        self._lock = threading.RLock()
        self._note_ids: dict[Note, int] = {}
        self._rows = self._calls = self._note_bytes = 0
        self._opened = 0.0

    def clear(self, now: float) -> None:
        with self._lock:
            self._note_ids.clear()
            self._rows = self._calls = self._note_bytes = 0
            self._opened = now
            _HEADER.pack_into(self._memory, 0, 0, 0, 0)

    def add(self, call: Call) -> None:
        with self._lock:
            call.index = self._rows
            self._rows += 1
            self._calls += call.note.op != "span"
            self.update(call)
            _HEADER.pack_into(self._memory, 0, self._rows, self._calls, self._note_bytes)

    def update(self, call: Call) -> None:
        with self._lock:
            if call.start >= self._opened and call.index >= self._rows - CAPACITY:
                offset = _HEADER.size + call.index % CAPACITY * _ROW.size
                integers = self._note_id(call.note), call.peer, call.tag, call.size, call.nbytes, call.seq
                _ROW.pack_into(self._memory, offset, *integers, call.start, call.blocked, call.end)

    def _note_id(self, note: Note) -> int:
        if (known := self._note_ids.get(note)) is not None:
            return known
        data = pickle.dumps(note)
        at = _NOTES_AT + self._note_bytes
        if at + len(data) > _BYTES - _SPARE and note != (plain := Note(note.op, ("", 0))):
            return self._note_id(plain)
        self._memory[at : at + len(data)] = data
        self._note_bytes += len(data)
        return self._note_ids.setdefault(note, len(self._note_ids))

    def calls_made(self) -> int:
        return _HEADER.unpack_from(self._memory)[1]

    def read(self) -> Pages:
        written, calls_made, note_bytes = _HEADER.unpack_from(self._memory)
        kept = min(written, CAPACITY)
        rows = np.frombuffer(self._memory[_HEADER.size : _HEADER.size + kept * _ROW.size], ROW_TYPE)
        stream = io.BytesIO(self._memory[_NOTES_AT : _NOTES_AT + note_bytes])
        notes = []
        while stream.tell() < note_bytes:
            notes.append(pickle.load(stream))
        rows = np.roll(rows, kept - written)
        return Pages(rows[rows["note"] < len(notes)], notes, written - kept, calls_made)  # the rank may still write

    def close(self) -> None:
        self._memory.close()
