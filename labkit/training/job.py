"""What a strategy is given. The measuring happens behind it, so that a strategy holds nothing but its algorithm."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from labkit.training.optimizers import ClipAndSchedule, Parameters, share_state
from labkit.training.shared import pickled
from labkit.training.task import one_number
from labkit.training.weights import gathered
from labkit.training.worker import Worker


class Job:
    """One rank's part in a run. It knows its `rank`, the number of `ranks`, and its `device`."""

    def __init__(self, worker: Worker) -> None:
        self.rank = worker.report.rank
        self.ranks = worker.plan.workers
        self.device = worker.replica.device
        self._worker = worker

    @property
    def step(self) -> int:
        """The number of the latest batch, from 1."""
        return self._worker.step

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 1."""
        return self._worker.epoch

    @property
    def model(self) -> nn.Module:
        """This rank's replica, on its device. Every rank starts with the same weights. Train it in place."""
        return self._worker.replica.model

    @property
    def batches(self) -> Iterator[tuple[Any, Any]]:
        """This rank's shard `(x, y)` of each global batch, through all the epochs. Every rank loops over it once."""
        if self._worker.report.started:
            raise RuntimeError("job.batches runs through every epoch by itself. Loop over it once.")
        return self._worker.batches()

    def loss(self, output: Any, y: Any) -> torch.Tensor:
        """The task's loss, weighted by this rank's shard, so that a plain mean over ranks is the whole batch's loss."""
        worker = self._worker
        if worker.plan.needs.combines is None and not worker.replica.is_asynchronous:
            worker.plan.need_shards_to_add_up()
            worker.report.combines_gradients = True
        loss = worker.latest_loss = worker.loss(output, y)
        weight = worker.meter.on_loss(y, worker.ran_out)
        return loss if weight == 1 else loss * weight

    def optimizer(
        self, parameters: Iterable[Any], *, shared: bool = False, wrap: Callable[[Optimizer], Optimizer] | None = None
    ) -> Optimizer:
        """The task's optimizer, or what `wrap` makes of it, with the task's `clip` and `schedule` in its steps.

        With `shared`, all the ranks use one state, and all must ask for it.
        """
        worker = self._worker
        optimizer = worker.plan.task.optimizer(Parameters(self.model, parameters))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"The Task's optimizer(parameters) returned {type(optimizer).__name__}, not an optimizer.")
        if wrap:
            optimizer = wrap(optimizer)
        worker.optimizers.append(ClipAndSchedule(worker.plan.task, optimizer, lambda: worker.step))
        if worker.report.optimizers:  # the workers have been restarted
            worker.optimizers[-1].resume(worker.report.optimizers.pop(0))
        if shared:
            share_state(optimizer, self.share)
        return optimizer

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Keep numbers for `run.logs`, under this rank and step."""
        for name, value in values.items():
            if name in ("rank", "step"):
                raise ValueError(f"run.logs has a column {name!r} already. Log it under another name.")
            number = one_number(f"job.log({name}=...)", gathered([value])[0])
            self._worker.report.logs.setdefault(self.step, {})[name] = number

    def gather_with(self, state_dict: Callable[[], Mapping[str, Any] | None]) -> None:
        """Say how to get the whole model's state, if it is not in `job.model`. Every rank calls both functions."""
        if self._worker.report.started:
            raise RuntimeError("Call job.gather_with before looping over job.batches.")
        self._worker.replica.gather = state_dict

    def shared_model(self, *, asynchronous: bool = False) -> nn.Module:
        """`job.model`, with its weights moved to memory that all ranks share. Every rank must call it.

        `asynchronous` says that ranks never wait for each other, so each may stop as soon as patience runs out.
        """
        worker = self._on_shared_memory()
        if self.device.type != "cpu":
            raise ValueError("job.shared_model keeps the weights in the CPU's shared memory. Run it on the CPU.")
        worker.replica.share(worker.shared, with_own_values=self.rank == 0)
        worker.replica.is_asynchronous = asynchronous
        worker.replica.barrier()
        return self.model

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor that all ranks share, with rank 0's values. Every rank must call it, in the same order."""
        worker = self._on_shared_memory()
        shared = worker.shared.room.take(tensor)
        if self.rank == 0 and worker.epochs.start == 0:  # restarted workers go on with what is there
            shared.copy_(tensor.detach())
        worker.replica.barrier()
        return shared

    @property
    def lock(self) -> contextlib.AbstractContextManager[None]:
        """One lock for all the ranks and their threads: `with job.lock: ...`."""
        return _Lock(self._on_shared_memory())

    @property
    def queue(self) -> "Queue":
        """One queue for all the ranks, with `put(item)` and `get()`. A large item blocks until it is read."""
        return Queue(self._on_shared_memory())

    def _on_shared_memory(self) -> Worker:
        self._worker.plan.need_shared_memory()
        self._worker.report.shares_memory = True
        return self._worker


class _Lock:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __enter__(self) -> None:
        self._worker.turns.before_write()
        self._worker.shared.lock.__enter__()
        self._worker.meter.note_read()

    def __exit__(self, *_: object) -> None:
        self._worker.shared.lock.__exit__()
        self._worker.turns.after_write()


class Queue:
    """Like multiprocessing's SimpleQueue, except that tensors travel as copies and so never alias the sender's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def put(self, item: Any) -> None:
        worker = self._worker
        began = time.monotonic()
        data = pickled(item)
        if worker.plan.delay:
            time.sleep(worker.plan.delay)
        worker.shared.communicated += time.monotonic() - began
        worker.turns.before_write()
        worker.shared.send(data)
        worker.turns.after_write()

    def get(self) -> Any:
        self._worker.turns.before_get()
        return self._worker.shared.receive()
