import argparse
import itertools
import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value

import labkit
from labkit.common.frames import Place
from labkit.debug.scripts.summary import add_outputs, closing_lines, write_json, write_trace
from labkit.watch.record import ROW_TYPE, Group, Log, Record, Signature

ship_by_value(__name__)


def result_of(*ranks):
    """Each rank's all_reduces of 1,000 bytes, as (start, blocked, end)."""
    signature = Signature("all_reduce", Place("train.py", 7), Group("0", tuple(range(len(ranks))), "1/0/0"))
    record = Record(lifetimes=dict.fromkeys(range(len(ranks)), (0.0, 10.0)))
    for rank, calls in enumerate(ranks):
        rows = np.zeros(len(calls), ROW_TYPE)
        rows["seq"], rows["nbytes"], rows["peer"] = np.arange(len(calls)) + 1, 1000, -1
        rows["start"], rows["blocked"], rows["end"] = np.array(calls).T
        record.logs[rank] = Log("", rank, [signature], calls_made=len(calls), rows=rows)
    return labkit.Result([None] * len(ranks), [], record)


def test_the_closing_lines_say_who_waited_for_whom():
    assert closing_lines(result_of([(1, 1, 4)], [(3.5, 3.5, 4)], [(2, 2, 4)])) == [
        "3 ranks, 10.0 s, 3 calls with 3 kB: 3 all_reduce.",
        "ranks 0 and 2 waited up to 2.50 s for rank 1, longest in all_reduce at train.py, line 7.",
        "no findings.",
    ]


def test_work_beside_a_call_is_no_wait_and_calls_in_flight_together_are_one():
    early, late = [(1, 3, 6), (2, 3, 6)], [(4, 5, 6), (5, 5, 6)]
    assert closing_lines(result_of(early, late))[1].startswith("rank 0 waited 2.00 s for rank 1")


def test_a_rank_that_came_is_not_blamed_for_one_that_did_not():
    came = [(1, 1, 1)]
    lines = closing_lines(result_of([*came, (2, 2, math.nan)], [*came, (5, 5, math.nan)], came))
    assert not any("waited" in line for line in lines)


def test_a_run_without_calls_says_so_and_has_a_trace(tmp_path):
    result = labkit.run(lambda: None)
    assert "No rank made any call" in closing_lines(result)[0]
    write_trace(result, tmp_path / "trace.json")
    assert {event["ph"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]} == {"M"}
    assert "no findings." not in closing_lines(labkit.run(lambda: None, watch=False))


def test_the_files_of_a_real_run(tmp_path):
    def work():
        with labkit.span('a "step"'):
            for handle in [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(3)]:
                handle.wait()
        dist.all_reduce(torch.ones(1 + dist.get_rank()))

    def load(name):
        return json.loads((tmp_path / name).read_text(), parse_constant=pytest.fail)

    result = outcome(work)
    write_json(result, tmp_path / "findings.json")
    write_trace(result, tmp_path / "trace.json")
    (finding,) = load("findings.json")["findings"]
    assert (finding["kind"], finding["hint"]) == ("mismatch", result.findings[0].hint)
    line = work.__code__.co_firstlineno + 4
    assert [(site["rank"], site["filename"], site["lineno"]) for site in finding["sites"]] == [
        (rank, __file__, line) for rank in (0, 1)
    ]
    events = [event for event in load("trace.json")["traceEvents"] if event["ph"] == "X"]
    assert sorted(event["name"] for event in events) == ['a "step"'] * 2 + ["all_reduce"] * 8
    assert [event["ts"] for event in events if event["cat"] == "call"] == list(result.calls["start"] * 1e6)
    for one, later in itertools.combinations(events, 2):
        assert (one["pid"], one["tid"]) != (later["pid"], later["tid"]) or one["ts"] + one["dur"] <= later["ts"] + 1e-3


@pytest.mark.parametrize("name", ["no/folder.json", ".", "train.py"])
def test_a_file_that_cannot_or_must_not_be_written_is_refused_first(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    add_outputs(parser := argparse.ArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args(["--json", name])
    assert name in capsys.readouterr().err
