"""What one process measured. Times are seconds since that process's `started`."""

import math
import time
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from labkit.training.scoring import Score
from labkit.training.weights import Weights

CALLER = -1  # the rank of evaluations that the calling process makes


class Point(NamedTuple):
    """Weights kept for the learning curve, to be scored when the clock has stopped."""

    samples: int
    seconds: float
    weights: Weights


class Evaluation(NamedTuple):
    epoch: int
    start: float
    end: float
    score: Score
    updates_during: int
    torn: bool
    still: Weights | None  # the weights as they were at the start, kept if they changed


@dataclass
class Report:
    rank: int
    started: float = 0.0
    trained: float = 0.0  # when the strategy returned
    handovers: list[float] = field(default_factory=list)  # when labkit took over from the strategy, and gave back
    offered: int = 0  # rows
    samples: int = 0  # those of them that the strategy trained on
    skipped: dict[int, int] = field(default_factory=dict)  # the others, by step
    waiting: float = 0.0  # for locks and queues; the record has the waits in collectives
    communication: float = 0.0  # likewise
    bytes_put: int = 0
    memory: float = math.nan
    shares_memory: bool = False
    combines_gradients: bool = False
    update_times: array = field(default_factory=lambda: array("d"))
    staleness: array = field(default_factory=lambda: array("q"))
    steps_other_parameters: bool = False  # than the model's
    used_other_shards: bool = False  # than another rank, in some step
    logs: dict[int, dict[str, float]] = field(default_factory=dict)  # by step
    value: Any = None
    warnings: list[str] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    best: tuple[int, Weights] | None = None  # epoch and weights, under early stopping
    weights: Weights | None = None  # rank 0's, and every rank's if they differ
    optimizers: list[bytes] = field(default_factory=list)  # their states, for the next epoch's workers

    def now(self, device: torch.device | None = None) -> float:
        """Given a GPU, this first waits until that has done its work."""
        if device is not None and device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.monotonic() - self.started
