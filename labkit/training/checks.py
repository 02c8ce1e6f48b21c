"""Turn what the user asked of `train` into a Plan, or into a clear error, before anything starts."""

import dataclasses
import difflib
import inspect
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from labkit import strategies
from labkit.training import cluster
from labkit.training.plan import NEED_SHARED_WEIGHTS, POLICIES, Plan, refusal_without_shared_weights
from labkit.training.task import Task
from labkit.watch.findings import listed
from labkit.world.options import check_options, check_timeout, whole_number

Strategy = str | Callable[..., None]

BUILT_IN = {name: getattr(strategies, name) for name in strategies.__all__}
SHARED_MEMORY = (strategies.hogwild, strategies.shared_grads, strategies.queue)


def find_strategy(strategy: Strategy) -> Callable[..., None]:
    if isinstance(strategy, str):
        if strategy not in BUILT_IN:
            raise ValueError(_unknown("strategy", strategy, list(BUILT_IN)) + " Or pass a function of one job.")
        return BUILT_IN[strategy]
    if not callable(strategy):
        raise TypeError(f"A strategy is a name such as 'ddp', or a function of one job; got {type(strategy).__name__}.")
    return strategy


def name_of(strategy: Callable) -> str:
    return getattr(getattr(strategy, "func", strategy), "__name__", type(strategy).__name__)


def options_of(strategy: Callable) -> list[str]:
    return list(inspect.signature(strategy).parameters)[1:]


def make_plan(strategy: Strategy, task: Task, settings: Mapping[str, Any], options: dict[str, Any]) -> Plan:
    """`settings` are train's own arguments, and `options` the strategy's."""
    function = find_strategy(strategy)
    name, evaluate, patience = name_of(function), settings["evaluate"], settings["patience"]
    if not isinstance(task, Task):
        raise TypeError(f"task must be a labkit.Task, such as labkit.tasks.digits(); got {type(task).__name__}.")
    _check_strategy_options(function, options, list(settings))
    _check_policy(evaluate, patience, function, task)

    joined, backend, device = dist.is_torchelastic_launched(), settings["backend"], settings["device"]
    if function in SHARED_MEMORY:
        if joined:
            raise ValueError(cluster.no_shared_memory(name))
        if backend == "nccl" or str(device).startswith("cuda"):
            raise ValueError(f"{name} keeps its weights in the CPU's shared memory. On GPUs, use ddp or allreduce.")
        backend = "gloo" if backend == "auto" else backend
    if joined:
        world = cluster.options(backend, device, evaluate, settings["delay"])
    else:
        ranks = whole_number("ranks", settings["ranks"])
        used = 1 if function is strategies.single else ranks
        world = check_options(used, backend, device, settings["threads"], settings["watch"])
    slow_rank = _check_slow_rank(settings["slow_rank"], world.ranks if joined else ranks)
    if function is strategies.single:
        world = dataclasses.replace(world, ranks=1)
    delay = _seconds("delay", settings["delay"])
    if delay and not world.watch:
        raise ValueError("delay is added to the calls that labkit watches: leave watch=True.")
    return Plan(
        name=name,
        strategy=function,
        strategy_options=options,
        task=task,
        epochs=whole_number("epochs", settings["epochs"]),
        batch_size=whole_number("batch_size", settings["batch_size"]),
        seed=whole_number("seed", settings["seed"], least=0),
        evaluate=evaluate,
        patience=None if patience is None else whole_number("patience", patience),
        slow_rank=slow_rank,
        delay=delay,
        world=world,
        timeout=check_timeout(settings["timeout"]),
        joined=joined,
    )


def _check_strategy_options(strategy: Callable, options: dict[str, Any], settings: list[str]) -> None:
    signature, name = inspect.signature(strategy), name_of(strategy)
    try:
        signature.bind(None, **options)
    except TypeError as error:
        if unknown := [option for option in options if option not in signature.parameters]:
            hint = " The learning rate belongs to the Task's optimizer." * (unknown[0] == "lr")
            raise TypeError(
                _unknown(f"option for {name}:", unknown[0], options_of(strategy) + settings) + hint
            ) from None
        raise TypeError(f"A strategy is called as {name}(job), with its options by name: {error}.") from None
    if strategy is strategies.hogwild:
        choices = typing.get_args(typing.get_args(signature.parameters["lock"].annotation)[0])
        if options.get("lock") not in (*choices, None):
            raise ValueError(_unknown("lock", options["lock"], list(choices)))
    if strategy is strategies.local_sgd and "every" in options:
        whole_number("every", options["every"])


def _check_policy(evaluate: str, patience: int | None, strategy: Callable, task: Task) -> None:
    if evaluate not in POLICIES:
        raise ValueError(_unknown("evaluation policy", evaluate, list(POLICIES)))
    if patience is not None and evaluate == "end":
        raise ValueError(
            "patience needs evaluations during training, and evaluate='end' has none. Try evaluate='pause'."
        )
    if evaluate != "end" and task.val is None:
        raise ValueError(f"evaluate={evaluate!r} needs validation data. Give the Task a val dataset.")
    if evaluate in NEED_SHARED_WEIGHTS and strategy in BUILT_IN.values() and strategy not in SHARED_MEMORY:
        raise ValueError(refusal_without_shared_weights(evaluate, name_of(strategy)))


def _check_slow_rank(slow_rank: Mapping[int, float] | None, ranks: int) -> dict[int, float]:
    if slow_rank is None:
        return {}
    if not isinstance(slow_rank, Mapping):
        raise TypeError(f"slow_rank maps a rank to its extra seconds per step, as in {{1: 0.005}}; got {slow_rank!r}.")
    if beyond := [rank for rank in slow_rank if whole_number("A rank in slow_rank", rank, least=0) >= ranks]:
        raise ValueError(f"slow_rank names rank {beyond[0]}, and the last rank is {ranks - 1}.")
    return {rank: seconds for rank, seconds in slow_rank.items() if _seconds("slow_rank", seconds)}


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} takes a number of seconds, 0 or more; got {value!r}.")
    return float(value)


def _unknown(what: str, given: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(given).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Choose from {listed(known, most=30)}."
