"""What a strategy needs, and the Plan of one run: `train`'s arguments, checked before anything starts."""

import difflib
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from labkit.common.words import listed
from labkit.training.policies import POLICIES, Policy
from labkit.training.task import Task
from labkit.world.options import Options, check_ignore, check_options, check_timeout, choose_devices, whole_number

MOST_EPOCHS = 1_000_000
Function = TypeVar("Function", bound=Callable)


@dataclass(frozen=True)
class Needs:
    """Decorates a strategy, so that a run that cannot work is refused before it starts."""

    weights: Literal["replicas", "shared"] | None = None
    one_rank: bool = False
    options: Mapping[str, Callable[[str, Any], object]] = field(default_factory=dict)  # a check for each

    def __call__(self, strategy: Function) -> Function:
        vars(strategy)["needs"] = self
        return strategy


def unwrapped(strategy: Callable) -> Callable:
    return unwrapped(strategy.func) if isinstance(strategy, functools.partial) else strategy


def needs_of(strategy: Callable) -> Needs:
    needs = getattr(unwrapped(strategy), "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def name_of(strategy: Callable) -> str:
    return getattr(unwrapped(strategy), "__name__", type(unwrapped(strategy)).__name__)


def options_of(strategy: Callable) -> list[str]:
    return list(inspect.signature(strategy).parameters)[1:]


class Shard(NamedTuple):
    rows: np.ndarray
    samples: int
    weight: float  # 1 for an even shard; the weights of one batch add up to the number of workers
    amount: float  # what its rows were taken to weigh


@dataclass
class Plan:
    strategy: Callable[..., Any]
    task: Task
    options: dict[str, Any]  # the strategy's
    ranks: int = 2  # as asked for; `workers` says how many train
    epochs: int = 5
    batch_size: int = 64
    seed: int = 0
    evaluate: str = "end"
    patience: int | None = None
    slow_rank: Mapping[int, float] | None = None
    delay: float = 0.0
    backend: str = "gloo"
    device: str | torch.device | None = None
    threads: int = 1
    timeout: float | None = None
    watch: bool = True
    repeatable: bool = False
    ignore: Iterable[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.task, Task):
            raise TypeError(f"task must be a labkit.Task, as labkit.tasks.digits() is; got {type(self.task).__name__}.")
        self.name, self.needs = name_of(self.strategy), needs_of(self.strategy)
        self.joined = dist.is_torchelastic_launched()  # then torchrun's ranks are used as they are
        self.epochs = at_most("epochs", self.epochs, MOST_EPOCHS)
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.seed = at_most("seed", self.seed, 2**64 - 1, least=0)
        self.delay, self.timeout = _seconds("delay", self.delay), check_timeout(self.timeout)
        self._check_options()
        self.policy = self._choose_policy()
        self.ignore = check_ignore(self.ignore)
        world = replace(self._choose_world(), ignore=self.ignore)
        self.slow_rank = _check_slow_rank(self.slow_rank, world.ranks)
        self.world = replace(world, ranks=1, devices=world.devices[:1]) if self.needs.one_rank else world
        self.workers = self.world.ranks
        self.processes = self.workers + (self.policy.by == "extra process")
        self.rows = len(self.task.train)  # type: ignore[arg-type]
        self.steps_per_epoch = math.ceil(self.rows / self.batch_size)

    def shards(self, rank: int, epoch: int, weigh: Callable[[np.ndarray], float]) -> Iterator[Shard]:
        """This rank's rows of each batch. Every strategy sees the same global batches in the same order."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)  # NumPy slices quicker than torch
        workers, owners = self.workers, None
        if self.task.split_by is not None:
            labels, positions = np.unique(np.asarray(self.task.split_by), return_inverse=True)
            owners = positions * workers // len(labels)

        def rows_of(worker: int, batch: np.ndarray) -> np.ndarray:
            if owners is not None:
                return batch[owners[batch] == worker]
            return batch[math.ceil(len(batch) * worker / workers) : math.ceil(len(batch) * (worker + 1) / workers)]

        for start in range(0, self.rows, self.batch_size):
            batch = order[start : start + self.batch_size]
            own = rows_of(rank, batch)
            if weigh is len:
                part, whole = weigh(own), weigh(batch)
            else:
                parts = [weigh(rows) if len(rows := rows_of(other, batch)) else 0 for other in range(workers)]
                part, whole = parts[rank], sum(parts)
            if part:
                yield Shard(own, len(own), part * workers / whole, part)
            else:  # its loss would be 0 / 0, yet it has to take part: it borrows rows, at a weight of 0
                yield Shard(batch if self.task.weight else batch[:2], len(own), 0 if whole else 1, 0)

    def need_shared_memory(self) -> None:
        if self.joined:
            raise ValueError(f"{self.name} needs shared memory, and torchrun's ranks share none. Use ddp or local_sgd.")

    def refuse_replicas(self) -> None:
        if POLICIES[self.evaluate].needs_shared_weights:
            raise ValueError(
                f"evaluate={self.evaluate!r} reads weights in shared memory while the workers go on, and in "
                f"{self.name} each rank has a replica of its own. Use 'pause' or 'one_worker', or hogwild."
            )

    def _check_options(self) -> None:
        signature = inspect.signature(self.strategy)
        try:
            given = signature.bind(None, **self.options)
        except TypeError as error:
            if "lr" in self.options and "lr" not in signature.parameters:
                raise TypeError(f"Unknown option for {self.name}: 'lr'. It belongs to the Task's optimizer.") from None
            for option in self.options.keys() - signature.parameters.keys():
                raise TypeError(
                    unknown(f"option for {self.name}:", option, options_of(self.strategy) + SETTINGS)
                ) from None
            raise TypeError(f"A strategy is called as {self.name}(job), with its options by name: {error}.") from None
        given.apply_defaults()  # which include what `partial` has bound
        for option in self.needs.options.keys() & given.arguments.keys():
            self.needs.options[option](option, given.arguments[option])

    def _choose_policy(self) -> Policy:
        one_of(*POLICIES)("evaluation policy", self.evaluate)
        policy = POLICIES[self.evaluate]
        if self.patience is not None and whole_number("patience", self.patience) and not policy.each_epoch:
            raise ValueError("patience needs evaluations during training, and evaluate='end' has none. Try 'pause'.")
        if policy.each_epoch and self.task.val is None:
            raise ValueError(f"evaluate={self.evaluate!r} needs validation data. Give the Task a val dataset.")
        if not isinstance(self.repeatable, bool):
            raise TypeError(f"repeatable must be True or False; got {self.repeatable!r}.")
        if self.repeatable and policy.by == "extra process":
            raise ValueError("evaluate='dedicated' reads the weights whenever it can, so no run repeats. Use 'pause'.")
        if self.needs.weights == "replicas":
            self.refuse_replicas()
        return policy

    def _choose_world(self) -> Options:
        backend = self.backend
        if self.needs.weights == "shared":
            self.need_shared_memory()
            if backend == "nccl" or str(self.device).startswith("cuda"):
                raise ValueError(f"{self.name} keeps its weights in the CPU's shared memory. On GPUs, use ddp.")
            backend = "gloo" if backend == "auto" else backend
        if self.joined:
            return self._world_of_torchrun()
        if self.delay and not self.watch:
            raise ValueError("delay is added to the calls that labkit watches: leave watch=True.")
        ranks = whole_number("ranks", self.ranks)
        world = check_options(1 if self.needs.one_rank else ranks, backend, self.device, self.threads, self.watch)
        return replace(world, ranks=ranks)

    def _world_of_torchrun(self) -> Options:
        if self.policy.by == "caller":
            raise ValueError("evaluate='restart' starts new workers, and here torchrun owns them. Use 'pause'.")
        if self.delay:
            raise ValueError("delay stands in for a network on one machine. Under torchrun, leave it out.")
        backend = self.backend
        if dist.is_initialized():  # its group may have two backends, as in "cpu:gloo,cuda:nccl"
            backend = "nccl" if "nccl" in dist.get_backend_config() and str(self.device) != "cpu" else "gloo"
        backend, devices = choose_devices(int(os.environ["LOCAL_WORLD_SIZE"]), backend, self.device)
        world = check_options(1, threads=torch.get_num_threads(), watch=False)
        own = devices[int(os.environ["LOCAL_RANK"])]
        return replace(world, ranks=int(os.environ["WORLD_SIZE"]), backend=backend, devices=(own,))


SETTINGS = [setting.name for setting in fields(Plan)[3:]]


def at_most(name: str, value: object, most: int, least: int = 1) -> int:
    if (number := whole_number(name, value, least)) > most:
        raise ValueError(f"{name}={number:,} is over the limit of {most:,}. Use a smaller number.")
    return number


def one_of(*choices: str | None) -> Callable[[str, Any], None]:
    def check(name: str, value: Any) -> None:
        if value not in choices:
            raise ValueError(unknown(name, value, filter(None, choices)))

    return check


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(given).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Choose from {listed(known, most=30)}."


def _check_slow_rank(slow_rank: Mapping[int, float] | None, ranks: int) -> dict[int, float]:
    if not isinstance(slow_rank, Mapping | None):
        raise TypeError(f"slow_rank maps a rank to its extra seconds per step, as in {{1: 0.005}}; got {slow_rank!r}.")
    for rank in slow_rank or {}:
        if whole_number("A rank in slow_rank", rank, least=0) >= ranks:
            raise ValueError(f"slow_rank names rank {rank}, and the last rank is {ranks - 1}.")
    return {rank: seconds for rank, seconds in (slow_rank or {}).items() if _seconds("slow_rank", seconds)}


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} takes a number of seconds, 0 or more; got {value!r}.")
    return float(value)
