"""One rank's part in a run: all that happens round the strategy, and between its steps.

before the clock   warm up on a throwaway model --> build the model --> the strategy sets itself up --> barrier
on the clock       for each batch: take a turn, keep a point of the curve if one is due, fetch, hand it over
                   after each epoch: follow the evaluation policy
after the clock    evaluate --> compare the replicas --> gather or average the curve's weights --> the report
"""

import builtins
import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.common import patches
from labkit.common.tensors import fingerprint
from labkit.training.curve import Curve
from labkit.training.evaluator import Evaluator
from labkit.training.feeder import Feeder
from labkit.training.memory import PeakMemory
from labkit.training.meter import Meter
from labkit.training.optimizers import ClipAndSchedule, Parameters
from labkit.training.plan import Plan
from labkit.training.replica import Replica
from labkit.training.report import Point, Report
from labkit.training.shared import Shared
from labkit.training.task import CPU, build, build_own, fetch, loss_on, moved, seed_everything
from labkit.training.turns import Turns
from labkit.training.weights import Weights, bytes_in, copies_that_fit, copy_of, gathered, is_shard, load, tensors_of
from labkit.watch import hooks, timed
from labkit.watch.recorder import current_recorder
from labkit.watch.spans import span

# The checks see the first steps and then rest, so that little of their work is in a run's time. A built-in strategy has
# been tested, so there they see only the warm-up's step, which shows how it meets the task.
CHECKED_STEPS = 6


class Worker:
    def __init__(
        self, plan: Plan, weights: Weights | None, shared: Shared, report: Report, epochs: range, device: torch.device
    ) -> None:
        self.plan = plan
        self.shared = shared
        self.report = report
        self.epochs = epochs
        self.epoch = epochs.start
        self.step = epochs.start * plan.steps_per_epoch
        self.ran_out = False  # the strategy has had all its batches
        self.latest_loss: torch.Tensor | None = None
        self.optimizers: list[ClipAndSchedule] = []

        _warm_up(plan, report.rank, device)
        self.loss = loss_on(plan.task, device)
        self._peak = PeakMemory(device)
        self.replica = Replica(plan, self._first_model(weights, device))
        self.turns = Turns(shared, report.rank, [plan.seed, report.rank, epochs.start])
        self.meter = Meter(plan, self.replica, shared, report, self.turns, self._peak)
        self._evaluator = Evaluator(plan, self.replica, shared, report)
        self._curve = Curve(plan, self.replica, shared, report, epochs.start)
        self._until_it_returns = contextlib.ExitStack()
        self._is_importing = False
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def _first_model(self, weights: Weights | None, device: torch.device) -> nn.Module:
        plan, report = self.plan, self.report
        model = (build_own if plan.under_torchrun else build)(plan.task, plan.seed).to(device)
        for tensor in tensors_of(model):
            if tensor.is_cpu and tensor.is_shared():  # the caller's own, which training must leave alone
                tensor.data = tensor.data.clone()
        if weights:
            load(model, weights)
        elif plan.workers > 1:  # the model may draw on randomness that no seed reaches
            box = [copy_of(model) if report.rank == 0 else []]
            dist.broadcast_object_list(box, src=0)
            load(model, box.pop())
            dist.barrier()  # until gloo's thread lets go of the message, it would count as the strategy's memory
        if report.rank == 0 and self.epochs.start == 0:
            with self._peak.leaving_out():
                report.points.append(Point(0, 0.0, weights or copy_of(model)))
        return model

    def run(self, job: object) -> None:
        """Call the strategy, and fill in the report."""
        plan, shared, report = self.plan, self.shared, self.report
        seed = int(np.random.default_rng([plan.seed, report.rank, self.epochs.start]).integers(1 << 31))
        seed_everything(seed)
        with self._until_it_returns as undo:
            if plan.delay or plan.repeatable:
                hooks.before_call.append(self._before_call)
                undo.callback(hooks.before_call.remove, self._before_call)
            undo.enter_context(self.meter.listening())
            undo.enter_context(patches.wrap(DistributedDataParallel, "__init__", self._note_wrapper))
            self._import_patch = undo.enter_context(patches.wrap(builtins, "__import__", self._import))
            report.value = plan.strategy(job, **plan.options)
            report.trained = report.now(self.replica.device)
        self.turns.stop()
        if not report.started:
            raise RuntimeError(f"{plan.name} returned without looping over job.batches. Every rank must do so.")
        shared.finished[report.rank] = 1
        report.waiting = shared.waited
        report.communication = shared.communicated
        report.bytes_put = shared.bytes_put
        self._peak.sample()
        report.memory = self._peak.bytes
        if self.ran_out or not plan.policy.each_epoch:
            self._evaluator.after_epoch(self.epoch, is_last=True)
        self.replica.barrier()  # shared weights are final only now
        self._report_weights()
        report.optimizers = [optimizer.state() for optimizer in self.optimizers if plan.policy.by == "caller"]
        if (plan.task.clip or plan.task.schedule) and report.update_times and not self.optimizers:
            report.warnings.append(f"{plan.name} has no job.optimizer, so the Task's clip and schedule were not used.")
        if plan.repeatable and not self.replica.is_asynchronous and any(report.staleness):
            report.warnings.append(f"{plan.name} will repeat only with job.shared_model(asynchronous=True).")

    def batches(self) -> Iterator[tuple[Any, Any]]:
        plan, rank = self.plan, self.report.rank
        slowness = (plan.slow_rank or {}).get(rank)
        last_checked_step = self.step + CHECKED_STEPS
        feeder = Feeder(plan, rank, self.replica.model)
        if plan.is_built_in:
            self._watch_lightly()
        self._start_clock()
        try:
            for epoch in self.epochs:
                self.epoch = epoch + 1
                for shard in feeder.shards(epoch):
                    self.turns.begin_step()
                    if self.replica.is_asynchronous and self.shared.stop[0]:
                        return
                    if self.step == last_checked_step and not plan.is_built_in:
                        self._watch_lightly()
                    if self._curve.is_due(self.step):
                        self._keep_point()
                    batch = feeder.batch(shard)
                    self.step += 1
                    self.latest_loss = None
                    self.meter.begin_batch(self.step, shard, batch[1])
                    if slowness:
                        time.sleep(slowness)
                    yield batch
                    self.meter.end_batch(self.step, shard)
                if epoch != self.epochs[-1] and plan.policy.each_epoch:
                    if not plan.policy.others_train:
                        self.turns.meet()
                    with self._taking_over():
                        if self._evaluator.after_epoch(self.epoch, is_last=False):
                            return
            self.ran_out = True
            self._peak.sample_between_steps()
        finally:
            self.turns.stop()

    def _watch_lightly(self) -> None:
        """From here on, the checks rest and the loop's commonest calls are only counted and timed."""
        recorder = current_recorder()
        if recorder is None:
            return
        recorder.checks.rest()
        if not hooks.before_call:
            for patch in timed.shorten(recorder, self._wrappers):
                self._until_it_returns.enter_context(patch)

    def _note_wrapper(self, init: Callable, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        init(wrapper, *args, **kwargs)
        self._wrappers.add(wrapper)

    def _start_clock(self) -> None:
        plan, replica, report = self.plan, self.replica, self.report
        self._import_patch.undo()
        replica.is_sharded = bool(replica.gather) or any(map(is_shard, replica.model.parameters()))
        if replica.is_sharded:
            plan.refuse_shards()
        if not replica.is_shared:
            plan.refuse_replicas()
        if report.rank == 0 and (replica.gather or plan.policy.on_a_copy):
            with self._peak.leaving_out():
                _ = replica.spare  # built now, before the clock starts
        self._peak.begin()
        report.now(replica.device)
        if plan.repeatable and not plan.under_torchrun:
            self.turns.start(replica.is_asynchronous, replica.is_shared and bool([*replica.model.buffers()]))
        replica.barrier()
        _move_to_own_core(report.rank)
        self._until_it_returns.enter_context(span("training"))  # so that a replay tells this from setting up
        report.started = time.monotonic()
        self.shared.started[report.rank] = 1

    def _keep_point(self) -> None:
        if self.replica.is_sharded:  # which may take calls, or memory on the GPU
            with self._taking_over():
                self._curve.keep(self.latest_loss)
        else:
            self._peak.leave_out(bytes_in(self._curve.keep(self.latest_loss)))

    @contextlib.contextmanager
    def _taking_over(self) -> Iterator[None]:
        """The calls and the memory in this block are labkit's, and not the strategy's."""
        self.report.handovers.append(self.report.now())
        with self._peak.leaving_out():
            yield
        self.report.handovers.append(self.report.now())

    def _import(self, import_: Callable, name: str, *args: Any, **kwargs: Any) -> Any:
        """A strategy may import megabytes of code while it sets itself up, and that is no memory of training's."""
        if self._is_importing or name in sys.modules:
            return import_(name, *args, **kwargs)
        self._is_importing = True
        try:
            with self._peak.leaving_out():
                return import_(name, *args, **kwargs)
        finally:
            self._is_importing = False

    def _before_call(self, _: str) -> None:
        if self.report.started:
            if self.plan.delay and self.plan.workers > 1:
                began = time.monotonic()
                time.sleep(self.plan.delay)
                self.shared.communicated += time.monotonic() - began
            self.turns.meet()

    def _report_weights(self) -> None:
        """Rank 0 reports the weights and the curve. The others report their weights only if those differ."""
        replica, report = self.replica, self.report
        later = [point for point in report.points if point.samples]  # the first weights are rank 0's alone
        agree = True
        if replica.is_sharded:
            report.used_other_shards = not self._is_same_on_all(self.meter.shards_used)
            for point in later:
                point.weights[:] = gathered(point.weights)
        elif self.plan.workers > 1 and not replica.is_shared:
            agree = self._is_same_on_all(fingerprint(list(replica.model.parameters())))
            # Replicas that part and meet again, as in local SGD, are scored by their mean in between.
            may_have_parted = agree and self.plan.needs.combines != "gradients" and self._is_same_on_all(len(later))
            if may_have_parted and not self._is_same_on_all(fingerprint(later)):
                report.combines_gradients = False
                for point in later:
                    replica.averaged(point.weights)
        if report.rank > 0 and not replica.is_asynchronous:
            report.points = []
        if report.rank == 0 or replica.is_sharded or not agree:
            weights = gathered(replica.copy_weights())
            report.weights = weights if report.rank == 0 or not agree else None

    def _is_same_on_all(self, number: int) -> bool:
        extremes = torch.tensor([number, -number], device=self.replica.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return not extremes.sum()


def _warm_up(plan: Plan, rank: int, device: torch.device) -> None:
    """Take one step with a throwaway model, since a first step pays for page faults, imports and choosing kernels."""
    task = plan.task
    size = max(2, min(plan.batch_size, plan.rows) // plan.workers)
    rows = (rank * size + np.arange(size)) % plan.rows
    with contextlib.suppress(Exception):  # if it is an error for the strategy too, that will report it
        model = build_own(task, plan.seed).to(device)
        if device != CPU or copies_that_fit(model):  # beside the steps of a larger model, these costs are nothing
            x, y = moved(fetch(task, task.train, rows, model), device)
            loss_on(task, device)(model(x), y).backward()
            task.optimizer(Parameters(model, model.parameters())).step()


def _move_to_own_core(rank: int) -> None:
    """Ranks that wake each other tend to land on one core, and Linux can be slow to part them."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [allowed[rank % len(allowed)]])
        os.sched_setaffinity(0, allowed)
