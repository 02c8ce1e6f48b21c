"""The answer at the end of `labkit run` and `labkit report`: a few lines, and the files of --json and --trace."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import msgspec

from labkit.common.words import PARENT, counted, listed, name_ranks
from labkit.watch.findings import FAILURES
from labkit.world.result import Result

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1  # of what --json writes
_NOTICEABLE = 0.01  # seconds of waiting


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_writable, metavar="FILE", help="write the findings as JSON")
    parser.add_argument("--trace", type=_writable, metavar="FILE", help="write the timeline for Perfetto")


def _writable(name: str) -> Path:
    """Checked before the run, which may be long."""
    path = Path(name).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {name}. Name a file in a folder that exists and is writable.")
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"it would overwrite {name}. Put the name of a .json file after it.")
    return path


def conclude(result: Result, options: argparse.Namespace, stream: TextIO) -> None:
    """Write the files that `options` asks for, and print the findings and the closing lines."""
    if options.json:
        write_json(result, options.json)
    if options.trace:
        write_trace(result, options.trace)
    for finding in result.findings:
        print(f"labkit: {'' if finding.kind in FAILURES else 'warning: '}{finding.kind}: {finding}", file=stream)
    for line in closing_lines(result):
        print(f"labkit: {line}", file=stream)


def closing_lines(result: Result) -> list[str]:
    """What the ranks sent and waited for, the facts of training, what was not checked, and the count of findings."""
    kinds = [finding.kind for finding in result.findings]
    lines = result._closing_lines()
    if kinds:
        lines.append(f"{counted(len(kinds), 'finding')}: {listed(dict.fromkeys(kinds))}.")
    elif not lines and result._record.watched:
        lines.append("no findings.")
    return _traffic(result) + lines


def _traffic(result: Result) -> list[str]:
    record = result._record
    has_workers = PARENT in record.lifetimes
    who = counted(len(record.lifetimes) - 1, "worker") if has_workers else counted(len(result.values), "rank")
    ranks = f"{who}, {record.duration:.1f} s"
    if not record.watched:
        return [f"{ranks}, not watched."]
    made = record.calls_made
    if not made and has_workers:
        return [f"{ranks}, with no call to torch.distributed."]
    if not made:
        advice = [] if result.findings else ["if the script found too few GPUs, use --cpu, or --gpus N."]
        return [f"{ranks}. No rank made any call to torch.distributed, so none was checked.", *advice]
    calls = record.table[record.table["kind"] == "call"]
    if calls.empty:
        return [f"{ranks}, {counted(made, 'call')}, of which no record is left."]
    by_op = calls.groupby("op")["bytes"].agg(["size", "sum"]).sort_values(["sum", "size"], ascending=False)
    others = [counted(by_op["size"].iloc[3:].sum(), "other")] if len(by_op) > 3 else []
    ops = listed([*(f"{count:,} {op}" for op, count in by_op["size"].head(3).items()), *others])
    kept = f"; the last {len(calls):,} are kept, with" if record.dropped_calls else " with"
    return [f"{ranks}, {counted(made, 'call')}{kept} {_size(by_op['sum'].sum())}: {ops}.", *_waits(calls)]


def _waits(calls: "pd.DataFrame") -> list[str]:
    """Each wait is put down to the rank that came last, from the moment that the caller blocked."""
    calls = calls[(calls["meeting"] >= 0) & (calls["op"] != "init_process_group")]  # ranks never start together
    meetings = calls.groupby("meeting")["rank"]  # the table is in order of time
    calls = calls.assign(late=meetings.transform("last"), until=calls["start"] + calls["waited"])
    complete = meetings.transform("size") >= calls["members"].where(calls["peer"].isna(), 2)
    calls = calls[complete & (calls["rank"] != calls["late"]) & calls["blocked"].notna()].sort_values("blocked")
    # A rank that waits for three of DDP's buckets at once waits only once.
    reached = calls.groupby("rank")["until"].cummax().groupby(calls["rank"]).shift()
    calls = calls.assign(held=(calls["until"] - calls["blocked"].clip(lower=reached)).clip(lower=0))
    pairs = calls.groupby(["late", "rank"])["held"].sum()
    pairs, lines = pairs[pairs >= _NOTICEABLE], []
    for late in pairs.groupby("late").sum().nlargest(2).index:
        own = pairs[late][pairs[late] >= pairs[late].max() / 2]
        op, location = calls[calls["late"] == late].groupby(["op", "location"])["held"].sum().idxmax()
        seconds = f"{'up to ' if len(own) > 1 else ''}{own.max():.2f} s"
        lines.append(
            f"{name_ranks(own.index)} waited {seconds} for {name_ranks([late])}, longest in {op} at {location}."
        )
    if not lines and not complete.all():
        return []  # the findings say who never came
    return lines or [f"no rank waited as much as {_NOTICEABLE} s for another."]


def _size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def write_json(result: Result, path: Path, more: dict | None = None) -> None:
    data = {
        "version": VERSION,
        "ranks": len(result.values),
        "findings": [finding.to_json_data(public=True) for finding in result.findings],
        "summary": closing_lines(result),
        "training": result.training.to_dict("records"),
        "failed_checks": result.failed_checks,
        **(more or {}),
    }
    path.write_text(json.dumps(data, indent=1) + "\n")


def write_trace(result: Result, path: Path) -> None:
    """Chrome's format: a process per rank, and an event per call, span, step or evaluation, in microseconds."""
    record = result._record
    stopped = record.duration
    columns = ["rank", "kind", "op", "start", "end", "waited", "bytes", "dtype", "group", "seq", "location", "source"]
    tracks: dict[int, list[float]] = {rank: [] for rank in record.lifetimes}
    with path.open("wb") as file:
        names = [
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name_ranks([rank])}} for rank in tracks
        ]
        file.write(b'{"traceEvents":' + msgspec.json.encode(names)[:-1])
        for rank, kind, op, start, end, *rest in zip(*(record.table[name].tolist() for name in columns)):
            finished = not math.isnan(end)
            end = max(start, end if finished else stopped)
            event = {"ph": "X", "name": op, "cat": kind, "pid": rank, "tid": _free_track(tracks[rank], start, end)}
            event |= {"ts": start * 1e6, "dur": (end - start) * 1e6}
            event["args"] = dict(zip(columns[5:], rest), finished=finished)
            file.write(b",\n" + msgspec.json.encode(event))
        file.write(b"]}\n")


def _free_track(busy_until: list[float], start: float, end: float) -> int:
    """Perfetto drops events that overlap on one track, as asynchronous calls would."""
    track = next((track for track, until in enumerate(busy_until) if until <= start), len(busy_until))
    busy_until[track : track + 1] = [end]
    return track
