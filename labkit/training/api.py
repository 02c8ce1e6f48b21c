"""`train` and `compare`."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from labkit.training.checks import SHARED_MEMORY, Strategy, find_strategy, make_plan, name_of, options_of
from labkit.training.comparison import Comparison
from labkit.training.memory import SAMPLES, Memory
from labkit.training.plan import Plan
from labkit.training.run import Run
from labkit.training.running import carry_out, first_model
from labkit.training.task import Task
from labkit.world.options import whole_number

Variant = Strategy | Mapping[str, Any]
# Called during a run with its label, the share of all the work that is done, its live memory, and the runs so far.
Observer = Callable[[str, float, Memory, dict[str, list[Run]]], None]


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
    **options: Any,
) -> Run:
    """Train on real ranks with a built-in strategy or a function of one Job, which is given `options`."""
    given = locals()
    plan = make_plan(strategy, task, {name: given[name] for name in _DEFAULTS}, options)
    return _with_progress_bar({plan.name: plan}, [plan.seed], progress)[plan.name][0]


_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(train).parameters.items()
    if parameter.default is not parameter.empty and name != "progress"
}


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
    """
    plans = make_plans(strategies, task, {"ranks": ranks, **options})
    first = next(iter(plans.values())).seed
    seeds = list(seeds) if isinstance(seeds, Iterable) else range(first, first + whole_number("seeds", seeds))
    if not seeds:
        raise ValueError("seeds is empty. Pass how many to use, or a list of them.")
    return Comparison(_with_progress_bar(plans, [whole_number("A seed", seed, least=0) for seed in seeds], progress))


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
    functions = {label: find_strategy(variant["strategy"]) for label, variant in variants.items()}
    taken = {option for function in functions.values() for option in options_of(function)} - _DEFAULTS.keys()
    if common.get("backend") == "auto" and any(function in SHARED_MEMORY for function in functions.values()):
        common = common | {"backend": "gloo"}  # a comparison is fair only on one kind of device

    plans = {}
    for label, variant in variants.items():
        # An option for some of the strategies is left out for the others.
        given = {name: value for name, value in common.items() if name not in taken - set(options_of(functions[label]))}
        given |= variant
        settings = {name: given.pop(name, default) for name, default in _DEFAULTS.items()}
        plans[label] = make_plan(given.pop("strategy"), given.pop("task", task), settings, given)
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
        if (label := name_of(find_strategy(strategy))) in variants:
            raise ValueError(
                f"{label!r} is there twice. To label variants, pass {{'label': {{'strategy': ...}}, ...}}."
            )
        variants[label] = {"strategy": strategy}
    return variants


def run_all(plans: dict[str, Plan], seeds: list[int], observe: Observer) -> dict[str, list[Run]]:
    """Seed by seed, so that a change in the machine's load hits every strategy alike."""
    runs: dict[str, list[Run]] = {label: [] for label in plans}
    for seed in seeds:
        firsts: dict[Task, torch.nn.Module] = {}
        for label, plan in plans.items():
            plan = dataclasses.replace(plan, seed=seed)
            if plan.task not in firsts:
                firsts[plan.task] = first_model(plan)

            def on_tick(memory: Memory, label: str = label, samples: int = plan.rows * plan.epochs) -> None:
                done = sum(map(len, runs.values())) + memory.total(SAMPLES) / samples
                observe(label, done / (len(plans) * len(seeds)), memory, runs)

            runs[label].append(carry_out(plan, firsts[plan.task], on_tick))
    return runs


def _with_progress_bar(plans: dict[str, Plan], seeds: list[int], shown: bool) -> dict[str, list[Run]]:
    from tqdm.auto import tqdm

    style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    hidden = not shown or "TORCHELASTIC_RUN_ID" in os.environ
    with tqdm(total=1.0, delay=1.0, leave=False, bar_format=style, disable=hidden, miniters=0) as bar:

        def observe(label: str, done: float, *_: object) -> None:
            bar.set_description_str(label, refresh=False)
            bar.update(done - bar.n)

        return run_all(plans, seeds, observe)
