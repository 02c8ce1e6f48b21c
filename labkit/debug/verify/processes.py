"""Make a process one of the ranks, or one of the two references that stand for the one process."""

import contextlib
import os
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from labkit.common.frames import is_users, users_place, walk
from labkit.common.patches import wrap
from labkit.common.tensors import fingerprint, is_shared, plain
from labkit.debug.verify.alone import call_alone, stay_alone
from labkit.debug.verify.exchange import CLOSED, Plan, Step
from labkit.debug.verify.files import Diversion
from labkit.debug.verify.observer import Observer, Stop
from labkit.debug.verify.rows import GivenRows, KeptRows
from labkit.debug.verify.sketches import whole
from labkit.world import attach, exiting

_PERTURBATION = 2e-6  # of each weight: 16 times float32's resolution
_PATIENCE = 10.0  # seconds that a rank may be a whole step behind another, before they count as not stepping together

_observer: Observer | None = None


def set_up(plan: Plan) -> None:
    """Called before a script, and again in each worker that it starts, which it may do several times."""
    _observe(plan).number = plan.exchange.get(f"next{plan.side}") or 1


def _observe(plan: Plan) -> Observer:
    """A forked worker has its parent's observer and patches."""
    global _observer
    if plan.is_quiet:
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    if not _observer:
        assert attach.link
        torch.compiler.set_stance("force_eager")  # a compiled graph has no room for the hooks
        if "RANK" in os.environ:  # so that what a program leaves unseeded is in the references as in rank 0
            for seed in torch.manual_seed, np.random.seed, random.seed:
                seed(271828 + int(os.environ["RANK"]))
        folder = plan.exchange.folder
        Diversion(folder / f"files{plan.side}", folder, attach.link.setup.scratch)
        _observer = Reference(plan) if plan.side else Rank(plan)
    return _observer


def call(plan: Plan, fn: Callable, *args: Any) -> Any:
    """The work of each process when a function is verified."""
    _observe(plan)
    with contextlib.suppress(Stop):
        return call_alone(fn, plan.ranks, *args) if plan.side else fn(*args)


class Rank(Observer):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        KeptRows(self)
        wrap(exiting, "ending_of", self._end)
        self._world_size = 0
        self._checksum = 0  # of the traced tensor
        self._place = users_place()  # of the line that is running, while that tensor is traced

    def _is_heard(self) -> bool:
        return dist.is_initialized() and dist.get_world_size() > 1 and not self.exchange.has(CLOSED)

    def share_weights(self, model: int, tensors: dict[str, torch.Tensor]) -> None:
        values = {name: whole(value) for name, value in tensors.items()}
        if self._is_heard() and dist.get_rank() == 0:
            self.exchange.put(f"{self.number}-weights-{model}", values)
        if self.plan.traced in tensors and self.plan.steps == 1:
            self._start_tracing()

    def report(self, step: Step) -> None:
        if not self._is_heard():
            return
        exchange, own = self.exchange, dist.get_rank()
        step.world_size = self._world_size = dist.get_world_size()
        if own == 0:
            exchange.put("next0", self.number + 1)
        exchange.put(f"{self.number}-rank-{own}", step)
        if not self._wait_for_the_others(_PATIENCE):
            exchange.put(CLOSED)  # the rank that is behind may be waiting for this one
        exchange.wait(lambda: not exchange.has(f"{self.number - 1}-rank-{own}"))
        if self.plan.traced and self.number + 1 == self.plan.steps:
            self._start_tracing()

    def _wait_for_the_others(self, patience: float) -> bool:
        """Until every rank has reported the step before the one that is under way, or the judge has taken it."""
        reports = [f"{self.number - 1}-rank-{rank}" for rank in range(self._world_size)]
        return self.exchange.wait(lambda: len(set(map(self.exchange.has, reports))) < 2, patience)

    def _end(self, ending_of: Callable, error: BaseException | None, *args: Any, **kwargs: Any) -> Any:
        """An error ends the launch, and a slower rank has yet to report the step that may explain it."""
        if isinstance(error, Exception):
            self._wait_for_the_others(_PATIENCE / 3)
        return ending_of(error, *args, **kwargs)

    def _start_tracing(self) -> None:
        """Look at the traced tensor between the user's lines, which finds a write however it is made."""
        self._checksum = self._traced_checksum()
        self._place = users_place()
        sys.settrace(self._trace)
        for frame in walk(sys._getframe()):
            frame.f_trace = self._trace

    def _traced_checksum(self) -> int:
        """Any process may write to shared memory, so a change there tells nothing of this one's lines."""
        found = (self.tensors_of(model).get(self.plan.traced) for model in range(len(self.models)))
        return fingerprint([tensor for tensor in found if not is_shared(tensor)])

    def _trace(self, frame: FrameType, event: str, _: Any) -> Callable | None:
        filename = frame.f_code.co_filename
        if not is_users(filename) or filename == "<string>":  # generated code has no line to show
            return None
        checksum = self._traced_checksum()
        if checksum != self._checksum:
            self.step.writes.append((checksum, self._place))
        self._checksum = checksum
        self._place = users_place(frame.f_back if event == "return" else frame)
        return self._trace


class Reference(Observer):
    """Takes each step after the ranks have, from their rows and their weights.

    One reference has each weight a little above rank 0's where the other has it a little below. The mean of their
    results is one process's, and the gap between them shows how far rounding can move that result. Where rounding
    could tip a ReLU either way, the two fall on either side of it.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        stay_alone(plan.ranks)
        self._rows = GivenRows(self, self._steps_of_ranks)
        self._theirs: list[Step] | None = None
        self._own_rates: dict[int, tuple[dict, Any]] = {}  # by the id of a group of parameters

    def _steps_of_ranks(self) -> list[Step]:
        if self._theirs is None:
            self._theirs = self.exchange.steps_of_ranks(self.number)
            if self._theirs:
                self._rows.add(self._theirs)
        return self._theirs

    def share_weights(self, model: int, tensors: dict[str, torch.Tensor]) -> None:
        given = self._steps_of_ranks() and self.exchange.get(f"{self.number}-weights-{model}")
        generator = torch.Generator().manual_seed(0)
        for name, value in tensors.items():
            if given and name in given and given[name].shape == value.shape:
                own = plain(value).data  # which autograd does not count as a change
                own.copy_(given[name])
                if value.requires_grad:
                    signs = torch.randn(own.shape[1:] or own.shape, generator=generator, device="cpu").sign()
                    own.mul_(1 + self.plan.side * _PERTURBATION * signs.to(own.device))
                self.look_at(name, value, "start")

    def share_settings(self, name: str, group: dict[str, Any]) -> None:
        for step in reversed(self._steps_of_ranks()):
            self._own_rates.setdefault(id(group), (group, group.get("lr")))
            group.update(step.settings.get(name, {}))

    def report(self, step: Step) -> None:
        for group, rate in self._own_rates.values():  # a scheduler works out the next one from it
            group["lr"] = rate
        step.world_size = len(self._steps_of_ranks())
        self._rows.end_step(step)
        self.exchange.put(f"next{self.plan.side}", self.number + 1)
        self.exchange.put(f"{self.number}-reference{self.plan.side}", step)
        if not self._theirs:
            raise Stop
        self._theirs = None
        self._own_rates = {}
