"""What the processes of a verification tell each other, as files in a scratch folder.

    file           written by                read by
    7-weights-0    rank 0                    the references: the first model, as step 7 found it
    7-rank-1       rank 1                    the references, for its rows, and the judge
    7-reference-1  a reference               the judge

The judge deletes a step's files when it has read them, and a rank waits for that before it gets two steps ahead. So
the folder never holds more than two steps.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.common.files import write_atomically
from labkit.common.frames import Place

ENDED = "ended"  # this file says that the ranks have ended
CLOSED = "closed"  # and this one that nobody reads their steps any more

Sketches = dict[str, np.ndarray]  # by the name of a parameter or a buffer


class Draw(NamedTuple):
    """One batch that a rank took from a DataLoader for training, or the end of that loader."""

    iterator: int  # counted in the order in which the process made them
    line: tuple  # of the user's, that asked for the batch
    dataset_size: int
    loader_size: int
    rows: bytes = b""  # pickled, as they were before collating; empty at the end
    checksum: int = 0


@dataclass
class Step:
    """What one process did from the end of one optimizer step to the end of the next."""

    world_size: int = 1
    place: Place = Place()
    # By quantity: the tensors at the "start" and "after" the step; the "update" between those; the "change" from the
    # start before to this one; the "gradient" that was applied; the process's "own", from backward; and, if the
    # step made calls, the gradient that it "left".
    sketches: dict[str, Sketches] = field(default_factory=lambda: defaultdict(dict))
    unclipped: float = 0.0  # the norm of the gradient, if clip_grad_norm_ was called
    shapes: dict[str, tuple] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # the optimizer's, for each parameter
    inputs: dict[tuple, np.ndarray] = field(default_factory=dict)  # totals of what the models were called with
    random: dict[str, int] = field(default_factory=dict)  # the state of each generator that was drawn from
    draws: list[Draw] = field(default_factory=list)
    seen: set[Any] = field(default_factory=set)  # dtypes, and words such as "dropout" for what else was met
    writes: list[tuple[int, Place]] = field(default_factory=list)  # to the traced tensor: its checksum, and the line


@dataclass(frozen=True)
class Exchange:
    folder: Path

    def put(self, name: str, value: Any = None) -> None:
        with write_atomically(self.folder / name, durable=False) as file:
            torch.save(value, file, pickle_protocol=5)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def get(self, name: str) -> Any:
        """None if there is no such file."""
        return torch.load(self.folder / name, weights_only=False, mmap=True) if self.has(name) else None

    def wait(self, is_ready: Callable[[], object], patience: float = math.inf) -> bool:
        """Whether it got ready before the patience ran out or the exchange was closed."""
        start = time.monotonic()
        while not is_ready():
            waited = time.monotonic() - start
            if self.has(CLOSED) or waited > patience:
                return False
            time.sleep(min(0.002 + waited / 20, 0.05))
        return True

    def steps_of_ranks(self, number: int) -> list[Step]:
        """Wait for this step of every rank. Gives none if some rank will never take it."""
        steps: list[Step] = []
        while not steps or len(steps) < steps[0].world_size:
            name = f"{number}-rank-{len(steps)}"
            self.wait(lambda: self.has(name) or self.has(ENDED))  # noqa: B023
            if not self.has(name):
                return []
            steps.append(self.get(name))
        return steps


@dataclass(frozen=True)
class Plan:
    """What the processes of one launch are to do."""

    ranks: int  # that the user asked for
    steps: float  # after which to stop
    exchange: Exchange = Exchange(Path())
    side: int = 0  # 0 for the ranks; 1 or -1 for a reference, which is given weights a little above or below theirs
    is_quiet: bool = False
    in_turn: bool = False  # whether a reference takes the ranks' batches one after another, and not as one
    autocast: bool = False  # whether to leave it on
    traced: str = ""  # the tensor whose writes in the last step are noted
