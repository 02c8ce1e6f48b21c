"""Put steps and evaluations in the record where no collective would show them, and say which of them overlapped."""

import multiprocessing.synchronize
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.common.tensors import is_shared
from labkit.common.words import counted
from labkit.debug.checks.check import Check, Evidence
from labkit.debug.checks.ledger import Step
from labkit.debug.checks.listeners import after, before
from labkit.debug.checks.torch_internals import FORWARD, parameters
from labkit.watch.origins import identify
from labkit.watch.record import Call, Signature


class Activity(Check):
    """An evaluation is a run of a shared model's forward passes in one no_grad block, with no lock or wait between.

    Each pass is a row, whose `tag` numbers its evaluation. A step's `size` is 1 if it stepped shared memory.
    """

    kind = "activity"
    warns = False
    listens_from = "on_shared"
    _has_shared = False
    _has_group = False

    def on_begin(self) -> None:
        self._evaluation = 0
        self._forward: tuple[nn.Module, float] | None = None  # the outermost that is running, and since when
        self._has_evaluated = False

    def on_step(self, step: Step) -> None:
        if step.is_examined:
            self._has_group = dist.is_initialized()
        if not step.by_hand and (self._has_shared or not self._has_group):
            self._evaluation += 1
            has_changed_shared = step.changed and any(entry.memory for entry in step.entries)
            self._add_row(Signature("step", step.place, kind="step"), step.start, size=has_changed_shared)

    def on_shared(self) -> None:
        self._has_shared = True

    @before(torch.no_grad, "__enter__")
    @before(torch.inference_mode, "__enter__")
    @before(multiprocessing.synchronize.SemLock, "__enter__")
    @before(multiprocessing.synchronize.Condition, "wait")
    def _begin_evaluation(self, *args: Any, **kwargs: Any) -> None:
        self._evaluation += 1

    @before(*FORWARD)
    def _before_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        is_outermost = not self._forward or self._forward[0] is module  # the same one again, after it has raised
        if is_outermost and not torch.is_grad_enabled() and is_shared(next(parameters(module), ("", None))[1]):
            self._forward = module, time.monotonic()

    @after(*FORWARD)
    def _after_forward(self, _: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if self._forward and self._forward[0] is module:
            signature = Signature("evaluation", identify(sys._getframe())[0].place, kind="evaluation")
            self._add_row(signature, self._forward[1], tag=self._evaluation)
            self._forward = None
            self._has_evaluated = True

    def _add_row(self, signature: Signature, start: float, **more: Any) -> None:
        self.recorder.ring.add(Call(self.recorder.rank, signature, start=start, end=time.monotonic(), **more))

    def notes(self) -> bool:
        return self._has_evaluated

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[str]:
        table = evidence.record.table
        steps = table[(table["kind"] == "step") & (table["size"] > 0)]
        passes = table[table["kind"] == "evaluation"]
        evaluations = passes.groupby(["rank", "tag"]).agg({"start": "min", "end": "max", "location": "first"})
        overlaps: list[tuple[str, str]] = []  # the lines of each evaluation that overlapped
        for rank, own in evaluations.groupby("rank"):
            others = steps[steps["rank"] != rank]
            begun = others["start"].searchsorted(own["end"])
            ended = others["end"].sort_values().searchsorted(own["start"])
            overlaps += zip(own["location"][begun > ended], others["location"].iloc[begun[begun > ended] - 1])
        if len(steps) and len(passes):
            total = counted(len(evaluations), "evaluation")
            forwards = counted(len(passes), "forward pass", "forward passes")
            fact = f"{len(overlaps):,} of {total} ({forwards} without gradients) "
            fact += f"overlapped another {evidence.noun}'s steps."
            if overlaps:
                fact += " The weights that were read at {} were being stepped at {}.".format(*overlaps[0])
            yield fact
