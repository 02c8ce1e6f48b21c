"""`train`, `compare` and `load`."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from labkit.api.variants import Strategy, Variant, find, make_plans
from labkit.common.notices import in_notebook
from labkit.common.words import counted
from labkit.training.comparison import Comparison
from labkit.training.launch import Observer, run_all
from labkit.training.plan import Plan, at_most
from labkit.training.run import Run
from labkit.training.task import Task
from labkit.watch.registry import debugger
from labkit.world import archive
from labkit.world.result import Result

MOST_SEEDS = 10_000


def train(
    strategy: Strategy,
    task: Task,
    ranks: int = 2,
    epochs: int = 5,
    batch_size: int = 64,
    seed: int = 0,
    evaluate: str = "end",
    *,
    patience: int | None = None,
    slow_rank: Mapping[int, float] | None = None,
    delay: float = 0.0,
    backend: str = "gloo",
    device: str | torch.device | None = None,
    threads: int = 1,
    timeout: float | None = None,
    watch: bool = True,
    progress: bool = True,
    repeatable: bool = False,
    ignore: Iterable[str] = (),
    **options: Any,
) -> Run:
    """Train on real ranks with a built-in strategy or a function of one Job, which is given `options`."""
    plan = Plan(
        find(strategy),
        task,
        options,
        ranks=ranks,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        evaluate=evaluate,
        patience=patience,
        slow_rank=slow_rank,
        delay=delay,
        backend=backend,
        device=device,
        threads=threads,
        timeout=timeout,
        watch=watch,
        repeatable=repeatable,
        ignore=ignore,
    )
    with _progress_bar(progress) as observe:
        return run_all({plan.name: plan}, [plan.seed], observe)[plan.name][0]


def compare(
    strategies: Iterable[Strategy] | Mapping[str, Variant],
    task: Task | Callable[..., Task],
    ranks: int = 2,
    seeds: int | Iterable[int] = 3,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Train with each strategy from the same first weights, on the same batches, once per seed.

    For variants, pass a mapping from labels to `{"strategy": ..., option: ...}`. `evaluate` may be a list of policies.
    `sweep` maps names to lists of values, and every combination is run. A name goes to `train`, to the strategies that
    take it, or to `task` if that is a function. If it ends early, the finished runs are in `Comparison.partial`.
    """
    runs: dict[str, list[Run]] = {}
    try:
        plans = make_plans(strategies, task, {"ranks": ranks, **options}, sweep)
        with _progress_bar(progress) as observe:
            return Comparison(run_all(plans, _seeds(seeds, next(iter(plans.values())).seed), observe, runs))
    except BaseException as error:
        vars(error)["comparison"] = partial = Comparison(runs)
        if partial.runs:
            Comparison.partial = partial
            finished = counted(sum(map(len, runs.values())), "run")
            error.add_note(f"labkit: {finished} had finished. To get the results, use labkit.Comparison.partial")
        raise


def load(path: str | os.PathLike) -> Result | Run | Comparison:
    """Open a file that `save` wrote, or the folder of a recorded job. No code in it is run."""
    path = Path(path).expanduser()
    if path.is_dir():
        folder = debugger.read_folder(path)
        if folder.running:
            print(folder.running)
        return Result([None] * folder.ranks, folder.findings, folder.record)
    makers = {"Result": Result._from_data, "Run": Run._from_data, "Comparison": Comparison._from_data}
    return archive.read(path, makers | {"Verification": debugger.load_verification})


def _seeds(seeds: int | Iterable[int], first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        seeds = range(first, first + at_most("seeds", seeds, MOST_SEEDS))
    seeds = [at_most("seed", seed, 2**64 - 1, least=0) for seed in itertools.islice(seeds, MOST_SEEDS + 1)]
    if not 0 < len(seeds) <= MOST_SEEDS:
        raise ValueError(f"seeds must list from 1 to {MOST_SEEDS:,} seeds. Pass how many to use, or a list of them.")
    return seeds


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[Observer]:
    from tqdm import tqdm

    style = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
    hidden = not shown or "TORCHELASTIC_RUN_ID" in os.environ
    file = _NotebookLine() if in_notebook() else None
    with tqdm(total=1.0, delay=1.0, leave=False, bar_format=style, disable=hidden, miniters=0, file=file) as bar:

        def observe(label: str, done: float, *_: object) -> None:
            bar.set_description_str(label, refresh=False)
            bar.update(min(done, 1.0) - bar.n)

        yield observe


class _NotebookLine:
    """A line of text that rewrites itself. A widget would show an error once the notebook is saved and opened again."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._shown: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if self._shown:
            self._shown.update({"text/plain": text.strip()} if text.strip() else {"text/html": ""}, raw=True)
        elif text.strip():
            self._shown = display({"text/plain": text.strip()}, raw=True, display_id=True)
