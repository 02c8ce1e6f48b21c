"""Ways to tie a hint to the evidence for it."""

import functools
from collections.abc import Callable
from typing import Any

from labkit.common.tensors import map_leaves
from labkit.workshop.trial import Hint, Oracle, Trial

RESEEDED = (
    "Dropout and augmentation draw from that generator too. After your function, what will they draw on each rank?",
    "Leave the global generator alone. Draw from one of your own: torch.Generator().manual_seed(...).",
)
IS_A_SUM = "That is the sum over the ranks, which is what all_reduce gives. Divide it by the world size."
ASSUMES_TWO = "That is right for 2 ranks, and these are more. Use dist.get_world_size()."
SEND_WAITS = (
    "A send waits for its recv, and these ranks are all sending. Where a rank both sends and receives, start the two "
    "together with dist.batch_isend_irecv, and then wait() for each."
)


def mistakes(oracle: Callable, **hints: Any) -> dict[Any, Any]:
    """For an oracle whose argument `mistake` names one to make."""
    return {functools.partial(oracle, mistake=name): hint for name, hint in hints.items()}


def scaled(oracle: Oracle, factor: Callable[[Any], float]) -> Oracle:
    """An oracle whose values are `factor(inputs)` times too large."""

    def mistaken(inputs: list[tuple], rank: int) -> Any:
        return map_leaves(lambda value: value if value is None else value * factor(inputs), oracle(inputs, rank))

    return mistaken


def only_if(holds: Callable[[Trial], Any], hint: Hint) -> Callable[[Trial], Hint | None]:
    """Otherwise the learner gets the finding's own hint."""
    return lambda trial: hint if holds(trial) else None


def silent_ranks(trial: Trial) -> set[int]:
    """Those that made no call."""
    return set(range(trial.ranks)) - set(trial.calls["rank"])


def last_calls(trial: Trial, column: str = "op") -> list[Any]:
    return list(trial.calls.groupby("rank")[column].last())


def is_about(trial: Trial, layer: str) -> bool:
    """Whether the finding names parameters, and only ones of this layer."""
    names = trial.finding.parameters if trial.finding else []
    return bool(names) and all(layer in name for name in names)


def raised_at(trial: Trial, words: str) -> bool:
    return trial.finding is not None and any(words in site.source for site in trial.finding.sites)
