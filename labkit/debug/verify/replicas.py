"""What the ranks show by themselves: whether their replicas agree, and how their gradients were combined."""

import math
import statistics

import numpy as np

from labkit.common.words import counted, listed, percent
from labkit.debug.verify import evidence
from labkit.debug.verify.evidence import GRADIENT, REPLICAS, START, Difference, are_alike, common, joined
from labkit.debug.verify.exchange import Step
from labkit.debug.verify.sketches import distance, factor, is_near, mix, ratio, size

_WRITE = (
    "It is not the gradients that part them. Make this write alike on every rank, or broadcast its result. If the "
    "write is the optimizer's step, the optimizers' states differ, as when only one rank loads a checkpoint's."
)
_BETWEEN_STEPS = (
    "A write between the optimizer's steps parts them. If it applies a gradient, average that first. Otherwise make it "
    "alike on every rank, or broadcast its result."
)
_OVERFLOW = (
    "The infinities came from a rank that skipped its own step. Average the gradients before GradScaler looks at them, "
    "in unscale_() or step()."
)


class Replicas:
    """Tensors of one name and shape may also be shards, or stages of a pipeline. They are replicas if they get the
    same gradient, or if they began equal and the ranks are known to hold the whole model."""

    def __init__(self) -> None:
        self.difference: Difference | None = None
        self._began_equal: dict[str, bool] = {}
        self._share_gradients: set[str] = set()
        self._hold_whole_model = False
        self._compared: set[str] = set()

    def add(self, number: int, ranks: list[Step], one: Step | None) -> None:
        for name, rows in common(ranks, "start").items():
            self._began_equal.setdefault(name, are_alike(rows))
        gradients = common(ranks, "gradient")
        for name, rows in gradients.items():
            is_scaled = self._began_equal.get(name) and all(factor(row, rows[0]) for row in rows)
            if size(rows[0] - rows[0, :1]) and (are_alike(rows) or is_scaled):
                self._share_gradients.add(name)
        all_agree = gradients and all(map(are_alike, gradients.values()))
        if all_agree:
            trained = [name for name, rows in gradients.items() if rows.any()]
            self._share_gradients.update(trained or gradients)
        if all_agree or (one and all(step.shapes.items() >= one.shapes.items() for step in ranks)):
            self._hold_whole_model = True

        own, applied = joined(ranks, "own", gradients), joined(ranks, "gradient", gradients)
        if own.size and np.isfinite(own).all() and not np.isfinite(applied).all():
            words = "the ranks step on infinite or NaN gradients, though their own are finite"
            self.difference = self.difference or Difference(number, GRADIENT, words, list(gradients), _OVERFLOW)
        for moment in "start", "after":
            self.difference = self.difference or self._compare(number, ranks, moment)

    def _compare(self, number: int, ranks: list[Step], moment: str) -> Difference | None:
        apart = {}
        for name, rows in common(ranks, moment).items():
            if name in self._share_gradients or (self._hold_whole_model and self._began_equal.get(name)):
                self._compared.add(name)
                far = ratio(max(distance(row, rows[0]) for row in rows), max(map(size, rows)))
                if far > 1e-6:  # the order of a sum may differ by rank
                    apart[name] = far
        if not apart:
            return None
        name, *_ = names = list(apart)
        by = f"by {percent(apart[name])}" if math.isfinite(apart[name]) else "since one is not finite"
        if moment == "start":
            is_a_write = self._began_equal[name]
            hint = _BETWEEN_STEPS if is_a_write else evidence.FIRST_WEIGHTS
            words = f"the replicas of {name} start apart, {by}"
            return Difference(number, START, words, names, hint, is_a_write=is_a_write)
        difference = Difference(number, REPLICAS, f"the replicas of {name} part, {by}", names)
        if not are_alike(joined(ranks, "gradient", names)):
            return difference._replace(hint=evidence.cause(names, ranks))
        for key in ranks[0].settings.get(name, ()):
            values = [step.settings[name].get(key) for step in ranks]
            if values.count(values[0]) < len(values):
                return difference._replace(hint=f"The ranks' optimizers differ in {key}: {listed(values)}.")
        return difference._replace(hint=_WRITE, is_a_write=True)

    def notes(self, steps: int) -> list[str]:
        if not self._compared or self.difference:
            return []
        return [f"The ranks' replicas of {counted(len(self._compared), 'tensor')} agree for {counted(steps, 'step')}."]


class Averaging:
    """Compares the gradient that is applied with the ranks' own, which needs no rows."""

    def __init__(self) -> None:
        self.is_shared_work = False  # whether the ranks have ever computed different gradients, or held shards
        self._names: list[str] = []
        self._shares: list[np.ndarray] = []  # at each step, what each rank's own counted for; NaN if nothing fits
        self._sizes: list[float] = []  # of rank 0's own gradient over one process's, if that is applied unchanged

    def add(self, ranks: list[Step], one: Step | None) -> None:
        gradients = common(ranks, "gradient")
        names = [name for name in common(ranks, "own") if are_alike(gradients[name])]
        own, applied = joined(ranks, "own", names), joined(ranks, "gradient", names)
        if len(names) < len(ranks[0].settings) or not are_alike(own):
            self.is_shared_work = True
        if not are_alike(own):
            shares = mix(applied[0], list(own))
            if shares is None:  # the ranks' own may all point one way
                shares = np.full(len(ranks), factor(applied[0], own.sum(0)) or np.nan)
            self._names = self._names or names
            self._shares.append(shares)
            if one and are_alike([joined([one], "own", names), joined([one], "gradient", names)]):
                self._sizes.append(ratio(size(own[0]), size(joined([one], "own", names))))

    def difference(self) -> Difference | None:
        """A sum is right if the loss was divided beforehand, so it counts only if each rank's own gradient has the size
        of one process's."""
        shares = np.array(self._shares)
        if not shares.size or np.isnan(shares).any():
            return None
        ranks = shares.shape[1]
        only = {evidence.only_rank(own) for own in shares}
        if len(only) == 1 and all(only):
            words = f"the gradient of {self._names[0]} is not the mean of the ranks' own"
            return Difference(1, GRADIENT, words, self._names, evidence.ONE_RANK.format(*only))
        scale = shares[0].sum()
        hint = evidence.wrong_scale(scale, ranks)
        is_steady = is_near(shares, scale / ranks) and len(self._sizes) == len(shares)
        if hint and is_steady and 0.85 < statistics.median(self._sizes) < 1.6:
            words = f"the gradient of {self._names[0]} is {scale:.3g} times the mean of the ranks' own"
            return Difference(1, GRADIENT, words, self._names, hint)
        return None

    def notes(self) -> list[str]:
        shares = np.array(self._shares)
        if not shares.size:
            return []
        scales = shares.sum(1, keepdims=True)
        if is_near(shares, 1 / shares.shape[1]):
            return ["The gradient applied is the mean of the ranks' own."]
        if is_near(shares / scales, 1 / shares.shape[1]):
            times = " to ".join(dict.fromkeys(f"{scale:.3g}" for scale in (scales.min(), scales.max())))
            return [
                f"The gradient applied is {times} times the mean of the ranks' own. Clipping or a scaler can do that."
            ]
        return ["The gradient applied is not the plain mean of the ranks' own."]
