"""Everything that one run needs to know, once it has been checked."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.training.task import Task
from labkit.world.options import Options

POLICIES = ("end", "restart", "pause", "every_worker", "one_worker", "dedicated", "snapshot")
NEED_SHARED_WEIGHTS = ("dedicated", "snapshot")


@dataclass(frozen=True)
class Plan:
    name: str
    strategy: Callable[..., None]
    strategy_options: dict[str, Any]
    task: Task
    epochs: int
    batch_size: int
    seed: int
    evaluate: str
    patience: int | None
    slow_rank: dict[int, float]
    delay: float
    world: Options
    timeout: float
    joined: bool  # started by torchrun, whose ranks are used as they are

    @property
    def ranks(self) -> int:
        return self.world.ranks

    @property
    def processes(self) -> int:
        return self.ranks + (self.evaluate == "dedicated")

    @functools.cached_property
    def rows(self) -> int:
        return len(self.task.train)  # type: ignore[arg-type]

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)


def refusal_without_shared_weights(policy: str, name: str) -> str:
    return (
        f"evaluate={policy!r} reads weights in shared memory while the workers go on, and in {name} each rank has a "
        "replica of its own. Use 'pause' or 'one_worker', or a strategy such as hogwild."
    )
