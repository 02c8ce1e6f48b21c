"""From the workers' reports to a Run. Curves are scored here, when the clock has stopped."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from labkit.common.frames import Place
from labkit.common.notices import warn
from labkit.common.words import counted, listed, name_ranks
from labkit.training.needs import code_of
from labkit.training.plan import Plan
from labkit.training.report import Point, Report
from labkit.training.run import Interval, Run, Setting, calls_during
from labkit.training.scoring import MOST_ROWS, Scorer
from labkit.training.task import evaluating
from labkit.training.weights import has_changed, load
from labkit.watch.findings import Finding, Site, site_at
from labkit.watch.record import Record
from labkit.world.options import usable_cores

# Of several `single` rows, a speed-up is over the one that has these settings too.
_MATCHED = ("epochs", "batch_size", "evaluate", "patience", "slow_rank", "backend", "device", "threads", "watch")


def make_run(
    plan: Plan, model: nn.Module, reports: list[Report], records: list[Record], findings: list[Finding]
) -> Run:
    workers = [report for report in reports if 0 <= report.rank < plan.workers]  # of every launch
    lasts = workers[-plan.workers :]
    final = lasts[0].weights
    if not final:
        raise ValueError("The function given to job.gather_with must return the model's state_dict on rank 0.")
    intervals = [_interval(report, position // plan.workers) for position, report in enumerate(workers)]
    origin = min(interval.start for interval in intervals)
    servers = _servers(workers, records)
    offered = sum(report.offered for report in workers)
    samples = sum(report.samples for report in workers) or offered  # a strategy may train in some way of its own

    # Larger batches are quicker to score, and give the same loss if its shards add up.
    scorer = plan.scorer
    if not (plan.probe.error or plan.task.draws_batches):
        scorer = scorer._replace(batch_size=max(plan.batch_size, plan.probe.cheap_rows))
    end = Point(offered, max(interval.end for interval in intervals) - origin, final)
    with evaluating(model):
        history = _history(plan, scorer, model, _points(plan, model, workers, origin, end), workers)
    evaluations = _evaluations(plan, model, reports, origin)
    best_epoch, best = next((report.best for report in reports if report.best), (None, final))
    val_loss, metric = plan.scorer.validate(load(model, best))
    loss = scorer.training_loss(model, MOST_ROWS)
    losses = history["loss"].to_numpy()
    if best is not final:  # patience has gone back to earlier weights, and those are what counts
        losses = np.append(losses, loss)

    for words in dict.fromkeys(words for report in workers for words in report.warnings):
        warn(words)
    if not all(report.offered for report in workers):  # a rank with no rows of its own borrows another's
        findings = [finding for finding in findings if finding.kind != "data"]
    own = [_other_shards(plan, workers), _inexact_loss(plan, workers)]
    if not (servers or any(finding.kind == "drift" for finding in findings)):
        own.append(_drift(plan, model, lasts))
    logs = [{"rank": report.rank, "step": step, **row} for report in workers for step, row in report.logs.items()]
    return Run(
        strategy=plan.name,
        loss=loss,
        val_loss=val_loss,
        metric=metric,
        model=model.cpu(),
        values=[report.value for report in lasts],
        findings=findings + [finding for finding in own if finding and finding.kind not in plan.ignore],
        samples=samples,
        best_epoch=best_epoch,
        diverged=_has_diverged(plan, losses),
        memory=float(np.max([report.memory for report in workers])),
        history=history,
        evaluations=evaluations,
        updates=_updates(workers, intervals, records, servers, origin),
        logs=pd.DataFrame(sorted(logs, key=lambda row: row["step"]) or {"rank": [], "step": []}),
        _setting=_setting(plan, any(report.shares_memory for report in workers)),
        _intervals=intervals,
        _records=records,
    )


def _interval(report: Report, launch: int) -> Interval:
    handovers = [report.started + moment for moment in report.handovers]
    times = report.started, report.started + report.trained, handovers
    return Interval(report.rank, launch, *times, report.communication, report.waiting, report.bytes_put)


def _setting(plan: Plan, shares_memory: bool) -> Setting:
    task, world = plan.task, plan.world
    cores = usable_cores()
    busy = plan.processes * world.threads
    remarks = [f"{world.backend} on GPU"] if world.devices[0] != "cpu" else []
    remarks += [f"rank {rank} slowed by {slow * 1e3:g} ms a step" for rank, slow in (plan.slow_rank or {}).items()]
    remarks += [f"{plan.delay * 1e3:g} ms delay a call"] if plan.delay else []
    obstacles = {
        "its workers meet in shared memory, which no network carries. Try ddp or local_sgd": shares_memory,
        "under torchrun its calls were not recorded. Train with labkit's own ranks": plan.under_torchrun,
        "it started new workers for each epoch. Use evaluate='pause'": plan.policy.by == "caller",
        "its delay already stands in for a network. Leave delay out": plan.delay,
    }
    return Setting(
        task=str(task.name),
        has_metric=bool(task.metric or task.score),
        ranks=plan.workers,
        one_rank=plan.needs.one_rank,
        evaluate=plan.evaluate,
        where="under torchrun" if plan.under_torchrun else f"on {counted(cores, 'core')}",
        oversubscribed=busy if busy > cores and not plan.under_torchrun else 0,
        remarks=remarks,
        sees_calls=world.watch and world.backend != "nccl",  # NCCL's calls return before they have run
        took_turns=plan.repeatable and shares_memory,
        no_replay=next((reason for reason, holds in obstacles.items() if holds), ""),
        task_key=task.key,
        higher_is_better=bool(task.higher_is_better),
        curve="metric" if task.draws_batches and task.score else "loss",
        choices={name: str(getattr(plan, name)) for name in _MATCHED},
        variant=plan.variant,
        swept=plan.swept,
    )


def _points(plan: Plan, model: nn.Module, workers: list[Report], origin: float, end: Point) -> list[Point]:
    kept = {
        point.samples: point._replace(seconds=point.seconds + report.started - origin)
        for report in workers
        for point in report.points
    }
    first, *between = (kept[samples] for samples in sorted(kept))
    load(model, first.weights)
    is_flat = len(between) > 1 and not any(has_changed(model, point.weights) for point in between)
    if is_flat and (has_changed(model, end.weights) or workers[0].steps_other_parameters):
        workers[0].warnings.append(
            f"{plan.name} left job.model as it was during training, so it has no curve. Train job.model in place, or "
            "give job.gather_with a function that returns the trained state_dict."
        )
        between = []
    return [first._replace(seconds=0.0), *between, end]


def _history(plan: Plan, scorer: Scorer, model: nn.Module, points: list[Point], workers: list[Report]) -> pd.DataFrame:
    most = plan.probe.curve_rows(plan.rows * plan.epochs)
    rows = []
    latest = 0.0
    for offered, seconds, weights in points:
        load(model, weights)
        latest = max(latest, seconds)  # two workers may have kept points at one moment
        samples = offered - _skipped(
            plan, workers, offered if offered < points[-1].samples else plan.rows * plan.epochs
        )
        scores = scorer.training_loss(model, most), *scorer.validate(model, most)
        rows.append((offered / plan.rows, samples, latest, *scores))
    return _table(rows, epoch=float, samples=int, seconds=float, loss=float, val_loss=float, metric=float)


def _skipped(plan: Plan, workers: list[Report], offered: int) -> int:
    """How many of the first rows were not trained on."""
    if not any(report.samples for report in workers):  # the strategy trains in some way of its own
        return 0
    epochs, rows = divmod(offered, plan.rows)
    steps = epochs * plan.steps_per_epoch + rows // plan.batch_size
    return sum(count for report in workers for step, count in report.skipped.items() if step <= steps)


def _table(rows: list[tuple], **columns: type) -> pd.DataFrame:
    return pd.DataFrame(np.array(rows, list(columns.items())))


def _has_diverged(plan: Plan, losses: np.ndarray) -> bool:
    """A loss that blows up often comes down again, to that of a dead network: no better than at the start."""
    has_blown_up = losses[-1] > losses[0] and losses.max() - losses[0] > abs(losses[0]) > 0
    # Batches that are drawn from the model change as it learns, so their loss may well rise.
    return not math.isfinite(losses[-1]) or bool(has_blown_up and not plan.task.draws_batches)


def _evaluations(plan: Plan, model: nn.Module, reports: list[Report], origin: float) -> pd.DataFrame:
    rows: list[Any] = []
    for report in reports:
        offset = report.started - origin
        for epoch, start, end, score, updates, torn, still in report.evaluations:
            truth = (math.nan, math.nan) if torn else score  # weights that did not change were their own still copy
            if still:
                truth = plan.scorer.validate(load(model, still))
            rows.append((report.rank, epoch, start + offset, end + offset, *score, updates, torn, *truth))
    return _table(
        sorted(rows, key=lambda row: row[2]),
        rank=int,
        epoch=int,
        start=float,
        end=float,
        loss=float,
        metric=float,
        updates_during=int,
        torn=bool,
        still_loss=float,
        still_metric=float,
    )


def _servers(workers: list[Report], records: list[Record]) -> set[int]:
    """Ranks that apply other ranks' gradients: they train on no rows, or they alone step, on what they receive."""
    stepping = {report.rank for report in workers if report.update_times}
    idle = {report.rank for report in workers if report.offered} - {report.rank for report in workers if report.samples}
    if stepping & idle and any(report.samples for report in workers):
        return stepping & idle
    if len(stepping) == 1 and records and min(stepping) in records[0].logs:
        receives = any(signature.op == "recv" for signature in records[0].logs[min(stepping)].signatures)
        return stepping if receives else set()
    return set()


def _updates(
    workers: list[Report], intervals: list[Interval], records: list[Record], servers: set[int], origin: float
) -> pd.DataFrame:
    rows: list[tuple] = []
    for report, interval in zip(workers, intervals):
        seconds = np.asarray(report.update_times) + report.started - origin
        staleness = np.asarray(report.staleness)[: len(seconds)]
        if report.rank in servers:
            is_cut = bool(records and records[interval.launch].dropped_calls)
            staleness = _staleness_at_server(seconds, calls_during(interval, records, origin), is_cut)
        rows += zip(itertools.repeat(report.rank), seconds.tolist(), staleness.tolist())
    is_known = not any(math.isnan(row[2]) for row in rows)
    return _table(sorted(rows, key=lambda row: row[1]), rank=int, seconds=float, staleness=int if is_known else float)


def _staleness_at_server(updates: np.ndarray, calls: pd.DataFrame, is_cut: bool) -> np.ndarray:
    """An update applies the latest gradient to arrive, which was computed on the weights last sent to its sender."""
    messages = calls[calls["peer"].notna() & calls["dtype"].str.contains("float") & (calls["size"] > 1)]
    messages = messages.assign(at=messages["start"].where(messages["op"] == "send", messages["end"])).sort_values("at")
    staleness = np.full(len(updates) + 1, math.nan)
    sent_after: dict[int, int] = {}  # by worker: how many updates its weights had
    for op, peer, done in zip(messages["op"], messages["peer"], np.searchsorted(updates, messages["at"])):
        if op == "send":
            sent_after[peer] = done
        else:
            staleness[done] = done - sent_after.get(peer, math.nan if is_cut else 0)
    return staleness[:-1]


def _drift(plan: Plan, model: nn.Module, lasts: list[Report]) -> Finding | None:
    """The checks rest after the first steps, so replicas that part later are found here, from their last weights."""
    names = [name for name, _ in model.named_parameters()]
    sites = []
    distances: dict[str, float] = {}
    for report in lasts[1:]:
        triples = zip(names, lasts[0].weights or [], report.weights or [])
        own = {name: _beyond_rounding(first, second) for name, first, second in triples}
        if any(own.values()):
            sites.append(_site(plan, report.rank, f"ends {max(own.values()):.2g} away from rank 0"))
            distances |= {name: max(far, distances.get(name, 0.0)) for name, far in own.items() if far}
    if not sites:
        return None
    ranks = name_ranks([0, *(site.rank for site in sites)])
    return Finding(
        "drift",
        f"The replicas of {plan.name} on {ranks} end up to {max(distances.values()):.2g} apart.",
        sites,
        "The run's model and scores are rank 0's alone. Average the gradients before each step, or the weights after "
        "the last. If each rank is meant to hold a part of the model, say how to join them with job.gather_with.",
        list(distances),
        f"Parameters: {listed(f'{name} ({far:.2g})' for name, far in distances.items())}.",
    )


def _beyond_rounding(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    if not first.numel():
        return 0.0
    first, second = first.nan_to_num(1e30, 1e30, -1e30), second.nan_to_num(1e30, 1e30, -1e30)
    distance = (first - second).abs().max().item()
    return distance if distance > 1e-4 * first.abs().max().item() else 0.0


def _other_shards(plan: Plan, workers: list[Report]) -> Finding | None:
    if not any(report.used_other_shards for report in workers):
        return None
    return Finding(
        "gradient",
        f"In {plan.name}, the ranks' rows used different parameters of a sharded model, so its weights are wrong.",
        [_site(plan, rank, "ran the strategy") for rank in range(plan.workers)],
        "Calls pair up by order alone, so one layer's shards met another's. Make every rank use every layer in every "
        "step, or train with ddp or zero and find_unused_parameters=True.",
    )


def _inexact_loss(plan: Plan, workers: list[Report]) -> Finding | None:
    combines = plan.needs.combines == "gradients" or any(report.combines_gradients for report in workers)
    if not (plan.probe.error and combines and plan.workers > 1):
        return None
    return Finding(
        "gradient",
        f"In {plan.name}, the shards of {plan.task.name!r} do not add up, so it does not train as one process would.",
        [_site(plan, rank, "ran the strategy") for rank in range(plan.workers)],
        "weight(y) must count what the loss is a mean over. No weight helps if one row's loss depends on the other "
        "rows of its batch, as a contrastive loss does, or on how far the batch is padded.",
        details=f"On a probe batch, the shards' loss and gradient were {plan.probe.error:.1%} from the whole batch's.",
    )


def _site(plan: Plan, rank: int, doing: str) -> Site:
    code = code_of(plan.strategy)
    return site_at(rank, Place(code.co_filename, code.co_firstlineno), doing)
