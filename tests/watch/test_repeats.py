"""While a run is timed, repeated all_reduces take a short cut, which must lose nothing."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import ship_by_value

import labkit
from labkit.watch.recorder import current_recorder

ship_by_value(__name__)
TASK = labkit.tasks.digits()


@pytest.mark.parametrize("strategy", ["allreduce", "ddp"])
def test_the_record_is_that_of_a_run_that_takes_no_short_cut(strategy):
    quick, full = (labkit.train(strategy, TASK, epochs=1, repeatable=whole, progress=False) for whole in (False, True))
    columns = ["rank", "op", "dtype", "size", "bytes", "reduce_op", "origin", "lineno"]
    rows = [run.calls.sort_values(["rank", "seq"])[columns].to_numpy().tolist() for run in (quick, full)]
    assert rows[0] == rows[1] and quick.bytes == full.bytes
    assert (quick.calls["end"] > quick.calls["start"]).all()
    assert all(map(torch.equal, quick.model.parameters(), full.model.parameters()))


def signal_once_waiting(turn):
    while not current_recorder().repeats.is_waiting:
        time.sleep(0.001)
    turn += 1


def goes_wrong_late(job, how):
    small, large, turn = torch.ones(2), torch.ones(3), job.share(torch.zeros(1))
    for x, y in job.batches:
        job.loss(job.model(x), y)
        is_time = job.step == 15
        if is_time and job.rank == 1 and how == "deadlock":
            dist.recv(small, 0)
        if is_time and job.rank == 1:  # until rank 0 has posted its terms, which is before it marks itself as waiting
            while not turn:
                time.sleep(0.001)
        elif is_time and how == "mismatch":
            threading.Thread(target=signal_once_waiting, args=(turn,), daemon=True).start()
        for tensor in (large, small) if is_time and job.rank == 1 else (small, large):
            dist.all_reduce(tensor)


@pytest.mark.parametrize("how", ["mismatch", "deadlock"])
def test_a_late_mistake_is_still_diagnosed_at_its_line(how):
    with pytest.raises(labkit.WorldError) as caught:
        labkit.train(goes_wrong_late, TASK, epochs=1, how=how, progress=False, timeout=120)
    finding = caught.value.finding
    assert finding.kind == how
    assert finding.sites[0].source == "dist.all_reduce(tensor)"
