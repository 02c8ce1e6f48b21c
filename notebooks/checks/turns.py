"""Make races happen every time, by letting one rank run at a time.

A rank gives up its turn when it asks for the lock, releases it, enters a collective or is done. When the ranks run in
step, what a rank wrote without the lock lands only after the others have had their turn, as if they had all run at
once. That works on the memory itself, so it holds for torch, numpy and pickle alike. An answer without a race cannot
tell any of it from chance. Only the rank whose turn it is changes the state, which therefore needs no lock of its own.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.common.tensors import tensors_in

Order = Literal["in step", "rank 0 ahead", "rank 0 behind"]
_NOBODY = -1


class NeverReleased(RuntimeError):
    pass


class Write(NamedTuple):
    moment: int
    tensor: int  # its place among the shared ones
    zeroed: bool
    overwrote: bool  # it wiped out what another rank had written meanwhile


@dataclass
class Outcome:
    """What one rank returned, and what was seen of it."""

    value: Any = None
    writes: list[Write] = field(default_factory=list)
    collectives: int = 0
    largest_tensor: int = 0  # in elements, of those that it made


class Turns:
    """Made in the notebook's process, and given to every rank. The first `prompt` tensors are written without delay."""

    def __init__(self, ranks: int, shared: Iterable[torch.Tensor], order: Order = "in step", prompt: int = 0) -> None:
        self.ranks = ranks
        self.shared = [tensor.detach() for tensor in shared]
        self.order = order
        self.prompt = prompt if order == "in step" else len(self.shared)
        # Its rows: whose turn it is, who holds the lock, who wants it, each rank's collectives, who is done, a clock.
        self.state = torch.zeros(6, ranks, dtype=torch.int64).share_memory_()
        self.state[0, 0] = ranks - 1 if order == "rank 0 behind" else 0
        self.state[1, 0] = _NOBODY

    def take(self, work: Callable[["Lock"], Any]) -> Outcome:
        """In a rank: do `work(lock)` in turns with the other ranks."""
        seat = Seat(self)
        with _Operations(seat, self.shared):
            seat.resume()
            seat.outcome.value = work(Lock(seat))
        seat.land()
        seat.done[seat.rank] = True
        seat.pass_on()
        return seat.outcome


def with_lock(answer: Callable[..., Any], turns: Turns, *calls: tuple) -> Outcome:
    """A driver that calls the answer with each tuple of arguments, and the lock last."""
    return turns.take(lambda lock: [answer(*arguments, lock) for arguments in calls])


class Seat:
    """One rank's view of the turns."""

    def __init__(self, turns: Turns) -> None:
        self.rank = dist.get_rank()
        self.outcome = Outcome()
        self._turns = turns
        self._turn, self.holder, self.wants_lock, self.collectives, self.done, self._moment = turns.state.numpy()
        self._memory = [tensor.numpy() for tensor in turns.shared]  # numpy's writes do not alarm autograd
        self._before: list[np.ndarray] = []

    @property
    def has_lock(self) -> bool:
        return self.holder[0] == self.rank

    def switch(self) -> None:
        self.pass_on()
        self.resume()

    def pass_on(self) -> None:
        ranks = self._turns.ranks
        queue = {
            "in step": [(self.rank + ahead) % ranks for ahead in range(1, ranks + 1)],
            "rank 0 ahead": list(range(ranks)),
            "rank 0 behind": list(reversed(range(ranks))),
        }[self._turns.order]
        self._turn[0] = next(filter(self._can_move, queue), _NOBODY)

    def resume(self) -> None:
        while self._turn[0] != self.rank:
            if self._turn[0] == _NOBODY:
                if self.wants_lock[self.rank]:
                    raise NeverReleased(f"rank {self.rank} waits for the lock, and rank {self.holder[0]} keeps it.")
                break  # into a collective that cannot end, for labkit to diagnose
            time.sleep(0.0002)
        self._before = [array.copy() for array in self._memory]

    def land(self) -> None:
        """Note what this turn wrote. Without the lock, take it back first and let the other ranks go."""
        olds = self._before
        news = [array.copy() for array in self._memory]
        written = [at for at, (old, new) in enumerate(zip(olds, news)) if old.tobytes() != new.tobytes()]
        delayed = [at for at in written if at >= self._turns.prompt and not self.has_lock]
        for at in delayed:
            self._memory[at][...] = olds[at]
        if delayed:
            self.switch()
        self._moment[0] += 1
        for at in written:
            array = self._memory[at]
            changed = news[at] != olds[at]
            overwrote = at in delayed and bool((changed & (array != olds[at])).any())
            if at in delayed:
                np.copyto(array, news[at], where=changed)
            self.outcome.writes.append(Write(int(self._moment[0]), at, not news[at].any(), overwrote))
        self._before = [array.copy() for array in self._memory]

    def take_lock(self, block: bool) -> bool:
        if block and self.holder[0] != _NOBODY:
            self.wants_lock[self.rank] = True
            self.switch()
            self.wants_lock[self.rank] = False
        is_free = bool(self.holder[0] == _NOBODY)
        if is_free:
            self.holder[0] = self.rank
        return is_free

    def _can_move(self, rank: int) -> bool:
        in_collective = self.collectives[rank] > self.collectives.min()
        locked_out = self.wants_lock[rank] and self.holder[0] != _NOBODY
        return not (self.done[rank] or in_collective or locked_out)


class Lock:
    """Behaves as multiprocessing.Lock does, and raises where that would wait for ever."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    def acquire(self, block: bool = True, timeout: float | None = None, *, blocking: bool = True) -> bool:
        self.seat.land()
        self.seat.switch()
        return self.seat.take_lock(block and blocking and timeout != 0)

    def release(self) -> None:
        if self.seat.holder[0] == _NOBODY:
            raise ValueError("lock released too many times")
        self.seat.land()
        self.seat.holder[0] = _NOBODY
        self.seat.switch()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class _Operations(TorchDispatchMode):
    """Sees the collectives of the rank's thread, and the tensors that it makes."""

    def __init__(self, seat: Seat, shared: list[torch.Tensor]) -> None:
        super().__init__()
        self._seat = seat
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in shared}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        seat = self._seat
        outcome = seat.outcome
        if op.namespace != "c10d":
            value = op(*args, **kwargs or {})
            made = [tensor.numel() for tensor in tensors_in(value) if self._is_private(tensor)]
            outcome.largest_tensor = max([outcome.largest_tensor, *made])
            return value
        if "barrier" not in op.name():
            raise RuntimeError("This exercise is about shared memory: use the lock and dist.barrier() alone.")
        seat.land()
        seat.collectives[seat.rank] += 1
        outcome.collectives += 1
        seat.pass_on()
        work = op(*args, **kwargs or {})
        seat.resume()
        return work

    def _is_private(self, value: Any) -> bool:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_dense and value.untyped_storage().data_ptr() not in self._addresses
