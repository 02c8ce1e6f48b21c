"""Shared memory where the first rank to reach a call posts its terms, for the others to compare with theirs."""

import fcntl
import functools
import hashlib
import mmap
import struct
import threading
from typing import NamedTuple

_SLOT = struct.Struct("qqqh?5x")  # channel, seq, terms, rank, accepted
_ACCEPTED_AT = struct.calcsize("qqqh")
_SLOTS = 1 << 16  # a slot that is reused too early loses a comparison, and never makes a wrong one
AGREEMENT_BYTES = _SLOT.size * _SLOTS

Terms = tuple[int, int, int]  # the digest of a channel, a call's number on it, and the digest of what must agree


class Conflict(NamedTuple):
    rank: int
    accepted: bool  # False while torch may still reject that rank's call


@functools.lru_cache(maxsize=4096)
def digest(value: object) -> int:
    """The same in every process, which hash() is not."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little", signed=True)


class Agreement:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, AGREEMENT_BYTES)
        self._fd, self._threads = fd, threading.Lock()

    def post(self, rank: int, terms: list[Terms], accepted: bool) -> Conflict | None:
        """Post all the terms, or none if an earlier rank's differ.

        A rank that differs never enters the call, so every rank inside it agrees with the first.
        """
        if len(terms) == 1 and _SLOT.unpack_from(self._memory, _offset(terms[0]))[:3] == terms[0]:
            return None  # the others are waiting for this rank, so it saves them the lock
        with self._threads:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)  # the kernel releases it if this rank dies
            try:
                vacant = []
                for own in terms:
                    channel, seq, posted, poster, settled = _SLOT.unpack_from(self._memory, _offset(own))
                    if (channel, seq) != own[:2]:
                        vacant.append(own)
                    elif posted != own[2]:
                        return Conflict(poster, settled)
                for own in vacant:
                    _SLOT.pack_into(self._memory, _offset(own), *own, rank, accepted)
                return None
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def post_without_lock(self, rank: int, terms: list[Terms], accepted: bool) -> bool:
        """Whether an earlier rank's one term differs. Two ranks that post in the same microsecond miss each other."""
        (own,) = terms
        at = _offset(own)
        channel, seq, posted, _, _ = _SLOT.unpack_from(self._memory, at)
        if seq == own[1] and channel == own[0]:
            return posted != own[2]
        _SLOT.pack_into(self._memory, at, *own, rank, accepted)
        return False

    def settle(self, rank: int, terms: list[Terms], accepted: bool) -> None:
        """Confirm this rank's terms, or withdraw them because torch rejected the call."""
        for own in terms:
            at = _offset(own)
            if _SLOT.unpack_from(self._memory, at)[:4] == (*own, rank):
                if accepted:
                    self._memory[at + _ACCEPTED_AT] = 1
                else:
                    self._memory[at : at + 8] = bytes(8)  # no channel: the slot is vacant again


def _offset(terms: Terms) -> int:
    return (terms[0] + terms[1]) % _SLOTS * _SLOT.size
