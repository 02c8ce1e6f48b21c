"""`labkit.verify`: hold the steps of several ranks against those of one process."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from labkit.common.notices import warn
from labkit.common.words import counted, listed
from labkit.debug.verify.differences import Distances, Trace, explain, measure
from labkit.debug.verify.trace import traced
from labkit.world.api import launch
from labkit.world.options import check_function, check_options, check_timeout
from labkit.world.result import Result, WorldError, conclude

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NUDGE = 1e-3
_NO_STEP = (
    "The function took no optimizer step {}, so there is nothing to compare. verify looks at each step() of a "
    "torch.optim optimizer: use one in place of updating the weights by hand."
)
_NOT_REPEATABLE = (
    "The function is not repeatable: two runs in one process differ at optimizer step {}, in {}. Seed everything that "
    "it draws (torch.manual_seed, numpy, random), and pass it no shared tensor that it changes."
)
_ALONE = "This was verify's run on one rank. Write the function for any world size, sharing out the same global batch."


class Verification(Result):
    """The Result of the run on several ranks, with how far each of its steps was from one process's."""

    _distances: Distances

    def plot(self) -> "Figure":
        """The distance from one process at each optimizer step."""
        from labkit.show import distances

        first = self._distances.first
        return distances.draw(
            self._distances.gradients, self._distances.weights, self._distances.allowed, first and first.step
        )

    def _summary(self) -> str:
        first, steps = self._distances.first, counted(self._distances.steps_compared, "step")
        outcome = f"differs from one process at step {first.step}" if first else f"equal to one process for {steps}"
        if not first and not self._distances.steps_compared:
            outcome = "rounding hides whether it equals one process"
        return f"{super()._summary()}; {outcome}"


def verify(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int = 2,
    timeout: float | None = None,
    threads: int = 1,
    ignore: Iterable[str] = (),
) -> Verification:
    """Run `fn(*args)` on one rank and on several. If an optimizer step differs, the result has a `gradient` finding."""
    check_function(fn)
    options, limit = check_options(ranks, threads=threads, ignore=ignore), check_timeout(timeout)
    if options.ranks < 2:
        raise ValueError("verify compares several ranks with one process. Pass ranks=2 or more.")

    def run(count: int, is_quiet: bool = True, nudge: float = 0.0) -> tuple[Result, Trace]:
        own = dataclasses.replace(options, ranks=count, devices=options.devices[:count])
        result, failure = launch(traced, (fn, args, is_quiet, nudge), own, limit)
        if failure:
            hint = f"{failure.hint}\n{_ALONE}" if count == 1 else failure.hint
            result.values = [value and value[0] for value in result.values]
            raise WorldError(dataclasses.replace(failure, hint=hint), result)
        values, steps, taken = zip(*result.values)
        if not any(taken):
            raise ValueError(_NO_STEP.format("on one rank" if count == 1 else "on several ranks"))
        result.values = list(values)
        sent = {signature.dtype for log in result._record.logs.values() for signature in log.signatures}
        return result, Trace({rank: own for rank, own in enumerate(steps) if own}, max(taken), sent)

    (_, alone), (result, together) = run(1), run(options.ranks, is_quiet=False)
    distances = measure(alone, together)
    if first := distances.first:
        if (again := measure(alone, run(1)[1]).first) and again.step <= first.step:
            raise ValueError(_NOT_REPEATABLE.format(again.step, again.parameters[0]))
        finding, is_plain = explain(first, alone, together)
        second = first if is_plain else None
        if not is_plain and not first.may_be_rounding:
            # Rounding can tip a ReLU the other way. Unlike a mistake, that does not recur from other weights.
            second = measure(run(1, nudge=_NUDGE)[1], run(options.ranks, nudge=_NUDGE)[1]).first
        if second and second.step == first.step:
            result.findings.insert(0, finding)
        else:
            distances.first, distances.steps_compared = None, first.step - 1

    broken = distances.not_finite and f"the gradient of {distances.not_finite} is NaN or infinite, in one process too"
    if broken and not distances.steps_compared:
        raise ValueError(f"At the first optimizer step {broken}, so there is nothing to compare. Mend that first.")
    if not distances.first and result._record.watched and not together.sent:
        warn("the ranks made no call, so each did the whole work alone. Share out the batch by rank to verify that.")
    if distances.unmatched:
        message = f"one process has no parameter of the same name and shape as {listed(distances.unmatched)}"
        warn(f"{message}, so verify left that out.")
    if not distances.first and distances.steps_compared < alone.taken:
        message = f"verify compared only the first {distances.steps_compared:,} of {counted(alone.taken, 'step')}"
        warn(f"{message}, after which {broken or 'rounding or its limits set in'}.")
    verification = Verification(result.values, result.findings, result._record)
    verification._distances = distances
    conclude(verification, None)
    return verification
