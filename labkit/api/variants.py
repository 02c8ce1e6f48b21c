"""Turn the arguments of `compare` into a Plan for each row of its table.

    strategies --> variants by label --> one for each combination of the swept names that it takes --> Plans

Each name, swept or fixed, goes to whoever takes it: `train`, the strategy, or the function that makes the task.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from labkit import strategies as built_in
from labkit.common.tensors import leaves
from labkit.training.comparison import COLUMNS
from labkit.training.needs import name_of, needs_of, unknown
from labkit.training.plan import SETTINGS, Plan, at_most
from labkit.training.task import Task

BUILT_IN = {name: getattr(built_in, name) for name in built_in.__all__}
MOST_COMBINATIONS = 10_000
Strategy = str | Callable[..., Any]
Variant = Strategy | Mapping[str, Any]


def find(strategy: Strategy) -> Callable[..., Any]:
    if isinstance(strategy, str):
        if strategy not in BUILT_IN:
            raise ValueError(unknown("strategy", strategy, BUILT_IN) + " Or pass a function of one job.")
        return BUILT_IN[strategy]
    if not callable(strategy):
        raise TypeError(f"A strategy is a name such as 'ddp', or a function of one job; got {type(strategy).__name__}.")
    return strategy


def make_plans(
    strategies: Iterable[Strategy] | Mapping[str, Variant], task: Any, common: dict, sweep: Mapping | None = None
) -> dict[str, Plan]:
    sweep = _check_sweep({} if sweep is None else sweep)
    if "evaluate" in sweep and isinstance(common.get("evaluate"), list | tuple):
        raise ValueError("evaluate is both swept and given as a list. Put all its values in one of the two.")
    variants = _labelled(strategies, task, common.get("evaluate"))
    functions = [variant[part] for variant in variants.values() for part in ("strategy", "task")]
    names = itertools.chain(common, sweep, *variants.values())
    takers = {name: _takers(name, functions) for name in names}
    tasks: dict[tuple, Task] = {}
    plans = {}
    for label, variant in variants.items():
        strategy = variant.pop("strategy")
        source = variant.pop("task")
        ignored = _ignored_names(strategy, source, takers, sweep)
        fixed = {name: value for name, value in common.items() if name not in ignored}
        grid = {name: values for name, values in sweep.items() if name not in ignored and name not in variant}
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values))
            chosen = point | variant
            given = fixed | chosen

            for_task = {name: value for name, value in given.items() if source in takers[name]}
            for_train = {name: value for name, value in given.items() if name in SETTINGS}
            for_strategy = {
                name: value
                for name, value in given.items()
                if name not in for_train and (strategy in takers[name] or name not in for_task)
            }

            swept = {name: _plain(chosen[name]) if name in chosen else None for name in sweep}
            row = ", ".join([label, *(f"{name}={swept[name]}" for name in point)])
            plans[row] = Plan(strategy, _task_of(source, for_task, tasks), for_strategy, label, swept, **for_train)
    if len({plan.seed for plan in plans.values()}) > 1:
        raise ValueError("Every variant runs with the same seeds. Pass seeds= to compare, not seed to a variant.")
    return plans


def _ignored_names(strategy: Callable, source: Any, takers: dict[str, list], sweep: dict) -> set[str]:
    """Those that only other variants take. One that nobody takes is passed on, for the Plan to refuse."""
    ignored = {name for name, those in takers.items() if those and not (strategy in those or source in those)}
    ignored -= set(SETTINGS)
    if needs_of(strategy).one_rank:
        ignored |= {name for name in ("ranks", "delay") if name in sweep and source not in takers[name]}
    return ignored


def _check_sweep(sweep: Mapping) -> dict[str, list]:
    if not isinstance(sweep, Mapping):
        raise TypeError(f"sweep maps names to lists of values, as in {{'ranks': [1, 2]}}; got {sweep!r}.")
    checked = {}
    for name, values in sweep.items():
        if name in ("seed", "strategy", "task", "findings", *COLUMNS):
            raise ValueError(
                f"{name!r} cannot be swept. Pass seeds= for seeds, and variants for strategies and tasks. A name that "
                "is a column of the table must be changed."
            )
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"sweep needs a list of values for {name!r}; got {values!r}.")
        first_values = itertools.islice(values, MOST_COMBINATIONS + 1)
        checked[name] = [value.item() if isinstance(value, np.generic) else value for value in first_values]
        shown = [str(_plain(value)) for value in checked[name]]
        if not shown or len(set(shown)) < len(shown):
            raise ValueError(f"sweep needs values for {name!r}, each with a name of its own; got {shown}.")
    at_most("The number of combinations", math.prod(map(len, checked.values())), MOST_COMBINATIONS)
    return checked


def _labelled(strategies: Any, task: Any, policies: Any) -> dict[str, dict[str, Any]]:
    """Each variant as a new dict, with a function as its "strategy", and with a "task"."""
    if not isinstance(strategies, Mapping):
        is_one = isinstance(strategies, str) or not isinstance(strategies, Iterable)
        listed = [strategies] if is_one else list(strategies)
        strategies = {name_of(find(strategy)): strategy for strategy in listed}
        if len(strategies) < len(listed):
            raise ValueError("A strategy is there twice. To label variants, pass {'label': {'strategy': ...}, ...}.")
    variants = {}
    for label, given in strategies.items():
        variant = {"task": task, **(given if isinstance(given, Mapping) else {"strategy": given})}
        if "strategy" not in variant:
            raise ValueError(f'The variant {label!r} names no strategy. Add "strategy": ... to it.')
        variant["strategy"] = find(variant["strategy"])
        if isinstance(policies, list | tuple) and "evaluate" not in variant:
            for policy in policies:
                variants[f"{label}, {policy}" if len(strategies) > 1 else policy] = {"evaluate": policy} | variant
        else:
            variants[str(label)] = variant
    if not variants:
        raise ValueError("There is nothing to compare. Pass a list of strategies, such as ['single', 'ddp'].")
    return variants


def _takers(name: str, functions: list[Any]) -> list[Any]:
    """The functions with a parameter of this name. If there are none, and it is not train's, those that take any."""
    if name == "seed":  # always the run's, though a task's function may have one for its data
        return []
    parameters = [(function, inspect.signature(function).parameters) for function in filter(callable, functions)]
    named = [function for function, own in parameters if name in own]
    if named or name in SETTINGS:
        return named
    return [function for function, own in parameters if any(each.kind is each.VAR_KEYWORD for each in own.values())]


def _task_of(source: Any, arguments: dict[str, Any], tasks: dict[tuple, Task]) -> Task:
    """Rows with equal arguments get the very same Task, and so the same first weights and the same baseline."""
    if not callable(source):
        return source
    values = sorted(arguments.items())
    key = id(source), repr(values), *(leaf if isinstance(leaf, Hashable) else id(leaf) for leaf in leaves(values))
    if key not in tasks:
        tasks[key] = source(**arguments)
    return tasks[key]


def _plain(value: Any) -> Any:
    """A number or a text, which a table can show and a file can hold."""
    return value if isinstance(value, int | float | str) else getattr(value, "__name__", str(value))
