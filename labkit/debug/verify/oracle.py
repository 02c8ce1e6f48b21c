"""Hold each step of the ranks against one process's, within a tolerance that the two references measure.

For each tensor, one process's value is the mean of the references', and the tolerance is twice the gap between them,
plus a few units in the last place of the coarsest dtype that the step used.
"""

import collections
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from labkit.debug.verify import evidence
from labkit.debug.verify.evidence import Difference, are_alike, common, joined
from labkit.debug.verify.exchange import Step
from labkit.debug.verify.sketches import distance, is_near, ratio, size

_LAST_PLACES = 32
_COARSEST = 0.025  # a comparison that cannot see a difference of this share does not earn "equal"


class _Measured(NamedTuple):
    """One quantity of one tensor at one step."""

    size: float  # one process's
    distance: float  # the largest of any rank from that
    tolerance: float


class Oracle:
    def __init__(self) -> None:
        # At each step, the largest over the parameters, as a share of one process's.
        self.gradients: list[float] = []
        self.updates: list[float] = []
        self.tolerances: list[float] = []
        self.doubt = ""  # why later steps prove nothing
        self.is_fed = False
        self.notes: dict[str, str] = {}  # by the optimizer's setting
        self._largest = 0.0  # of any gradient so far
        self._roughest: dict[str, float] = collections.defaultdict(float)  # tolerance of each gradient, as a share
        self._first: dict[str, tuple[Difference, float]] = {}  # by kind, with its size as a share of the gradient's
        self._gradients_apart = 0  # the count of such steps
        self._first_rates: dict[str, float] = {}  # the ranks' over one process's

    def add(self, number: int, ranks: list[Step], references: list[Step]) -> None:
        if self.doubt:
            return
        one = references[0]
        self.is_fed = "fed" in one.seen
        dtypes = [own for step in (one, *ranks) for own in step.seen if isinstance(own, torch.dtype)]
        rounding = _LAST_PLACES * max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes))

        gradients = _measure("gradient", _as_applied(ranks), references)
        typical = ratio(math.hypot(*(own.size for own in gradients.values())), math.sqrt(len(gradients)))
        self._largest = max(self._largest, typical)
        for name, own in gradients.items():
            gradients[name] = own = own._replace(tolerance=own.tolerance + rounding * max(own.size, typical))
            if own.size:
                self._roughest[name] = max(self._roughest[name], own.tolerance / own.size)
        # An optimizer may make a full step of a gradient that is all rounding, and the weights round the step itself.
        moves = {quantity: _measure(quantity, ranks, references) for quantity in ("change", "update")}
        for measured in moves.values():
            for name, own in measured.items():
                weights = size(one.sketches["start" if name in one.sketches["start"] else "after"][name])
                more = self._roughest[name] * max(own.size, own.distance) + rounding * weights
                measured[name] = own._replace(tolerance=own.tolerance + more)

        found = dict(self._differences(number, ranks, references, gradients, moves))
        floor = 0.01 * self._largest  # near a minimum, a gradient is mostly rounding
        tolerance = max((ratio(own.tolerance, max(own.size, floor)) for own in gradients.values()), default=math.inf)
        doubt = evidence.doubt(one, ranks)
        if not all(np.isfinite(own).all() for own in one.sketches["gradient"].values()):
            self.doubt = f"at step {number}, the gradient is NaN or infinite in one process too"
        elif doubt and (found or tolerance > _COARSEST or len(gradients) < len(ranks[0].settings)):
            self.doubt = f"at step {number}, {doubt}"
        else:
            self._first = found | self._first
            self._gradients_apart += "gradient" in found
            updates = [own for name, own in moves["update"].items() if self._roughest[name] < 0.1]
            self.gradients.append(max(ratio(own.distance, max(own.size, floor)) for own in gradients.values()))
            self.updates.append(ratio(math.hypot(*(own.distance for own in updates)), math.hypot(*(own.size for own in updates))))
            self.tolerances.append(tolerance)

    def _differences(
        self,
        number: int,
        ranks: list[Step],
        references: list[Step],
        gradients: dict[str, _Measured],
        moves: dict[str, dict[str, _Measured]],
    ) -> Iterator[tuple[str, tuple[Difference, float]]]:
        """In the order in which they come about."""
        one = references[0]
        for quantity, measured, words in (
            ("change", moves["change"], "{} has changed otherwise than in one process since the step before"),
            ("gradient", gradients, "the gradient of {} differs from one process's"),
            ("update", moves["update"], "{} changes otherwise than in one process"),
        ):
            names = [name for name, own in measured.items() if own.distance > own.tolerance]
            if names:
                share = ratio(measured[names[0]].distance, measured[names[0]].size)
                by = f" by {share:.2g} of its size" if share < 1e9 else ""
                hint = ""
                if quantity == "gradient":
                    hint = evidence.cause(names, ranks, joined(references, quantity, names).mean(0))
                excess = max(ratio(measured[name].distance, measured[name].size) for name in names)
                yield quantity, (Difference(number, words.format(names[0]) + by, names, hint), excess)
        stepped = {name for step in ranks for name in step.settings}
        names = [name for name, own in one.sketches["gradient"].items() if name not in stepped and own.any()]
        if names:
            words = f"one process trains {names[0]}, and no rank does"
            yield "left out", (Difference(number, words, names, "Give every parameter to some rank's optimizer."), 1)
        for name, settings in ranks[0].settings.items():
            for key, value in settings.items():
                alone = one.settings.get(name, {}).get(key, value)
                if key == "lr" and alone:
                    self._first_rates.setdefault(name, value / alone)
                if value != alone:
                    words = f"{name} is stepped with {key} {_short(value)}, and in one process with {_short(alone)}"
                    self.notes.setdefault(key, f"At step {number}, {words}. It was given the ranks' {key}.")
                    if not self._is_a_choice(name, key, value, alone):
                        yield "settings", (Difference(number, words, [name], "The setting depends on the world size."), 1)

    def _is_a_choice(self, name: str, key: str, value: float, alone: float) -> bool:
        """Settings may follow the size of a batch that grows with the ranks. Otherwise only the rate may be scaled."""
        if self.is_fed or key != "lr":
            return self.is_fed
        return value > alone or is_near(value / alone, self._first_rates[name])

    def differences(self) -> list[Difference]:
        """The first of each kind. One small step apart is no more than rounding has done at others, and is left out."""
        found = dict(self._first)
        if "gradient" in found and self._gradients_apart == 1:
            difference, share = found["gradient"]
            if share < min(max(self._roughest[name] for name in difference.names), _COARSEST):
                return [own for own, _ in found.values() if not 0 <= own.step - difference.step <= 1]
        return [difference for difference, _ in found.values()]

    def shortfall(self) -> str:
        """Why the steps that were compared do not earn "equal". Empty if they do."""
        if self.doubt:
            return self.doubt
        if not self._largest:
            return "every gradient was zero"
        hidden = max(statistics.median(self.tolerances), *self.gradients)
        if hidden > _COARSEST:
            return f"rounding could hide a difference of {hidden:.2g} of a gradient's size. Verify in float32"
        return ""


def _measure(quantity: str, ranks: list[Step], references: list[Step]) -> dict[str, _Measured]:
    measured = {}
    for name, (above, below) in common(references, quantity).items():
        expected = (above + below) / 2
        having = [step for step in ranks if step.shapes.get(name) == references[0].shapes[name]]
        distances = [distance(step.sketches[quantity][name], expected) for step in having if name in step.sketches[quantity]]
        if distances:
            measured[name] = _Measured(size(expected), max(distances), 2 * distance(above, below))
    return measured


def _as_applied(ranks: list[Step]) -> list[Step]:
    """If the ranks' gradients differ and their updates do not, the optimizer has averaged them inside its step."""
    gradients = common(ranks, "gradient")
    updates = joined(ranks, "update", gradients)
    if not updates.any() or not are_alike(updates) or are_alike(joined(ranks, "gradient", gradients)):
        return ranks
    mean = Step(shapes=ranks[0].shapes)
    mean.sketches["gradient"] = {name: rows.mean(0) for name, rows in gradients.items()}
    return [mean]


def _short(value: float) -> str:
    return ", ".join(f"{number:.4g}" for number in np.ravel(value))
