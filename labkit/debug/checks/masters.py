"""An optimizer that steps copies of a model's weights, as in mixed precision, and whether the two have parted."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from labkit.common.tensors import is_dense, plain
from labkit.common.words import counted, listed
from labkit.debug.checks.check import Check, Evidence, location
from labkit.debug.checks.entries import Entry
from labkit.debug.checks.ledger import Step


class Masters(Check):
    kind = "master weights"
    warns = False

    def on_begin(self) -> None:
        self._weights: dict[Entry, Entry] = {}  # by their copies
        self._notes: dict[str, Any] = {}

    def before_examined_step(self, optimizer: Any, step: Step) -> None:
        """Now is when a copy and its weight should agree."""
        copies = [entry for entry in step.entries if entry.has_gradient and not (entry.gradients or entry.memory)]
        if not step.number:
            self._pair(copies, lambda distance: distance == 0)
            self._pair(copies, lambda distance: distance is not None)
        parted = {}
        for copy in copies:
            weight = self._weights.get(copy)
            if weight and (distance := _distance(copy, weight)):
                parted[weight.name] = distance
        if parted:
            self._notes = {"place": step.place, "copies": len(self._weights), "parted": parted}

    def _pair(self, copies: list[Entry], fits: Callable[[float | None], bool]) -> None:
        """At the first step, a copy has the values of its weight or, if a checkpoint came between, its shape."""
        for copy in copies:
            taken = set(self._weights.values())
            for weight in self.ledger.models.by_size.get(copy.tensor().numel(), ()):
                is_free = copy not in self._weights and weight not in taken and not weight.has_optimizer
                if is_free and weight.gradients and fits(_distance(copy, weight)):
                    self._weights[copy] = weight

    def notes(self) -> dict[str, Any]:
        is_copied_back = any(
            weight.steps or zlib.crc32(weight.state[0]) != weight.first for weight in self._weights.values()
        )
        return self._notes and self._notes | {"is_copied_back": is_copied_back}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[str]:
        note = next(iter(evidence.notes.values()))
        parted = listed(f"{name} (by {distance:.2g})" for name, distance in note["parted"].items())
        if note["is_copied_back"]:
            meaning = (
                "The model is rewritten after each step, so an edit of it alone is lost: it never reaches the copies."
            )
        else:
            meaning = "The model's own weights never changed."
        yield (
            f"in {evidence.who(evidence.notes)}, the optimizer at {location(note['place'])} steps copies of "
            f"{counted(note['copies'], 'parameter')}, from which the model has parted in {parted}. {meaning}"
        )


def _distance(copy: Entry, weight: Entry) -> float | None:
    """0 if it is within the rounding of the weight's type. None if they cannot be compared."""
    ours, theirs = copy.tensor(), weight.tensor()
    if theirs is None or ours.shape != theirs.shape or not (is_dense(ours) and is_dense(theirs) and ours.numel()):
        return None
    distance = (plain(ours).to(theirs) - plain(theirs)).abs().max().item()
    return distance if distance > torch.finfo(theirs.dtype).eps * plain(theirs).abs().max() else 0.0
