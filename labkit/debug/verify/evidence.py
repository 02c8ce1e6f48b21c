"""Read one step's reports: whether the two runs can be compared, and what the numbers show of a difference."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from labkit.common.words import listed, name_ranks
from labkit.debug.verify.exchange import Step
from labkit.debug.verify.sketches import factor, is_near, mix
from labkit.watch.findings import Finding, site_at

FIRST_WEIGHTS = (
    "Different first weights. Build the model from one seed on every rank, or broadcast rank 0's weights before the "
    "first step, as DDP does."
)
_SUM = (
    "The gradient is {} times too large: a sum in place of a mean. Divide by the world size after all_reduce. Adam "
    "hides this in the weights, and so does clipping while it is active, but weight decay and SGD do not."
)
_DIVIDED_TWICE = (
    "The gradient is {} times too small. Either it is divided by the world size twice (DDP divides by itself), or the "
    "loss is a sum over rows, perhaps over a fixed batch size, and the ranks take a mean."
)
ONE_RANK = "The step used one rank's gradient only, that of {}. Average with all_reduce; broadcast copies just one."
_SAME_SHARD = "Every rank computed the same gradient, as when every rank took the same shard. Index it by the rank."
_NOT_AVERAGED = (
    "Each rank stepped with its own gradient only: nothing averaged them. Call the DDP wrapper and not its .module, "
    "step outside no_sync(), or all_reduce each .grad itself, in place, before the step."
)
_LEFT_OUT = (
    "The ranks agree on the other gradients, so {} must have been left out of the averaging. Put every trained "
    "parameter inside the DDP wrapper, trainable when it is wrapped, or in the loop that calls all_reduce."
)
_SCALED_BY_RANK = (
    "The ranks' gradients point the same way, and differ in length: they were scaled or clipped unequally."
)
_SCALED = "The gradient points the right way, and is {:.3g} times one process's."
_WEIGHTED = (
    "The shards are weighted wrongly: the ranks' gradients counted for {}, where one process counts them for {}. A "
    "mean of means is right only if each shard's mean is over as much: as many rows or tokens or, with class weights, "
    "the same sum of its rows' weights. Multiply each rank's loss by that amount times the world size, over the total."
)
_RESCALED = (
    "The ranks' gradients were scaled differently before they were averaged: they counted for {}, where one process "
    "counts them for {}. Clip or normalise after the all_reduce, and use no factor that depends on the rank."
)


START, GRADIENT, REPLICAS, UPDATE = range(4)  # the order in which the differences of one step are blamed


class Difference(NamedTuple):
    step: int  # counting from 1
    order: int
    words: str
    names: list[str]  # of the parameters and buffers
    hint: str = ""
    share: float = 1.0  # the largest distance, as a share of one process's size
    is_a_write: bool = False  # whether the replicas parted by something other than their gradients

    def finding(self, ranks: list[Step]) -> Finding:
        """It points at the write, if that was traced, or else at the step."""
        sites = [site_at(rank, step.place, f"optimizer step {self.step}") for rank, step in enumerate(ranks)]
        for index in range(max(len(step.writes) for step in ranks)):
            writes = [step.writes[index] if step.writes[index:] else (None, None) for step in ranks]
            if len({checksum for checksum, _ in writes}) > 1:
                sites = [site_at(rank, at, f"wrote {self.names[0]}") for rank, (_, at) in enumerate(writes) if at]
                break
        details = f"Parameters: {listed(self.names)}." if self.names[1:] else ""
        summary = f"At optimizer step {self.step}, {self.words}."
        return Finding("gradient", summary, sites, self.hint, self.names, details)


def common(steps: list[Step], quantity: str) -> dict[str, np.ndarray]:
    """For each tensor that has this quantity, and one shape, in all these steps: a row for each step."""
    return {
        name: np.stack([step.sketches[quantity][name] for step in steps])
        for name, shape in steps[0].shapes.items()
        if all(name in step.sketches[quantity] and step.shapes[name] == shape for step in steps)
    }


def joined(steps: list[Step], quantity: str, names: Iterable[str]) -> np.ndarray:
    """A row for each step, with these tensors end to end."""
    rows = common(steps, quantity)
    return np.hstack([np.empty((len(steps), 0)), *(rows[name] for name in names if name in rows)])


def are_alike(rows: Iterable[np.ndarray]) -> bool:
    first, *others = rows
    return all(np.linalg.norm(row - first) <= 1e-5 * np.linalg.norm(first) for row in others)


def doubt(one: Step, ranks: list[Step]) -> str:
    """Why a difference between these steps would prove nothing. Empty if it would."""
    unmatched = [name for step in ranks for name in step.settings if one.shapes.get(name) != step.shapes[name]]
    if unmatched:
        return f"one process has no parameter with the name and shape of {listed(dict.fromkeys(unmatched), most=3)}"
    if one.seen & {"more batches", "fewer batches"}:
        return "one process did not take the batches that the ranks took from their loaders"
    if not _had_same_inputs(one, ranks):
        return "the ranks' models had other inputs than one process's, as when each rank draws batches or noise by hand"
    if any(step.random != one.random for step in ranks):
        return "the step draws random numbers, and the ranks drew others than one process"
    return ""


def _had_same_inputs(one: Step, ranks: list[Step]) -> bool:
    """Each kind of input is shared out among the ranks, or is the same in all of them."""
    is_fed = "fed" in one.seen
    for key in {key for step in (one, *ranks) for key in step.inputs}:
        whole, *shards = (step.inputs.get(key, np.zeros(3)) for step in (one, *ranks))
        is_float, _ = key
        fits = np.isclose(sum(shards), whole, rtol=2e-5) | np.isclose(shards, whole, rtol=2e-5).all(axis=0)
        adds_up, *totals_fit = fits  # the count of elements, and then the sums
        is_padded = is_fed and not adds_up and not is_float  # a longer batch has more of the padding token
        is_one_shard = not is_fed and are_alike(shards) and np.sum(shards, 0)[0] == whole[0]
        if not (all(totals_fit) or is_padded or is_one_shard):
            return False
    return is_fed or bool(one.inputs)


def cause(names: list[str], ranks: list[Step], expected: np.ndarray | None = None) -> str:
    """What the gradients of these parameters show, if anything. `expected` is one process's, end to end."""
    applied, own = joined(ranks, "gradient", names), joined(ranks, "own", names)
    has_own = own.shape == applied.shape
    has_direction = applied.shape[1] > 1  # any one number is a multiple of any other
    if not are_alike(applied):
        if has_direction and all(factor(row, applied[0]) > 0 for row in applied):
            return _SCALED_BY_RANK
        if not has_own or not all(map(factor, applied, own)):
            return ""
        others_agree = any(rows.any() and are_alike(rows) for rows in common(ranks, "gradient").values())
        return _LEFT_OUT.format(listed(names)) if others_agree else _NOT_AVERAGED
    if expected is None or expected.shape != applied[0].shape:
        return ""
    scale = factor(applied[0], expected)
    if scale and not is_near(scale, 1):
        return wrong_scale(scale, len(ranks)) or (_SCALED.format(scale) if has_direction and scale > 0 else "")
    return _weighting(applied[0], own, expected) if has_own else ""


def wrong_scale(scale: float, ranks: int) -> str:
    """The cause of a gradient that is this many times one process's, if the world size accounts for it."""
    if is_near(scale, ranks):
        return _SUM.format(ranks)
    return _DIVIDED_TWICE.format(ranks) if is_near(scale, 1 / ranks) else ""


def _weighting(applied: np.ndarray, own: np.ndarray, expected: np.ndarray) -> str:
    if are_alike(own):
        return _SAME_SHARD
    used, right = mix(applied, list(own)), mix(expected, list(own))
    if used is None:
        return ""
    if only_rank(used):
        return ONE_RANK.format(only_rank(used))
    if right is None:
        return ""
    words = _RESCALED if is_near(right, right.mean()) else _WEIGHTED
    return words.format(*(listed(f"{share:.3g}" for share in shares / shares.sum()) for shares in (used, right)))


def only_rank(shares: np.ndarray) -> str:
    """The name of the rank that has the only share, if one has."""
    (counted,) = np.nonzero(abs(shares) > 1e-4 * abs(shares).max())
    return name_ranks(counted.tolist()) if len(counted) == 1 else ""
