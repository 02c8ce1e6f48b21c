"""Carry out Plans: start the workers, or join torchrun's; what a worker does; and collect the reports."""

import atexit
import contextlib
import dataclasses
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from labkit.shipping import pack_value
from labkit.training.job import Job
from labkit.training.plan import Plan
from labkit.training.policies import Evaluator
from labkit.training.report import CALLER, PeakMemory, Point, Report
from labkit.training.run import Run
from labkit.training.scoring import try_out, warn_unless_shards_add_up
from labkit.training.shared import Memory
from labkit.training.task import Task, build, build_own, seed_everything, seeded
from labkit.training.weights import Weights, bytes_in, copy_of, load, tensors_of
from labkit.watch import hooks
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.world import rank as this_rank
from labkit.world.api import launch
from labkit.world.forkserver import fork_server
from labkit.world.protocol import close_all
from labkit.world.result import Result, conclude

# Called during a run with its label, the share of all the work that is done, its curve so far, and the finished runs.
Observer = Callable[[str, float, np.ndarray, dict[str, list[Run]]], None]


def run_all(
    plans: dict[str, Plan], seeds: list[int], observe: Observer, runs: dict[str, list[Run]] | None = None
) -> dict[str, list[Run]]:
    """Seed by seed, so that a change in the machine's load hits every strategy alike. Fills `runs` as they finish."""
    runs = {} if runs is None else runs
    runs |= {label: [] for label in plans}
    for seed in seeds:
        firsts: dict[Task, Weights] = {}
        for label, plan in plans.items():

            def on_tick(memory: Memory, label: str = label, samples: int = plan.rows * plan.epochs) -> None:
                done = sum(map(len, runs.values())) + sum(memory.samples) / samples
                observe(label, done / (len(plans) * len(seeds)), memory.previews[memory.previews[:, 0] > 0], runs)

            runs[label].append(_carry_out(dataclasses.replace(plan, seed=seed), firsts, on_tick))
    return runs


def _carry_out(plan: Plan, firsts: dict[Task, Weights], on_tick: Callable[[Memory], None]) -> Run:
    """A task's first run leaves its first weights in `firsts`, for the others to start from."""
    if not plan.joined:
        fork_server()  # loads torch meanwhile
    from labkit.training.measure import make_run  # and this loads pandas

    model, first = build_own(plan.task, plan.seed).to(plan.world.devices[0]), firsts.get(plan.task)
    with _scoring_here(plan):
        curve_rows = try_out(plan.task, model, plan.batch_size, plan.rows * plan.epochs)
    with contextlib.closing(Memory(plan.workers, tensors_of(model), plan.repeatable)) as memory:
        start = _join if plan.joined else _launch
        reports, results = start(plan, model, first, memory, lambda: on_tick(memory))
    firsts[plan.task] = reports[0].points[0].weights
    with _scoring_here(plan):
        records = [result._record for result in results]
        findings = {finding.summary: finding for result in results for finding in result.findings}
        run = make_run(plan, model, curve_rows, reports, records, list(findings.values()))
        if not first:
            warn_unless_shards_add_up(plan.task, model)
    conclude(Result(run.values, run.findings, records[-1] if records else Record(watched=False)), None)
    return run


def _launch(
    plan: Plan, model: nn.Module, weights: Weights | None, memory: Memory, on_tick: Callable[[], None]
) -> tuple[list[Report], list[Result]]:
    world = plan.world
    if plan.processes > plan.workers:  # the extra process is no member of the group, so the workers make it themselves
        world = dataclasses.replace(world, ranks=plan.processes, backend=None, devices=("cpu",) * plan.processes)
    restarts, timeout = plan.policy.by == "caller", plan.timeout or math.inf
    stretch = 1 if restarts else plan.epochs
    own = Report(CALLER, started=time.monotonic())
    evaluator = Evaluator(plan, model, memory, own) if restarts else None
    reports: list[Report] = []
    results: list[Result] = []
    states: list[Any] = [[]] * plan.processes
    for epoch in range(0, plan.epochs, stretch):
        left = timeout - (time.monotonic() - reports[0].started if reports else 0)
        arguments = plan, weights, states, memory, range(epoch, epoch + stretch)
        result, failure = launch(_in_rank, arguments, world, left, on_tick=on_tick) if left > 0 else (results[-1], None)
        if left <= 0 or (epoch and failure and failure.kind == "timeout"):
            summary = f"The run was still going after its timeout of {timeout:g} s, at epoch {epoch + 1}."
            failure = Finding("timeout", summary, failure.sites if failure else [], "Raise timeout, or lower epochs.")
            result.findings[:] = [failure]
        results.append(conclude(result, failure) if failure else result)
        for report in reports[-plan.workers :]:  # these have been handed on
            report.weights, report.optimizers = None, []
        reports += result.values
        on_tick()
        weights, states = result.values[0].weights, [report.optimizers for report in result.values]
        if evaluator and weights:
            load(model, weights)
            with _scoring_here(plan):
                evaluator.evaluate(epoch + 1)
            if memory.stop[0]:
                break
    return [*reports, own], results


def _join(
    plan: Plan, _model: nn.Module, first: Weights | None, memory: Memory, _on_tick: Callable[[], None]
) -> tuple[list[Report], list[Result]]:
    device = torch.device(plan.world.devices[0])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(plan.world.backend, device_id=device if plan.world.backend == "nccl" else None)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    report = None
    if dist.get_rank() < plan.workers:  # `single` runs on rank 0 alone
        report = _work(plan, first, memory, Report(dist.get_rank()), range(plan.epochs), device)
        report.started = 0.0  # the machines' clocks differ, and the ranks left a barrier together
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    return reports[: plan.workers], []


def _in_rank(plan: Plan, weights: Weights | None, states: list, memory: Memory, epochs: range) -> Report:
    rank = int(os.environ["RANK"])
    report = Report(rank, optimizers=states[rank])
    if rank == plan.workers:
        Evaluator(plan, build(plan.task, plan.seed), memory, report).follow_the_workers()
        return report
    if not dist.is_initialized():
        dist.init_process_group("gloo", rank=rank, world_size=plan.workers)

    def delay() -> None:
        if report.started and not report.trained:
            began = time.monotonic()
            time.sleep(plan.delay)
            memory.communicated += time.monotonic() - began

    if plan.delay and plan.workers > 1:
        hooks.before_call.append(delay)
    return _work(plan, weights, memory, report, epochs, this_rank.device())


def _work(
    plan: Plan, weights: Weights | None, memory: Memory, report: Report, epochs: range, device: torch.device
) -> Report:
    _warm_up(device)
    peak = PeakMemory(device)
    model = (build_own if plan.joined else build)(plan.task, plan.seed).to(device)
    for tensor in tensors_of(model):
        if tensor.device.type == "cpu" and tensor.is_shared():  # the caller's own, which training must leave alone
            tensor.data = tensor.data.clone()
    if weights:
        load(model, weights)
    elif plan.workers > 1:  # the model may draw on randomness that no seed reaches
        box = [copy_of(model) if report.rank == 0 else []]
        dist.broadcast_object_list(box, src=0)
        load(model, box.pop())
    if report.rank == 0 and epochs.start == 0:
        report.points.append(Point(0, 0.0, weights or copy_of(model)))
        peak.leave_out(0 if weights else bytes_in(tensors_of(model)))
    seed_everything(seed := int(np.random.default_rng([plan.seed, report.rank, epochs.start]).integers(1 << 31)))
    torch.manual_seed(seed)  # on GPUs too
    Job(plan, model, memory, report, epochs, peak)._run()
    try:
        if report.value is not None:
            pickle.dumps(report.value) if plan.joined else close_all(pack_value(report.value))
    except Exception as error:  # which must not cost the run
        report.warnings.append(f"What {plan.name} returned cannot leave its rank ({error}), so run.values has None.")
        report.value = None
    return report


def _warm_up(device: torch.device) -> None:
    """A process's first step pays for page faults and lazy set-up, which belong to start-up."""
    layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device)
    x, y = torch.ones(8, 8, device=device), torch.arange(8, device=device)
    nn.functional.cross_entropy(layers(x[y]), y).backward()
    torch.optim.SGD(layers.parameters(), lr=0.1).step()


@contextlib.contextmanager
def _scoring_here(plan: Plan) -> Iterator[None]:
    """With no more threads than a rank has: idle ones would spin on the cores that the next run needs."""
    with seeded(plan.seed):
        threads = torch.get_num_threads()
        torch.set_num_threads(plan.world.threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
