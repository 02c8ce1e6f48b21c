"""`train` and `compare`, which turn the names of strategies and their options into Plans; and `load`."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from labkit import strategies as built_in
from labkit.common.notices import in_notebook
from labkit.common.words import counted
from labkit.training.comparison import Comparison
from labkit.training.launch import Observer, run_all
from labkit.training.plan import SETTINGS, Plan, at_most, name_of, needs_of, options_of, unknown
from labkit.training.run import Run
from labkit.training.task import Task
from labkit.watch.registry import debugger
from labkit.world import archive
from labkit.world.result import Result

BUILT_IN = {name: getattr(built_in, name) for name in built_in.__all__}
MOST_SEEDS = 10_000
Strategy = str | Callable[..., Any]
Variant = Strategy | Mapping[str, Any]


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
        _find(strategy),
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
    task: Task,
    ranks: int = 2,
    seeds: int | Iterable[int] = 3,
    *,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Train with each strategy from the same first weights, on the same batches, once per seed.

    For variants, pass a mapping from labels to `{"strategy": ..., option: ...}`. `evaluate` may be a list of policies.
    Whatever ends it early has the finished runs as `.comparison`.
    """
    runs: dict[str, list[Run]] = {}
    try:
        plans = make_plans(strategies, task, {"ranks": ranks, **options})
        with _progress_bar(progress) as observe:
            return Comparison(run_all(plans, _seeds(seeds, next(iter(plans.values())).seed), observe, runs))
    except BaseException as error:
        vars(error)["comparison"] = Comparison(runs)
        if finished := sum(map(len, runs.values())):
            where = "sys.last_value.comparison" if in_notebook() else "this error's .comparison"
            error.add_note(f"labkit: {counted(finished, 'run')} had finished. See {where}.")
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
    return archive.read(path, makers)


def _seeds(seeds: int | Iterable[int], first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        seeds = range(first, first + at_most("seeds", seeds, MOST_SEEDS))
    seeds = [at_most("seed", seed, 2**64 - 1, least=0) for seed in itertools.islice(seeds, MOST_SEEDS + 1)]
    if not 0 < len(seeds) <= MOST_SEEDS:
        raise ValueError(f"seeds must list from 1 to {MOST_SEEDS:,} seeds. Pass how many to use, or a list of them.")
    return seeds


def _find(strategy: Strategy) -> Callable[..., Any]:
    if isinstance(strategy, str):
        if strategy not in BUILT_IN:
            raise ValueError(unknown("strategy", strategy, BUILT_IN) + " Or pass a function of one job.")
        return BUILT_IN[strategy]
    if not callable(strategy):
        raise TypeError(f"A strategy is a name such as 'ddp', or a function of one job; got {type(strategy).__name__}.")
    return strategy


def make_plans(strategies: Iterable[Strategy] | Mapping[str, Variant], task: Task, common: dict) -> dict[str, Plan]:
    variants = _labelled(strategies)
    if isinstance(policies := common.get("evaluate"), list | tuple):
        variants = {
            f"{label}, {policy}" if len(variants) > 1 else policy: {"evaluate": policy} | variant
            for label, variant in variants.items()
            for policy in policies
        }
    if not variants:
        raise ValueError("There is nothing to compare. Pass a list of strategies, such as ['single', 'ddp'].")
    functions = {label: _find(variant["strategy"]) for label, variant in variants.items()}
    taken = {option for function in functions.values() for option in options_of(function)} - set(SETTINGS)
    if common.get("backend") == "auto" and any(needs_of(each).weights == "shared" for each in functions.values()):
        common = common | {"backend": "gloo"}  # a comparison is fair only on one kind of device

    plans = {}
    for label, variant in variants.items():
        # An option for some of the strategies is left out for the others.
        given = {name: value for name, value in common.items() if name not in taken - set(options_of(functions[label]))}
        given |= variant
        settings = {name: given.pop(name) for name in SETTINGS if name in given}
        plans[label] = Plan(_find(given.pop("strategy")), given.pop("task", task), given, **settings)
    if len({plan.seed for plan in plans.values()}) > 1:
        raise ValueError("Every variant runs with the same seeds. Pass seeds= to compare, not seed to a variant.")
    return plans


def _labelled(strategies: Iterable[Strategy] | Mapping[str, Variant]) -> dict[str, dict[str, Any]]:
    if isinstance(strategies, Mapping):
        variants = {
            str(label): dict(variant) if isinstance(variant, Mapping) else {"strategy": variant}
            for label, variant in strategies.items()
        }
        if unnamed := [label for label, variant in variants.items() if "strategy" not in variant]:
            raise ValueError(f'The variant {unnamed[0]!r} names no strategy. Add "strategy": ... to it.')
        return variants
    variants = {}
    for strategy in (
        strategies if isinstance(strategies, Iterable) and not isinstance(strategies, str) else [strategies]
    ):
        if (label := name_of(_find(strategy))) in variants:
            raise ValueError(
                f"{label!r} is there twice. To label variants, pass {{'label': {{'strategy': ...}}, ...}}."
            )
        variants[label] = {"strategy": strategy}
    return variants


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[Observer]:
    from tqdm import tqdm

    style = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
    hidden, file = not shown or "TORCHELASTIC_RUN_ID" in os.environ, _NotebookLine() if in_notebook() else None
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
