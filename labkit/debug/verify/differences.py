"""Find the first step at which the ranks leave one process, and read the cause from the shape of the difference."""

import collections
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from labkit.common.words import counted, listed, name_ranks
from labkit.debug.verify.trace import Sketches, Step
from labkit.watch.findings import Finding, site_at

# Of a gradient, relative. In float64 a factor such as rows / total is often a float32.
_ROUNDING = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-6}
_GROWTH = 20  # rounding errors may grow this much in one step; a mistake is a jump
_HOPELESS = 0.02  # once rounding alone has come this far, and well past its dtype's share, later steps prove nothing


class Trace(NamedTuple):
    steps: dict[int, list[Step]]  # of each rank that took any
    taken: int  # including those beyond the limit
    sent: set[str]  # the dtypes of the calls


class Difference(NamedTuple):
    step: int  # counting from 1
    what: str  # "first weights", "gradients", "left out", "settings", "length" (of the move), "weights" or "steps"
    parameters: list[str]
    distance: float
    rounding: float
    may_be_rounding: bool = False  # magnified by terms that cancel, or by the steps so far


@dataclass
class Distances:
    """At each step, the largest over ranks and parameters, relative to one process's gradient or change of weights."""

    gradients: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    allowed: list[float] = field(default_factory=list)
    first: Difference | None = None
    steps_compared: int = 0
    unmatched: list[str] = field(default_factory=list)
    not_finite: str = ""  # the parameter whose gradient ended the comparison


def measure(alone: Trace, together: Trace) -> Distances:
    gauge, found = _Gauge(alone.steps[0][0], together.sent), Distances()
    noise: dict[str, float] = collections.defaultdict(float)  # the largest distance of each sort so far
    for index, one in enumerate(alone.steps[0]):
        steps = {rank: own[index] for rank, own in together.steps.items() if index < len(own)}
        if not steps:
            break
        apart, rounding = gauge.distances(one, steps, is_first=index == 0), gauge.rounding
        if not apart["gradients"] and index == 0:
            raise ValueError(
                "verify pairs parameters by name and shape, and the ranks step none that one process has. Shard them "
                "with DTensor or fully_shard, or step whole parameters."
            )
        allowed = {what: max(least, min(_GROWTH * noise[what], 0.4)) for what, least in gauge.tolerances().items()}
        allowed["settings"] = max(1e-3, rounding)  # a schedule that parts slowly must not widen its own tolerance
        found.gradients.append(max(apart["gradients"].values(), default=0.0))
        found.weights.append(max(apart["moves"].values(), default=0.0))
        found.allowed.append(allowed["gradients"])
        if found.first or found.steps_compared < index or noise["gradients"] > max(_HOPELESS, 3 * rounding):
            continue
        for what in ("first weights", "gradients", "left out", "settings", "length", "weights"):
            by_name = apart[what]
            if names := [name for name in by_name if by_name[name] > allowed.get(what, 0)]:
                magnified = max(30 * rounding, 100 * noise[what]) if index else 4 * rounding
                has_converged = _size(one.gradients) < 0.01 * _size(alone.steps[0][0].gradients)
                is_small = what == "gradients" and (has_converged or max(by_name.values()) < magnified)
                found.first = Difference(index + 1, what, names, by_name[names[0]], rounding, is_small)
                break
            noise[what] = max([noise[what], *by_name.values()])
        else:
            found.not_finite = next((name for name, own in one.gradients.items() if not np.isfinite(own).all()), "")
            found.steps_compared += not found.not_finite
    found.unmatched = list(gauge.unmatched)
    if not found.first and alone.taken != together.taken:
        step = min(alone.taken, together.taken) + 1
        found.first = Difference(step, "steps", ["the count of steps"], 0.0, gauge.rounding)
    return found


class _Gauge:
    """Holds each step of the ranks against one process's."""

    def __init__(self, first: Step, sent: set[str]) -> None:
        self.unmatched: dict[str, None] = {}
        self._used, self._stored = set(sent), set[str]()
        self._floor = 1e-3 * _size(first.gradients)  # near a minimum, a gradient is mostly rounding
        self._latest: dict[int | None, Sketches] = collections.defaultdict(dict)  # weights after each one's last step
        self._doubt: dict[str, float] = collections.defaultdict(float)  # the most that a gradient has been off by

    @property
    def rounding(self) -> float:
        return _rounding(self._used | self._stored)

    def tolerances(self) -> dict[str, float]:
        """An optimizer magnifies rounding in the direction of its move more than in the length."""
        rounding, stored = self.rounding, _rounding(self._stored)
        length, weights = max(0.02, 4 * rounding, 4 * math.sqrt(stored)), max(0.02, 4 * math.sqrt(rounding))
        return {"first weights": stored, "gradients": rounding, "length": length, "weights": weights}

    def distances(self, one: Step, steps: dict[int, Step], is_first: bool) -> dict[str, dict[str, float]]:
        """Of each sort and for each parameter, the largest over the ranks."""
        for step in (one, *steps.values()):
            self._used, self._stored = self._used | step.used, self._stored | step.stored
        moved, scale = _moved(one, self._latest[None]), max(_size(one.gradients), self._floor)
        whole_move = _size(moved) + 0.1 * _rounding(self._stored) * _size(one.after)
        apart: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for rank, step in steps.items():
            for name, own_move in _moved(step, self._latest[rank]).items():
                if one.shapes.get(name) != step.shapes[name]:
                    self.unmatched[name] = None
                    continue
                gradients = step.gradients[name], one.gradients[name]
                own_length, length = np.linalg.norm([[own_move], [moved[name]]], axis=2)
                doubt = self._doubt[name] = max(self._doubt[name], _apart(*gradients, 0))
                distances = {
                    "first weights": _apart(step.before[name], one.before[name], 0) if is_first else 0.0,
                    "gradients": _apart(*gradients, 0.01 * scale),
                    "settings": max(_settings_apart(step, one, name).values(), default=0.0),
                    "moves": (move := _apart(own_move, moved[name], whole_move)),
                    # What the gradient's error does not account for.
                    "length": _apart(own_length, length, whole_move / math.sqrt(len(moved))) - 4 * doubt,
                    "weights": move - 4 * doubt,
                }
                for what, distance in distances.items():
                    apart[what][name] = max(distance, apart[what].get(name, 0.0))
        if not self.unmatched:  # or else the ranks may know them by other names
            apart["left out"] = {name: 1.0 for name in moved if moved[name].any() and name not in apart["gradients"]}
        return apart


def _settings_apart(step: Step, one: Step, name: str) -> dict[str, float]:
    ours, theirs = step.settings[name], one.settings[name]
    return {key: _apart(np.array(ours[key]), np.array(theirs[key]), 0) for key in ours if key in theirs}


def _rounding(dtypes: set[str]) -> float:
    return next((share for dtype, share in _ROUNDING.items() if dtype in dtypes), _ROUNDING["float32"])


def _moved(step: Step, latest: Sketches) -> Sketches:
    """Since the last step, so that an edit between two steps counts."""
    moved = {name: step.moved[name] + before - latest.get(name, before) for name, before in step.before.items()}
    latest.update(step.after)
    return moved


def _size(sketches: Sketches) -> float:
    return math.hypot(*(np.linalg.norm(np.nan_to_num(values, posinf=0, neginf=0)) for values in sketches.values()))


def _apart(ours: np.ndarray, theirs: np.ndarray, floor: float) -> float:
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return 0.0 if np.isfinite(ours).all() == np.isfinite(theirs).all() else math.inf
    return float(np.linalg.norm(ours - theirs)) / max(float(np.linalg.norm(theirs)), floor, 1e-300)


def explain(first: Difference, alone: Trace, together: Trace) -> tuple[Finding, bool]:
    """The finding, and whether its cause is too plain to be rounding."""
    steps = {rank: own[min(first.step, len(own)) - 1] for rank, own in together.steps.items()}
    sites = [
        site_at(rank, step.place, f"optimizer step {min(first.step, together.taken)}") for rank, step in steps.items()
    ]
    counts = f"One process took {counted(alone.taken, 'step')}, and the ranks took {together.taken:,}."
    if first.what == "steps":
        return Finding("gradient", counts, sites, _SAME_BATCH), True

    one, name = alone.steps[0][first.step - 1], first.parameters[0]
    by = f"by {first.distance:.2g} of its size"
    if first.what == "first weights":
        what, cause = f"{name} starts from other weights than in one process", _FIRST_WEIGHTS
    elif first.what == "left out":
        what, cause = f"one process trains {name}, and no rank does", "Give every parameter to some rank's optimizer."
    elif first.what == "settings":
        own = [(step, _settings_apart(step, one, name)) for step in steps.values() if name in step.settings]
        _, key, value = max((apart[key], key, step.settings[name][key]) for step, apart in own for key in apart)
        ours, theirs = (listed(f"{part:.4g}" for part in parts) for parts in (value, one.settings[name][key]))
        what, cause = f"{name} is stepped with {key} {ours}, and in one process with {theirs}", _UPDATE
    elif first.what in ("length", "weights"):
        what, cause = f"the gradients are one process's, but {name} moves differently", _UPDATE
    else:
        what, cause = f"the gradient of {name} differs from one process's {by}", _cause(first, one, steps)
        cause = cause or (f"{counts} {_SAME_BATCH}" if alone.taken != together.taken else "")
    details = f"Parameters: {listed(first.parameters)}." if first.parameters[1:] else ""
    finding = Finding(
        "gradient", f"At optimizer step {first.step}, {what}.", sites, cause or _OTHERWISE, first.parameters, details
    )
    return finding, bool(cause) or (first.distance > 0.4 and not first.may_be_rounding)


def _cause(first: Difference, one: Step, steps: dict[int, Step]) -> str:
    shared = [name for name in one.shapes if all(step.shapes.get(name) == one.shapes[name] for step in steps.values())]
    names, ranks, close = (
        shared or first.parameters[:1],
        len(steps),
        10 * first.rounding if first.rounding < 0.01 else 0.1,
    )
    steps = {rank: step for rank, step in steps.items() if all(name in step.shapes for name in names)}

    def joined(sketches: Sketches, names: list[str] = names) -> np.ndarray:
        return np.concatenate([sketches.get(name, np.zeros_like(one.after[name])) for name in names])

    def mix(target: np.ndarray, *parts: np.ndarray) -> np.ndarray | None:
        """The factors by which the parts add up to the target, if there are any."""
        if not np.isfinite([target, *parts]).all() or not target.any():
            return None
        factors = np.linalg.lstsq(np.transpose(parts), target, rcond=None)[0]
        return factors if _apart(factors @ np.array(parts), target, 0) < min(close, distance / 10) else None

    wanted, got = joined(one.gradients), [joined(step.gradients) for step in steps.values()]
    distance = min(first.distance, _apart(got[0], wanted, 0))  # a cause must account for most of it
    local = {rank: joined(step.local) for rank, step in steps.items()}
    ours, *others = (step.gradients for step in steps.values())
    if apart := [name for name in names if any(_apart(own[name], ours[name], 0) > first.rounding for own in others)]:
        if set(apart) >= {name for name in names if one.gradients[name].any()}:
            return _NOT_AVERAGED
        return _LEFT_OUT.format(listed(apart))
    factor = float(got[0] @ wanted / (wanted @ wanted)) if wanted.any() else 0.0
    is_scaled = mix(got[0], wanted) is not None
    if is_scaled and math.isclose(factor, ranks, rel_tol=close):
        return _SUM.format(ranks)
    if is_scaled and math.isclose(factor, 1 / ranks, rel_tol=close):
        return _DIVIDED_TWICE.format(ranks)
    if len(wanted) > 1 and (alone := [rank for rank, own in local.items() if mix(got[0], own) is not None]):
        return _ONE_RANK.format(name_ranks(alone)) if len(alone) < ranks else _SAME_SHARD
    if is_scaled and len(wanted) > 1:
        return _SCALED.format(factor)
    if (right := mix(wanted, *local.values())) is not None and (used := mix(got[0], *local.values())) is not None:
        words = _RESCALED if np.allclose(right, right[0], rtol=first.distance / 10, atol=0) else _WEIGHTED
        return words.format(*(listed(f"{share:.3g}" for share in shares) for shares in (used, right)))
    if (rows := sum(step.rows for step in steps.values())) not in (one.rows, one.rows * ranks):
        return f"One process had a batch of {one.rows} rows, and the ranks had {rows} between them. {_SAME_BATCH}"
    return " ".join(words for layer, words in _LAYERS.items() if layer in one.used)


_SAME_BATCH = "verify needs the same global batches whatever the world size: divide the batch size by it."
_FIRST_WEIGHTS = (
    "Different first weights. Build the model from one seed on every rank, or broadcast rank 0's weights before the "
    "first step, as DDP does."
)
_UPDATE = "The learning rate, the optimizer or an edit of the weights depends on the rank or on the world size."
_NOT_AVERAGED = (
    "Each rank stepped with its own gradient only: nothing averaged them. Call the DDP wrapper and not its .module, "
    "step outside no_sync(), or all_reduce each .grad itself, in place, before the step."
)
_LEFT_OUT = (
    "The ranks agree on the other gradients, so {} must have been left out of the averaging. Put every trained "
    "parameter inside the DDP wrapper, trainable when it is wrapped, or in the loop that calls all_reduce."
)
_SUM = (
    "The gradient is {} times too large: a sum in place of a mean. Divide by the world size after all_reduce. Adam "
    "hides this in the weights, but clipping, weight decay and SGD do not."
)
_DIVIDED_TWICE = (
    "The gradient is {} times too small: it was divided by the world size twice, or the loss is a sum over rows and "
    "the ranks take a mean. DDP divides by itself."
)
_ONE_RANK = "The step used one rank's gradient only, that of {}. Average with all_reduce; broadcast copies just one."
_SAME_SHARD = "The step used one rank's gradient only, because every rank took the same shard. Index it by the rank."
_SCALED = "The gradient points the right way, and is {:.3g} times one process's. Look at what divides the loss."
_WEIGHTED = (
    "The shards are weighted wrongly: the ranks' gradients counted for {}, where one process counts them for {}. A "
    "mean of means is right only if the shards hold equally many rows or tokens. Multiply each rank's loss by its "
    "count times the world size, over the total count."
)
_RESCALED = (
    "The ranks' gradients were scaled differently before they were averaged: they counted for {}, where one process "
    "counts them for {}. Clip or normalise after the all_reduce, and use no factor that depends on the rank."
)
_LAYERS = {
    "BatchNorm": "BatchNorm normalises by each rank's own shard, so the forward pass itself differs. Use LayerNorm, "
    "GroupNorm or SyncBatchNorm, or put those layers in eval() to verify the rest.",
    "dropout": "The forward pass draws random numbers, as dropout does, and a shard gets other draws than the whole "
    "batch. That is no mistake: set p=0 to verify the rest.",
}
_OTHERWISE = (
    "No weighting of the ranks' gradients gives one process's. The ranks may have had other rows than it had; the loss "
    "may couple the rows of a batch, as a contrastive one does; or gradients were clipped before they were averaged."
)
