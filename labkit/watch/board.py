"""Shared memory where the first rank to reach a call posts its terms, for the others to compare with theirs."""

import fcntl
import functools
import hashlib
import mmap
import struct
import threading
from typing import NamedTuple

_SLOT = struct.Struct("QQQh?5x")  # channel, seq, terms, rank, accepted
_ACCEPTED_AT = struct.calcsize("QQQh")
_SLOTS = 1 << 16  # a slot that is reused too early loses a comparison, and never makes a wrong one
BOARD_BYTES = _SLOT.size * _SLOTS


class Claim(NamedTuple):
    channel: int
    seq: int
    terms: int


class Rival(NamedTuple):
    rank: int
    accepted: bool  # False while torch may still reject the rival's call


@functools.lru_cache(maxsize=4096)
def digest(value: object) -> int:
    """The same in every process, which hash() is not."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")


class Board:
    def __init__(self, fd: int, rank: int) -> None:
        self._rank = rank
        self._memory = mmap.mmap(fd, BOARD_BYTES)
        self._lock = _Lock(fd)

    def post(self, claims: list[Claim], accepted: bool) -> Rival | None:
        """Post all the claims, or none if an earlier rank's terms differ.

        A rank that differs never enters the call, so every rank inside it agrees with the first.
        """
        with self._lock:
            vacant = []
            for claim in claims:
                channel, seq, terms, rank, settled = _SLOT.unpack_from(self._memory, _offset(claim))
                if (channel, seq) != claim[:2]:
                    vacant.append(claim)
                elif terms != claim.terms:
                    return Rival(rank, settled)
            for claim in vacant:
                _SLOT.pack_into(self._memory, _offset(claim), *claim, self._rank, accepted)
        return None

    def settle(self, claims: list[Claim], accepted: bool) -> None:
        """Confirm this rank's claims, or withdraw them because torch rejected the call."""
        for claim in claims:
            at = _offset(claim)
            if _SLOT.unpack_from(self._memory, at)[:4] != (*claim, self._rank):
                continue
            if accepted:
                self._memory[at + _ACCEPTED_AT] = 1  # one byte needs no lock
            else:
                with self._lock:
                    _SLOT.pack_into(self._memory, at, 0, 0, 0, 0, False)


class _Lock:
    """Between threads and between processes. The kernel releases it if its rank dies."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._threads = threading.Lock()

    def __enter__(self) -> None:
        self._threads.acquire()
        fcntl.lockf(self._fd, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN)
        self._threads.release()


def _offset(claim: Claim) -> int:
    return (claim.channel + claim.seq) % _SLOTS * _SLOT.size
