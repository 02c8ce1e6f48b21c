"""Make a run on shared memory repeatable, by having the ranks take turns.

Each rank has a made-up clock in shared memory, and only the rank whose clock is lowest may go on:

    a rank moves its clock forward --> it wakes the rank that is now lowest --> it waits until it is lowest itself

Asynchronous workers take a seeded time for each gradient, as they would on a core each. Workers in step keep running
side by side, and only queue up for the lock and the queue, unless their forward passes write to shared buffers.
"""

import time

import numpy as np

from labkit.training.shared import Shared

_ROUND = 1 << 36  # on the clocks, longer than any rank takes between two meetings


class Turns:
    """One rank's turns. Until `start`, nobody waits."""

    def __init__(self, shared: Shared, rank: int, seed: list[int]) -> None:
        self._shared = shared
        self._rank = rank
        self._durations = np.random.default_rng(seed)
        self._is_on = self._is_asynchronous = self._shares_buffers = self._is_computing = False

    def start(self, asynchronous: bool, shares_buffers: bool) -> None:
        self._is_on = True
        self._is_asynchronous = asynchronous
        self._shares_buffers = shares_buffers
        self._move_to(0)

    def stop(self) -> None:
        self._move_to(2**63 - 1)
        self._is_on = False

    def begin_step(self) -> None:
        if self._is_asynchronous:
            self.before_update()
            self._wait()
            self._is_computing = True
        elif self._is_on:
            self.meet()
            if self._shares_buffers:
                self._wait()

    def before_update(self) -> None:
        """An asynchronous worker's gradient is ready, so its clock moves on by the time that this took."""
        if self._is_computing and not self._shared.lock.depth:
            self._is_computing = False
            self._move_to(self._clock + int(self._durations.integers(800, 1200)))
            self._wait()

    def before_write(self) -> None:
        if not self._shared.lock.depth:
            self.before_update()
            self._wait()

    def after_write(self) -> None:
        if not (self._is_asynchronous or self._shared.lock.depth):
            self._move_to(self._clock + 1)

    def before_get(self) -> None:
        if self._is_on and self._is_asynchronous:
            raise ValueError("With repeatable=True one asynchronous worker runs at a time, so none can wait in get().")
        self._move_to(self._clock // _ROUND * _ROUND + _ROUND // 2)

    def meet(self) -> None:
        """This rank is about to wait for the others, so let them all catch up."""
        self._move_to((self._clock // _ROUND + 1) * _ROUND)

    @property
    def _clock(self) -> int:
        return self._shared.clocks[self._rank]

    def _lowest_rank(self) -> int:
        clocks = self._shared.clocks.tolist()
        return clocks.index(min(clocks))

    def _move_to(self, clock: int) -> None:
        if self._is_on:
            self._shared.clocks[self._rank] = clock
            own, _ = self._shared.wakeups[self._rank]
            while own.poll():
                own.recv_bytes()
            _, lowest = self._shared.wakeups[self._lowest_rank()]
            lowest.send_bytes(b"")

    def _wait(self) -> None:
        while self._is_on and self._lowest_rank() != self._rank:
            began = time.monotonic()
            own, _ = self._shared.wakeups[self._rank]
            if own.poll(0.1):
                own.recv_bytes()
            self._shared.waited += time.monotonic() - began
