import json
import os
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit
from labkit.common.files import anonymous_file
from labkit.common.frames import Place
from labkit.watch.record import Call, Record, Signature
from labkit.watch.ring import CAPACITY, RING_BYTES, Ring

ship_by_value(__name__)


def test_the_table_says_what_each_rank_called_and_where():
    def main():
        group = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            dist.broadcast(torch.ones(2, 3, dtype=torch.float64), 2, group=group)
            dist.send(torch.ones(5), 2) if dist.get_rank() == 0 else dist.recv(torch.ones(5))

    calls = labkit.run(main, ranks=3).calls
    own = calls[calls["rank"] == 2].set_index("op")
    assert list(own.index) == ["new_group", "broadcast", "recv"] and 1 not in set(calls["rank"])
    assert own.loc["broadcast", ["dtype", "size", "bytes", "root"]].tolist() == ["float64", 6, 48, 2]
    assert "[0, 2]" in own.loc["broadcast", "group"] and own.loc["recv", "peer"] == 0
    assert own.loc["broadcast", "source"].startswith("dist.broadcast(") and set(calls["filename"]) == {__file__}
    assert calls["start"].is_monotonic_increasing and (calls["end"] >= calls["start"]).all()


def test_calls_from_ddps_cpp_are_recorded_at_the_users_line():
    def main():
        model = DDP(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
        model(torch.randn(4, 3)).sum().backward()

    calls = labkit.run(main).calls.query("rank == 0")
    assert list(calls["origin"].unique()) == ["DDP set-up", "DDP buffers", "DDP gradients"]
    (gradients,) = calls[calls["origin"] == "DDP gradients"].itertuples()
    assert (gradients.op, gradients.size) == ("all_reduce", 12) and gradients.source.endswith(".backward()")


def test_a_call_with_no_user_code_above_it_is_placed_in_the_package_that_made_it():
    calls = labkit.run(labkit.replica_distance, nn.Linear(1, 1)).calls
    assert all("/labkit/" in filename for filename in calls["filename"]) and len(calls) == 2


def test_only_the_rank_that_came_first_waited():
    def main():
        if dist.get_rank():
            dist.recv(torch.ones(1), 0)
        work = dist.barrier(async_op=True)
        if not dist.get_rank():
            dist.send(torch.ones(1), 1)
        work.wait()

    first, last = labkit.run(main).calls.query("op == 'barrier'").itertuples()
    assert first.rank == 0 and first.waited == pytest.approx(last.start - first.start) and last.waited == 0


def test_a_blocking_call_holds_its_rank_from_the_start():
    def main():
        dist.all_reduce(torch.ones(1))
        dist.recv(torch.ones(1), 0) if dist.get_rank() else dist.isend(torch.ones(1), 1).wait()

    table = labkit.run(main)._table
    assert (table["blocked"] == table["start"]).tolist() == (table["op"] != "send").tolist()


def test_spans_nest_and_do_nothing_outside_a_rank():
    def main():
        with labkit.span("step"), labkit.span("forward"):
            return 1

    result = labkit.run(main, ranks=1)
    outer, inner = result.spans.itertuples()
    assert (outer.name, inner.name) == ("step", "forward") and outer.start <= inner.start <= inner.end <= outer.end
    assert result.calls.empty and main() == 1


def test_the_record_outlives_a_crash():
    assert list(outcome(lambda: (dist.barrier(), os._exit(1)), ranks=1).calls["op"]) == ["barrier"]


def test_a_run_says_when_its_record_was_cut():
    def main():
        for _ in range(10):
            dist.barrier()
        for _ in range(CAPACITY - 3):
            with labkit.span("filler"):
                pass

    result = labkit.run(main, ranks=1)
    assert result.dropped_calls == result.calls.attrs["dropped"] == 7 and len(result.calls) == 3
    assert "the first 7 were cut" in repr(result)


def test_a_ring_keeps_the_latest_calls_in_a_fixed_space():
    memory, made = anonymous_file(RING_BYTES), 2 * CAPACITY + 5
    ring = Ring(memory)
    os.close(memory)
    ring.name(0)
    for index in range(made):  # so many different lines that the room for signatures runs out too
        ring.add(Call(0, Signature("barrier", Place("x" * 1000, min(index, 9000))), size=index, start=1.0))
    record = Record({0: ring.read()})
    assert record.logs[0].rows["size"].tolist() == list(range(made - CAPACITY, made))
    assert record.dropped_calls == made - CAPACITY and next(record.calls(0)).op == "barrier"


def test_a_record_is_plain_data_that_needs_no_source_file(tmp_path):
    script, variables = tmp_path / "gone.py", {}
    script.write_text("import torch\ndef main():\n    torch.distributed.barrier()\n")
    exec(compile(script.read_text(), script, "exec"), variables)
    result = labkit.run(variables["main"])
    script.unlink()
    data, arrays = result._record.to_data()
    loaded = Record.from_data(json.loads(json.dumps(data)), arrays)
    assert loaded.table.equals(result._record.table) and set(loaded.table["source"]) == {"torch.distributed.barrier()"}
    with pytest.raises(ValueError, match="format 2.*Upgrade"):
        Record.from_data(data | {"version": 2}, arrays)


@pytest.mark.parametrize("waiter", ["DDP", "future"])
def test_a_call_has_ended_by_the_time_that_its_rank_goes_on(waiter):
    def main():
        sys.setswitchinterval(10)  # so that gloo's threads have to queue for the GIL
        model = DDP(nn.Linear(4, 1))
        for _ in range(200):
            if waiter == "DDP":
                model(torch.ones(2, 4)).sum().backward()
            else:
                dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()
            with labkit.span("goes on"):
                pass

    result = labkit.run(main)
    ends = result.calls.query("op == 'all_reduce' and rank == 0")["end"].to_numpy()
    assert (ends <= result.spans.query("rank == 0")["start"].to_numpy()).all()
