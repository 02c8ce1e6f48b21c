"""The two explorers, and the Run button that they share."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from labkit import tasks
from labkit.api.variants import BUILT_IN, make_plans
from labkit.common.frames import shell
from labkit.common.notices import in_notebook
from labkit.show import curves, html, style
from labkit.show.panel import Panel
from labkit.training.comparison import Comparison
from labkit.training.launch import run_all
from labkit.training.optimizers import Parameters
from labkit.training.policies import POLICIES
from labkit.training.run import Run
from labkit.training.task import Task
from labkit.world.api import run
from labkit.world.result import WorldError

_REDRAW_SECONDS = 0.5
_FIRST_CHOICE = ("single", "hogwild", "ddp")
# The code that the ranks run, which is also the figure's title.
_CALLS = {
    "all_reduce": "dist.all_reduce(x, op=ReduceOp.{op})",
    "broadcast": "dist.broadcast(x, src={root})",
    "reduce": "dist.reduce(x, dst={root}, op=ReduceOp.{op})",
    "all_gather": "dist.all_gather(parts, x)",
    "gather": "dist.gather(x, parts if rank == {root} else None, dst={root})",
    "scatter": "dist.scatter(piece, pieces if rank == {root} else None, src={root})",
    "reduce_scatter": "dist.reduce_scatter(piece, pieces, op=ReduceOp.{op})",
    "all_to_all": "dist.all_to_all_single(x, x.clone())",
}


class Explorer(Panel):
    """Controls and a Run button, which calls `explore`. Errors are shown in place of the figure."""

    def __init__(self, controls: list[widgets.Widget], explore: Callable[[], None]) -> None:
        self._explore = explore
        self._button = widgets.Button(description="Run", button_style="primary", icon="play")
        self._button.on_click(self._pressed)
        self._progress = widgets.FloatProgress(max=1.0, layout={"visibility": "hidden"})
        self._busy_until = 0.0  # by the browser's clock
        wrapped = widgets.HBox(controls, layout={"flex_flow": "row wrap"})
        super().__init__([wrapped, widgets.HBox([self._button, self._progress])])

    def _pressed(self, _: object) -> None:
        started = time.time()
        header = shell().kernel.get_parent()["header"] if in_notebook() else {}
        clicked = header["date"].timestamp() if header.get("msg_type") == "comm_msg" else started
        if clicked < self._busy_until:
            return  # the second half of a double click, which waited in the kernel's queue
        self._button.disabled = True
        self._progress.value = 0.0
        self._progress.layout.visibility = "visible"
        try:
            self._explore()
        except KeyboardInterrupt:
            self.show(None, html.note("Stopped. Press Run to start again."))
        except WorldError as error:
            self.show(None, error.finding._repr_html_())
        except Exception as error:  # Jupyter would hide it in the log console
            self.show(None, html.card(style.RED, "error", str(error)))
        finally:
            self._button.disabled = False
            self._progress.layout.visibility = "hidden"
            self._busy_until = clicked + (time.time() - started)


def _slider(description: str, values: Any, first: float) -> widgets.SelectionSlider:
    options = [(f"{value:g}", value) for value in values]
    wide = {"description_width": "110px"}
    return widgets.SelectionSlider(options=options, value=first, description=description, style=wide)


class StrategyExplorer(Explorer):
    def __init__(self, task: Task | None) -> None:
        if not isinstance(task, Task | None):
            raise TypeError(f"task must be a labkit.Task, or None for the digits; got {type(task).__name__}.")
        self._task = task or tasks.digits()
        model = self._task.model()
        rate = self._task.optimizer(Parameters(model, model.parameters())).param_groups[0]["lr"]
        self._boxes = [
            widgets.Checkbox(name in _FIRST_CHOICE, description=name, indent=False, layout={"width": "120px"})
            for name in dict.fromkeys([*_FIRST_CHOICE, *BUILT_IN])
            if name != "cadence"  # it needs to be told the names of the model's parts
        ]
        self._ranks = _slider("ranks", range(1, 9), 2)
        self._rate = _slider(
            "learning rate", [rate * times for times in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)], rate
        )
        self._batch = _slider("rows per step", [16, 32, 64, 128, 256, 512], 64)
        self._epochs = _slider("epochs", range(1, 31), 10)
        self._slow = _slider("slow rank (ms)", range(21), 0)
        self._policy = widgets.Dropdown(options=list(POLICIES), description="evaluate")
        self._drawn = 0.0
        boxes = widgets.HBox(self._boxes, layout={"width": "100%", "flex_flow": "row wrap"})
        controls = [boxes, self._ranks, self._rate, self._batch, self._epochs, self._slow, self._policy]
        super().__init__(controls, self._compare)

    def _compare(self) -> None:
        variants = {box.description: {"strategy": box.description} for box in self._boxes if box.value}
        if not variants:
            raise ValueError("Tick at least one strategy.")
        ranks = self._ranks.value
        if "hogwild" in variants:  # each worker steps on its share alone, so that share must be a whole batch
            variants["hogwild"]["batch_size"] = ranks * self._batch.value
        settings = {
            "ranks": ranks,
            "batch_size": self._batch.value,
            "epochs": self._epochs.value,
            "evaluate": self._policy.value,
            "slow_rank": {ranks - 1: self._slow.value / 1e3},
        }
        optimizer = functools.partial(_at_rate, self._task.optimizer, self._rate.value)
        plans = make_plans(variants, dataclasses.replace(self._task, optimizer=optimizer), settings)
        comparison = Comparison(run_all(plans, [0], self._observe))
        self.show(comparison.plot(), comparison._repr_html_())

    def _observe(self, label: str, done: float, growing: np.ndarray, runs: dict[str, list[Run]]) -> None:
        self._progress.value = done
        if len(growing) and time.monotonic() - self._drawn > _REDRAW_SECONDS:
            columns = ["samples", "seconds", "loss"]
            finished = {name: same[0].history[columns].to_numpy() for name, same in runs.items() if same}
            figure = curves.draw_growing(finished | {label: growing}, {name: name for name in runs})
            self.show(figure, html.note("Drawing takes a core from the ranks. For times to quote, use labkit.compare."))
            self._drawn = time.monotonic()


def _at_rate(make_optimizer: Callable, rate: float, parameters: Any) -> torch.optim.Optimizer:
    """The first group of parameters gets `rate`, and the others keep their proportion to it."""
    optimizer = make_optimizer(parameters)
    first = optimizer.param_groups[0]["lr"]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] / first * rate if first else rate
    return optimizer


class CollectiveExplorer(Explorer):
    def __init__(self) -> None:
        self._collective = widgets.Dropdown(options=list(_CALLS), description="collective")
        self._ranks = widgets.IntSlider(3, min=2, max=4, description="ranks")
        self._root = widgets.IntSlider(0, description="root")
        self._op = widgets.Dropdown(options=["SUM", "MAX", "MIN", "PRODUCT"], description="reduce op")
        widgets.dlink((self._ranks, "value"), (self._root, "max"), lambda ranks: ranks - 1)
        widgets.dlink((self._collective, "value"), (self._root, "disabled"), lambda name: "{root}" not in _CALLS[name])
        widgets.dlink((self._collective, "value"), (self._op, "disabled"), lambda name: "{op}" not in _CALLS[name])
        super().__init__([self._collective, self._ranks, self._root, self._op], self._call)

    def _call(self) -> None:
        name = self._collective.value
        call = _CALLS[name].format(root=self._root.value, op=self._op.value)
        before, after = zip(*run(before_and_after, name, self._root.value, call, ranks=self._ranks.value).values)
        colours = {value: style.rank_colour(rank) for rank, row in enumerate(before) for value in row}
        caption = "A cell has the colour of the rank that first held its value."
        if set().union(*after) - set(colours):
            caption += " Grey values were computed."
        if not all(after):
            caption += " Only the root gets a result."
        self.show(_draw_grid(before, after, colours, call), html.note(caption))


def before_and_after(name: str, root: int, call: str) -> tuple[list[int], list[int]]:
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    x = 10 * (rank + 1) + torch.arange(ranks)
    before = x.tolist()
    parts = x.new_zeros(ranks, ranks)
    piece = x.new_zeros(1)
    variables = {"rank": rank, "x": x, "parts": list(parts), "piece": piece, "pieces": list(x.split(1))}
    exec(call, {"dist": dist, "ReduceOp": dist.ReduceOp}, variables)
    if name in ("reduce", "gather") and rank != root:
        return before, []
    results = {"gather": parts, "all_gather": parts, "scatter": piece, "reduce_scatter": piece}
    return before, results.get(name, x).flatten().tolist()


def _draw_grid(before: tuple, after: tuple, colours: dict[int, str], title: str) -> Figure:
    """Each rank's values. One that has no colour is grey."""
    widths = [max(map(len, rows)) for rows in (before, after)]
    figure = style.new_figure(style.WIDTH, 1.2 + 0.45 * len(before))
    figure.suptitle(title, family="monospace", fontsize=11)
    both = figure.subplots(1, 2, width_ratios=widths, sharey=True)
    for axes, rows, name, width in zip(both, (before, after), ("Before", "After"), widths):
        for rank, row in enumerate(rows):
            for element, value in enumerate(row):
                colour = colours.get(value, style.GREY)
                axes.add_patch(Rectangle((element - 0.46, rank - 0.44), 0.92, 0.88, color=colour, alpha=0.45, lw=0))
                axes.text(element, rank, str(value), ha="center", va="center", fontsize=9)
        style.tidy(axes, name, xlabel="element", xticks=range(width))
        axes.axis((-0.5, width - 0.5, len(rows) - 0.5, -0.5))
    both[0].set_yticks(range(len(before)), [f"rank {rank}" for rank in range(len(before))])
    return figure
