"""Carry out Plans.

    probe each task --> for each seed and plan: start the workers, or join torchrun's --> their reports --> a Run

Under evaluate="restart" one run has a launch for each epoch, and the caller evaluates between them.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
import pickle
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from labkit.common.files import close_all
from labkit.shipping import pack_value
from labkit.training.evaluator import Evaluator
from labkit.training.job import Job
from labkit.training.plan import Plan
from labkit.training.probe import Probe, probe
from labkit.training.replica import Replica
from labkit.training.report import CALLER, Report
from labkit.training.run import Run
from labkit.training.shared import Shared
from labkit.training.task import Task, build, build_own, seeded
from labkit.training.weights import Weights, load, tensors_of
from labkit.training.worker import Worker
from labkit.watch.findings import Finding, Site
from labkit.watch.record import Record
from labkit.world import rank as this_rank
from labkit.world.api import launch
from labkit.world.forkserver import fork_server
from labkit.world.options import check_timeout
from labkit.world.result import Result, conclude

# Called during a run with its label, the share of all the work that is done, its curve so far, and the finished runs.
Observer = Callable[[str, float, np.ndarray, dict[str, list[Run]]], None]


def run_all(
    plans: dict[str, Plan], seeds: list[int], observe: Observer, runs: dict[str, list[Run]] | None = None
) -> dict[str, list[Run]]:
    """Seed by seed, so that a change in the machine's load hits every strategy alike. Fills `runs` as they finish."""
    runs = {} if runs is None else runs
    runs |= {label: [] for label in plans}
    if not dist.is_torchelastic_launched():
        fork_server()  # which loads torch meanwhile
    plans = with_probes(plans)

    def on_tick(label: str, shared: Shared) -> None:
        done = sum(map(len, runs.values())) + sum(shared.samples) / (plans[label].rows * plans[label].epochs)
        observe(label, done / (len(plans) * len(seeds)), shared.previews[shared.previews[:, 0] > 0], runs)

    for seed in seeds:
        first_weights: dict[Task, Weights] = {}
        # The baselines come first, so that a comparison that ends early has the right speed-ups.
        for label, plan in sorted(plans.items(), key=lambda item: not item[1].needs.one_rank):
            run = _carry_out(dataclasses.replace(plan, seed=seed), first_weights, functools.partial(on_tick, label))
            runs[label].append(run)
    return runs


def with_probes(plans: dict[str, Plan]) -> dict[str, Plan]:
    """Probe each task once, and check each plan against what that shows."""
    probes: dict[Task, Probe] = {}
    for plan in sorted(plans.values(), key=lambda plan: plan.batch_size):
        if plan.task not in probes:
            with _scoring_here(plan):
                probes[plan.task] = probe(plan.task, _model_here(plan), plan.batch_size)
    # Rows can be compared only on one kind of device, so backend="auto" takes NCCL for all of them or for none.
    free = [plan for plan in plans.values() if plan.backend == "auto"]
    needs_gloo = any(plan.world.backend == "gloo" or probes[plan.task].is_sparse for plan in free)
    return {
        label: dataclasses.replace(
            plan, probe=probes[plan.task], backend="gloo" if needs_gloo and plan.backend == "auto" else plan.backend
        )
        for label, plan in plans.items()
    }


def _carry_out(plan: Plan, first_weights: dict[Task, Weights], on_tick: Callable[[Shared], None]) -> Run:
    """A task's first run leaves its `first_weights` for the others to start from."""
    from labkit.training.measure import make_run  # which imports pandas

    model = _model_here(plan)
    weights = first_weights.get(plan.task)
    with contextlib.closing(Shared(plan.workers, tensors_of(model), plan.repeatable)) as shared:
        if plan.under_torchrun:
            reports, results = _join_torchrun(plan, weights, shared), list[Result]()
        else:
            reports, results = _launch(plan, model, weights, shared, lambda: on_tick(shared))
    first_weights[plan.task] = reports[0].points[0].weights
    records = [result._record for result in results]
    findings = {finding.summary: finding for result in results for finding in result.findings}
    with _scoring_here(plan):
        run = make_run(plan, model, reports, records, list(findings.values()))
    conclude(Result(run.values, run.findings, records[-1] if records else Record(watched=False)), None)
    return run


def _launch(
    plan: Plan, model: nn.Module, weights: Weights | None, shared: Shared, on_tick: Callable[[], None]
) -> tuple[list[Report], list[Result]]:
    world = plan.world
    if plan.processes > plan.workers:  # the extra process is no member of the group, so the workers make it themselves
        world = dataclasses.replace(world, ranks=plan.processes, backend=None, devices=("cpu",) * plan.processes)
    restarts = plan.policy.by == "caller"
    epochs_each = 1 if restarts else plan.epochs
    timeout = check_timeout(plan.timeout)
    own = Report(CALLER, started=time.monotonic())
    evaluator = Evaluator(plan, Replica(plan, model), shared, own)
    reports: list[Report] = []
    results: list[Result] = []
    optimizers: list[list[bytes]] = [[]] * plan.processes
    for epoch in range(0, plan.epochs, epochs_each):
        left = timeout - (time.monotonic() - reports[0].started if reports else 0)
        arguments = plan, weights, optimizers, shared, range(epoch, epoch + epochs_each)
        if left <= 0:
            conclude(results[-1], _timed_out(results[-1], timeout, epoch, []))
        result, failure = launch(_in_rank, arguments, world, left, on_tick=on_tick)
        if epoch and failure and failure.kind == "timeout":  # its own words give only the time that was left
            failure = _timed_out(result, timeout, epoch, failure.sites)
        results.append(conclude(result, failure) if failure else result)
        for report in reports[-plan.workers :]:  # these have been handed on
            report.weights = None
            report.optimizers = []
        reports += result.values
        on_tick()
        weights = result.values[0].weights
        optimizers = [report.optimizers for report in result.values]
        if restarts and weights:
            load(model, weights)
            with _scoring_here(plan):
                evaluator.evaluate(epoch + 1)
            if shared.stop[0]:
                break
    return [*reports, own], results


def _timed_out(result: Result, timeout: float, epoch: int, sites: list[Site]) -> Finding:
    """The finding, which becomes the result's only one."""
    summary = f"The run was still going after its timeout of {timeout:g} s, at epoch {epoch + 1}."
    result.findings[:] = [Finding("timeout", summary, sites, "Raise timeout, or lower epochs.")]
    return result.findings[0]


def _join_torchrun(plan: Plan, weights: Weights | None, shared: Shared) -> list[Report]:
    device = torch.device(plan.world.devices[0])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(plan.world.backend, device_id=device if plan.world.backend == "nccl" else None)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    report = Report(dist.get_rank())
    if report.rank < plan.workers:  # `single` runs on rank 0 alone
        with seeded(plan.seed):  # this is the user's own process
            _work(Worker(plan, weights, shared, report, range(plan.epochs), device))
        report.started = 0.0  # the machines' clocks differ, and the ranks left a barrier together
    reports = [report] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    return reports[: plan.workers]


def _in_rank(plan: Plan, weights: Weights | None, optimizers: list, shared: Shared, epochs: range) -> Report:
    rank = int(os.environ["RANK"])
    report = Report(rank, optimizers=optimizers[rank])
    if rank == plan.workers:
        Evaluator(plan, Replica(plan, build(plan.task, plan.seed)), shared, report).follow_the_workers()
        return report
    if not dist.is_initialized():
        dist.init_process_group("gloo", rank=rank, world_size=plan.workers)
    _work(Worker(plan, weights, shared, report, epochs, this_rank.device()))
    return report


def _work(worker: Worker) -> None:
    plan, report = worker.plan, worker.report
    worker.run(Job(worker))
    try:
        if plan.under_torchrun:
            pickle.dumps(report.value)
        elif report.value is not None:
            close_all(pack_value(report.value))
    except Exception as error:  # which must not cost the run
        report.warnings.append(f"What {plan.name} returned cannot leave its rank ({error}), so run.values has None.")
        report.value = None


def _model_here(plan: Plan) -> nn.Module:
    return build_own(plan.task, plan.seed).to(plan.world.devices[0])


@contextlib.contextmanager
def _scoring_here(plan: Plan) -> Iterator[None]:
    """Use no more threads than a rank has: idle ones would spin on the cores that the next run needs."""
    with seeded(plan.seed):
        threads = torch.get_num_threads()
        torch.set_num_threads(plan.world.threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
