"""The Plan of one run: `train`'s arguments, checked before anything starts."""

import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch
import torch.distributed as dist

from labkit.common.frames import Role, role_of
from labkit.training.needs import code_of, name_of, needs_of, one_of, options_of, unknown
from labkit.training.policies import POLICIES, Policy
from labkit.training.probe import Probe
from labkit.training.scoring import Scorer
from labkit.training.task import Task
from labkit.world.options import Options, check_ignore, check_options, check_timeout, choose_devices, whole_number

MOST_EPOCHS = 1_000_000


@dataclass
class Plan:
    strategy: Callable[..., Any]
    task: Task
    options: dict[str, Any]  # the strategy's
    variant: str = ""  # its label in a comparison, without the swept names
    swept: dict[str, Any] = field(default_factory=dict)  # None for a name that it ignores
    probe: Probe = Probe()  # what was measured of the task, once that has been done
    _: KW_ONLY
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
        self.name = name_of(self.strategy)
        self.needs = needs_of(self.strategy)
        self.is_built_in = role_of(code_of(self.strategy).co_filename) is Role.EXAMPLE
        self.under_torchrun = dist.is_torchelastic_launched()  # then torchrun's ranks are used as they are
        self.epochs = at_most("epochs", self.epochs, MOST_EPOCHS)
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.seed = at_most("seed", self.seed, 2**64 - 1, least=0)
        self.delay = _seconds("delay", self.delay)
        self.timeout = check_timeout(self.timeout)
        self.ignore = check_ignore(self.ignore)
        self._check_options()
        self.policy = self._choose_policy()
        # The race check listens for the rest of the process's life, and a built-in strategy has no race to find.
        world = replace(self._choose_world(), ignore=(*self.ignore, "race") if self.is_built_in else self.ignore)
        self.slow_rank = _check_slow_rank(self.slow_rank, world.ranks)
        self.world = replace(world, ranks=1, devices=world.devices[:1]) if self.needs.one_rank else world
        self.workers = self.world.ranks
        self.processes = self.workers + (self.policy.by == "extra process")
        self.rows = self.task.rows
        self.steps_per_epoch = math.ceil(self.rows / self.batch_size)
        self.scorer = Scorer(self.task, self.batch_size, self.probe.is_sum)
        self._check_needs()

    def need_shared_memory(self) -> None:
        if self.under_torchrun:
            raise ValueError(f"{self.name} needs shared memory, and torchrun's ranks share none. Use ddp or local_sgd.")

    def refuse_replicas(self) -> None:
        if self.policy.needs_shared_weights:
            raise ValueError(
                f"evaluate={self.evaluate!r} reads weights in shared memory while the workers go on, and in "
                f"{self.name} each rank has a replica of its own. Use 'pause' or 'one_worker', or hogwild."
            )

    def refuse_shards(self) -> None:
        if self.task.draws_batches:
            raise ValueError(
                f"{self.task.name!r} draws its batches from the model, and in {self.name} job.model is not the whole "
                "model. Use ddp or zero."
            )

    def need_shards_to_add_up(self) -> None:
        """This is for a strategy in which the ranks combine the gradients of their shards."""
        if self.workers > 1 and self.probe.refusal:
            raise ValueError(f"{self.name} cannot train {self.task.name!r} on several ranks. {self.probe.refusal}")

    def _check_needs(self) -> None:
        if self.policy.by == "caller" and self.options.get(self.needs.carries_over):
            raise ValueError(
                f"evaluate={self.evaluate!r} starts new workers after each epoch, so {self.name} would lose what "
                f"{self.needs.carries_over} keeps. Use 'pause'."
            )
        if self.needs.weights in ("replicas", "shards"):
            self.refuse_replicas()
        if self.needs.weights == "shards":
            self.refuse_shards()
            # gloo's allgather_into_tensor_coalesced, which joins shards, reads GPU memory as if it were the CPU's.
            if self.world.backend == "gloo" and self.world.devices[0] != "cpu":
                raise ValueError(f"{self.name} would crash on a GPU with gloo. Use backend='nccl', or the CPU.")
        if self.needs.combines == "gradients":
            self.need_shards_to_add_up()
            if self.probe.is_sparse and self.world.backend == "nccl":
                raise ValueError(f"NCCL cannot send the sparse gradients of {self.task.name!r}. Use backend='gloo'.")

    def _check_options(self) -> None:
        signature = inspect.signature(self.strategy)
        try:
            given = signature.bind(None, **self.options)
        except TypeError as error:
            for option in self.options.keys() - signature.parameters.keys():
                message = unknown(f"option for {self.name}:", option, options_of(self.strategy) + SETTINGS)
                raise TypeError(
                    f"{message} If it belongs to the Task, as lr does, make the Task with it, or give compare a "
                    "function that takes it and makes the Task, such as labkit.tasks.digits."
                ) from None
            raise TypeError(f"A strategy is called as {self.name}(job), with its options by name: {error}.") from None
        given.apply_defaults()  # which include what `partial` has bound
        for option in self.needs.options.keys() & given.arguments.keys():
            self.needs.options[option](option, given.arguments[option])
        for name in given.arguments.get(self.needs.submodules) or ():
            if self.probe.submodules and name not in self.probe.submodules:
                raise ValueError(unknown("submodule", name, filter(None, self.probe.submodules)))

    def _choose_policy(self) -> Policy:
        one_of(*POLICIES)("evaluation policy", self.evaluate)
        policy = POLICIES[self.evaluate]
        if self.patience is not None and whole_number("patience", self.patience) and not policy.each_epoch:
            raise ValueError("patience needs evaluations during training, and evaluate='end' has none. Try 'pause'.")
        if policy.each_epoch and not self.task.can_be_evaluated:
            raise ValueError(f"evaluate={self.evaluate!r} needs validation data. Give the Task val, or score.")
        if not isinstance(self.repeatable, bool):
            raise TypeError(f"repeatable must be True or False; got {self.repeatable!r}.")
        if self.repeatable and policy.by == "extra process":
            raise ValueError("evaluate='dedicated' reads the weights whenever it can, so no run repeats. Use 'pause'.")
        return policy

    def _choose_world(self) -> Options:
        backend = self.backend
        if self.needs.weights == "shared":
            self.need_shared_memory()
            if backend == "nccl" or str(self.device).startswith("cuda"):
                raise ValueError(f"{self.name} keeps its weights in the CPU's shared memory. On GPUs, use ddp.")
            backend = "gloo" if backend == "auto" else backend
        if self.under_torchrun:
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


SETTINGS = [setting.name for setting in fields(Plan) if setting.kw_only]


def at_most(name: str, value: object, most: int, least: int = 1) -> int:
    number = whole_number(name, value, least)
    if number > most:
        raise ValueError(f"{name}={number:,} is over the limit of {most:,}. Use a smaller number.")
    return number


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
