"""From the workers' reports to a Run. Curves are scored here, when the clock has stopped."""

import inspect
import math

import numpy as np
import pandas as pd
import torch
from torch import nn

from labkit.common.notices import warn
from labkit.common.words import listed, name_ranks
from labkit.training.plan import Plan, unwrapped
from labkit.training.report import Point, Report
from labkit.training.run import Run, Setting, Stint, calls_during
from labkit.training.scoring import SAMPLE_ROWS, score
from labkit.training.weights import Weights, has_changed, load
from labkit.watch.findings import Finding, Site, site_at
from labkit.watch.record import Record
from labkit.world.options import usable_cores


def make_run(
    plan: Plan, model: nn.Module, curve_rows: int, reports: list[Report], records: list[Record], findings: list[Finding]
) -> Run:
    task, workers = plan.task, [report for report in reports if 0 <= report.rank < plan.workers]
    lasts, origin = workers[-plan.workers :], min(report.started for report in workers)
    stints = [_stint(report, position // plan.workers) for position, report in enumerate(workers)]
    best = next((report.best for report in reports if report.best), None)
    final = lasts[0].weights
    if not final:
        raise ValueError("The function given to job.gather_with must return the model's state_dict on rank 0.")
    servers = _servers(workers, stints, records)
    # If no batch was seen to be used, the strategy trains in some way of its own.
    samples = sum(report.samples for report in workers) or sum(report.offered for report in workers)
    end = Point(sum(report.offered for report in workers), max(stint.end for stint in stints) - origin, final)
    history = _history(plan, model, curve_rows, _points(plan, model, workers, origin, end), samples)
    evaluations = _evaluations(plan, model, reports, origin)

    load(model, best[1] if best else final)
    val_loss, metric = score(task, model, task.val, plan.batch_size)
    for words in dict.fromkeys(words for report in workers for words in report.warnings):
        warn(words)
    own = [None if servers else _drift(plan, model, lasts), _other_shards(plan, workers)]
    if not all(report.offered for report in workers):  # a rank with no rows of its own borrows another's
        findings = [finding for finding in findings if finding.kind != "data"]
    said = {*plan.ignore, *(finding.kind for finding in findings)}
    logs = [{"rank": report.rank, "step": step, **row} for report in workers for step, row in report.logs.items()]
    return Run(
        strategy=plan.name,
        loss=score(task, model, task.train, plan.batch_size, SAMPLE_ROWS, metric=False).loss,
        val_loss=val_loss,
        metric=metric,
        model=model.cpu(),
        values=[report.value for report in lasts],
        findings=findings + [finding for finding in own if finding and finding.kind not in said],
        samples=samples,
        best_epoch=best[0] if best else None,
        diverged=_has_diverged(history["loss"]),
        memory=float(np.max([report.memory for report in workers])),
        history=history,
        evaluations=evaluations,
        updates=_updates(workers, stints, records, servers, origin),
        logs=pd.DataFrame(logs or {"rank": [], "step": []}).sort_values(["step", "rank"], ignore_index=True),
        _setting=_setting(plan, any(report.shares_memory for report in workers)),
        _stints=stints,
        _records=records,
    )


def _stint(report: Report, launch: int) -> Stint:
    asides = [report.started + min(moment, report.trained) for moment in report.asides]
    times = report.started, report.started + report.trained, asides
    return Stint(report.rank, launch, *times, report.communication, report.waiting, report.bytes_put)


def _setting(plan: Plan, shares_memory: bool) -> Setting:
    cores, busy, world = usable_cores(), plan.processes * plan.world.threads, plan.world
    remarks = [f"{world.backend} on GPU"] if world.devices[0] != "cpu" else []
    remarks += [f"rank {rank} slowed by {slow * 1e3:g} ms a step" for rank, slow in (plan.slow_rank or {}).items()]
    remarks += [f"{plan.delay * 1e3:g} ms delay a call"] if plan.delay else []
    obstacles = {
        "its workers meet in shared memory, which no network carries. Try ddp or local_sgd": shares_memory,
        "under torchrun its calls were not recorded. Train with labkit's own ranks": plan.joined,
        "it started new workers for each epoch. Use evaluate='pause'": plan.policy.by == "caller",
        "its delay already stands in for a network. Leave delay out": plan.delay,
    }
    return Setting(
        task=str(plan.task.name),
        has_metric=plan.task.metric is not None,
        ranks=plan.workers,
        one_rank=plan.needs.one_rank,
        evaluate=plan.evaluate,
        where="under torchrun" if plan.joined else f"on {cores} {'core' if cores == 1 else 'cores'}",
        oversubscribed=busy if busy > cores and not plan.joined else 0,
        remarks=remarks,
        sees_calls=world.watch and world.backend != "nccl",  # NCCL's calls return before they have run
        took_turns=plan.repeatable and shares_memory,
        no_replay=next((reason for reason, holds in obstacles.items() if holds), ""),
    )


def _points(plan: Plan, model: nn.Module, workers: list[Report], origin: float, end: Point) -> list[Point]:
    kept = {p.samples: p._replace(seconds=p.seconds + r.started - origin) for r in workers for p in r.points}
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


def _history(plan: Plan, model: nn.Module, curve_rows: int, points: list[Point], trained_on: int) -> pd.DataFrame:
    task, rows = plan.task, []
    for offered, seconds, weights in points:
        loss = score(task, load(model, weights), task.train, plan.batch_size, curve_rows, metric=False).loss
        val = score(task, model, task.val, plan.batch_size, curve_rows)
        rows.append((offered / plan.rows, offered * trained_on // (points[-1].samples or 1), seconds, loss, *val))
    history = pd.DataFrame(rows, columns=["epoch", "samples", "seconds", "loss", "val_loss", "metric"])
    return history.assign(seconds=history["seconds"].cummax())  # two workers may have kept points at one moment


def _has_diverged(losses: pd.Series) -> bool:
    """A loss that blows up often comes down again, to that of a dead network: no better than at the start."""
    first, last = losses.iloc[0], losses.iloc[-1]
    return not math.isfinite(last) or bool(last > first > 0 and losses.max() > 2 * first)


def _evaluations(plan: Plan, model: nn.Module, reports: list[Report], origin: float) -> pd.DataFrame:
    rows = []
    for report in reports:
        offset = report.started - origin
        for epoch, start, end, result, updates, torn, still in report.evaluations:
            truth = (math.nan, math.nan) if torn else result  # weights that did not change were their own still copy
            if still:
                truth = score(plan.task, load(model, still), plan.task.val, plan.batch_size)
            rows.append((report.rank, epoch, start + offset, end + offset, *result, updates, torn, *truth))
    columns = {"rank": int, "epoch": int, "start": float, "end": float, "loss": float, "metric": float}
    columns |= {"updates_during": int, "torn": bool, "still_loss": float, "still_metric": float}
    return pd.DataFrame(rows, columns=list(columns)).astype(columns).sort_values("start", ignore_index=True)


def _servers(workers: list[Report], stints: list[Stint], records: list[Record]) -> set[int]:
    """Ranks that apply other ranks' gradients: they train on no rows, or they alone step, on what they receive."""
    stepping = {report.rank for report in workers if report.update_times}
    idle = {report.rank for report in workers if report.offered} - {report.rank for report in workers if report.samples}
    if stepping & idle and any(report.samples for report in workers):
        return stepping & idle
    receives = len(stepping) == 1 and calls_during(stints[min(stepping)], records, 0.0)["op"].eq("recv").any()
    return stepping if receives else set()


def _updates(
    workers: list[Report], stints: list[Stint], records: list[Record], servers: set[int], origin: float
) -> pd.DataFrame:
    parts = []
    for report, stint in zip(workers, stints):
        seconds = np.asarray(report.update_times) + report.started - origin
        staleness = np.asarray(report.staleness)[: len(seconds)]
        if report.rank in servers:
            is_cut = bool(records and records[stint.launch].dropped_calls)
            staleness = _staleness_at_server(seconds, calls_during(stint, records, origin), is_cut)
        parts.append(pd.DataFrame({"rank": report.rank, "seconds": seconds, "staleness": staleness}))
    return pd.concat(parts).sort_values("seconds", ignore_index=True)


def _staleness_at_server(updates: np.ndarray, calls: pd.DataFrame, is_cut: bool) -> np.ndarray:
    """An update applies the latest gradient to arrive, which was computed on the weights last sent to its sender."""
    messages = calls[calls["peer"].notna() & calls["dtype"].str.contains("float") & (calls["size"] > 1)]
    messages = messages.assign(at=messages["start"].where(messages["op"] == "send", messages["end"])).sort_values("at")
    staleness, sent_after = np.full(len(updates) + 1, math.nan), dict[int, int]()
    for op, peer, done in zip(messages["op"], messages["peer"], np.searchsorted(updates, messages["at"])):
        if op == "send":
            sent_after[peer] = done
        else:
            staleness[done] = done - sent_after.get(peer, math.nan if is_cut else 0)
    return staleness[:-1] if np.isnan(staleness[:-1]).any() else staleness[:-1].astype(int)


def _drift(plan: Plan, model: nn.Module, lasts: list[Report]) -> Finding | None:
    names, sites, distances = [name for name, _ in model.named_parameters()], [], dict[str, float]()
    ours: Weights = lasts[0].weights or []
    for report in lasts[1:]:
        pairs = zip(names, ours, report.weights or [])
        if own := {name: far for name, first, second in pairs if (far := _beyond_rounding(first, second))}:
            sites.append(_site(plan, report.rank, f"ends {max(own.values()):.2g} away from rank 0"))
            distances |= {name: max(far, distances.get(name, 0.0)) for name, far in own.items()}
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


def _site(plan: Plan, rank: int, doing: str) -> Site:
    strategy = inspect.unwrap(unwrapped(plan.strategy))
    code = getattr(strategy, "__code__", None) or getattr(type(strategy).__call__, "__code__", None)
    return site_at(rank, (code.co_filename, code.co_firstlineno) if code else ("", 0), doing)
