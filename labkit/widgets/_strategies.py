"""The strategy explorer."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch

from labkit import tasks
from labkit.show import curves
from labkit.show.html import note
from labkit.show.panel import WIDE_LABEL, Panel
from labkit.training.api import make_plans, run_all
from labkit.training.checks import BUILT_IN
from labkit.training.comparison import Comparison
from labkit.training.memory import Memory
from labkit.training.plan import POLICIES
from labkit.training.run import Run
from labkit.training.task import Task

_REDRAW_SECONDS = 0.5
_FIRST_CHOICE = ("single", "hogwild", "ddp")


class StrategyExplorer(Panel):
    def __init__(self, task: Task | None) -> None:
        if not isinstance(task, Task | None):
            raise TypeError(f"task must be a labkit.Task, or None for the digits; got {type(task).__name__}.")
        self._task = task or tasks.digits()
        rate = self._task.optimizer(self._task.model().parameters()).param_groups[0]["lr"]
        names = dict.fromkeys([*_FIRST_CHOICE, *BUILT_IN])
        self._chosen = [
            widgets.Checkbox(name in _FIRST_CHOICE, description=name, indent=False, layout={"width": "120px"})
            for name in names
        ]
        self._ranks = widgets.IntSlider(2, min=1, max=8, description="ranks", style=WIDE_LABEL)
        rates = [
            (f"{value:g}", value) for value in sorted({rate * f for f in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)})
        ]
        self._rate = widgets.SelectionSlider(options=rates, value=rate, description="learning rate", style=WIDE_LABEL)
        sizes = [16, 32, 64, 128, 256, 512]
        self._batch = widgets.SelectionSlider(options=sizes, value=64, description="global batch", style=WIDE_LABEL)
        self._epochs = widgets.IntSlider(10, min=1, max=30, description="epochs", style=WIDE_LABEL)
        self._slow = widgets.IntSlider(0, max=20, description="slow rank (ms)", style=WIDE_LABEL)
        self._policy = widgets.Dropdown(options=POLICIES, description="evaluate", style=WIDE_LABEL)
        self._drawn = 0.0
        boxes = widgets.HBox(self._chosen, layout={"width": "100%", "flex_flow": "row wrap"})
        super().__init__([boxes, self._ranks, self._rate, self._batch, self._epochs, self._slow, self._policy])

    def _run(self) -> None:
        names = [box.description for box in self._chosen if box.value]
        if not names:
            raise ValueError("Tick at least one strategy.")
        optimizer = functools.partial(_at_rate, self._task.optimizer, self._rate.value)
        settings = {
            **{"ranks": self._ranks.value, "batch_size": self._batch.value, "epochs": self._epochs.value},
            **{"evaluate": self._policy.value, "slow_rank": {self._ranks.value - 1: self._slow.value / 1e3}},
        }
        plans = make_plans(names, dataclasses.replace(self._task, optimizer=optimizer), settings)
        self._drawn = 0.0
        comparison = Comparison(run_all(plans, [0], self._observe))
        self._show(comparison.plot(), comparison._repr_html_())

    def _observe(self, label: str, done: float, memory: Memory, runs: dict[str, list[Run]]) -> None:
        self._progress.value = done
        growing = memory.previews[memory.previews[:, 0] > 0]
        if len(growing) and time.monotonic() - self._drawn > _REDRAW_SECONDS:
            rows: dict[str, np.ndarray] = {
                name: same[0].history[["samples", "seconds", "loss"]].to_numpy() for name, same in runs.items() if same
            }
            figure = curves.draw_growing(rows | {label: growing}, {name: name for name in runs})
            self._show(figure, note("Drawing takes a core from the ranks. For timings to quote, use labkit.compare."))
            self._drawn = time.monotonic()


def _at_rate(make_optimizer: Callable, rate: float, parameters: Any) -> torch.optim.Optimizer:
    optimizer = make_optimizer(parameters)
    first = optimizer.param_groups[0]["lr"]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] / first * rate if first else rate
    return optimizer
