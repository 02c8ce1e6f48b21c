"""Repeated calls take a short cut, which must lose nothing."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, ship_by_value
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit
from labkit.watch.recorder import current_recorder

ship_by_value(__name__)
TASK = labkit.tasks.digits()


@pytest.mark.parametrize("strategy", ["allreduce", "ddp", "queue", "zero", "fsdp"])
def test_the_record_is_that_of_a_run_that_takes_no_short_cut(strategy):
    quick, full = (labkit.train(strategy, TASK, epochs=1, repeatable=whole, progress=False) for whole in (False, True))
    columns = ["rank", "op", "dtype", "size", "bytes", "reduce_op", "origin", "lineno", "root"]
    rows = [run.calls.sort_values(["rank", "seq"])[columns].to_csv(index=False) for run in (quick, full)]
    assert rows[0] == rows[1] and quick.bytes == full.bytes
    assert (quick.calls["end"] > quick.calls["start"]).all()
    assert all(map(torch.equal, quick.model.parameters(), full.model.parameters()))


def signal_once_waiting(turn):
    while not current_recorder().repeats.awaited():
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


@pytest.mark.parametrize("strategy", ["allreduce", "ddp", "zero", "fsdp"])
def test_three_ranks_get_the_very_weights_of_an_unwatched_run(strategy):
    runs = [labkit.train(strategy, TASK, ranks=3, epochs=1, watch=watch, progress=False) for watch in (True, False)]
    assert all(map(torch.equal, *(run.model.parameters() for run in runs)))


def reduce(tensor):
    dist.all_reduce(tensor)


def one_helper_from_two_lines(job):
    for _ in job.batches:
        reduce(torch.ones(1))
        if job.step == 15 and job.rank == 1:
            dist.recv(torch.ones(1), 0)
        reduce(torch.ones(1))  # the second


def ddp_skips_a_late_step(job):
    model = DDP(job.model)
    for x, y in job.batches:
        if job.step == 15 and job.rank == 1:
            dist.recv(torch.ones(1), 0)
        job.loss(model(x), y).backward()


@pytest.mark.parametrize(
    "strategy, source", [(one_helper_from_two_lines, "# the second"), (ddp_skips_a_late_step, ".backward()")]
)
def test_a_late_hang_has_the_stack_of_the_call_that_waits(strategy, source):
    with pytest.raises(labkit.WorldError) as caught:
        labkit.train(strategy, TASK, epochs=1, progress=False, timeout=120)
    assert caught.value.finding.kind == "deadlock"
    assert caught.value.finding.sites[0].stack[0].source.endswith(source)


def two_backward_lines(steps):
    model = DDP(torch.nn.Linear(2, 1))
    for step in range(steps[dist.get_rank()]):
        if step % 4:
            model(torch.randn(2)).backward()  # mostly
        else:
            model(torch.randn(2)).backward()  # now and then


def test_ddps_only_bucket_keeps_its_line_and_its_times():
    calls = labkit.run(two_backward_lines, [12, 12]).calls.query("rank == 0 and origin == 'DDP gradients'")
    assert [source.endswith("mostly") for source in calls["source"]] == [step % 4 > 0 for step in range(12)]
    assert (calls["end"] > calls["start"]).all() and (calls["end"].to_numpy()[:-1] < calls["start"][1:]).all()
    assert "DDP gradients" in diagnose("deadlock", two_backward_lines, [12, 11]).sites[0].doing


def two_wrappers(job, own_hook):
    first, rest = DDP(job.model[0]), DDP(job.model[1:])
    if own_hook:
        first.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = job.optimizer(job.model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(rest(first(x)), y).backward()
        optimizer.step()


@pytest.mark.parametrize("own_hook", [False, True])
def test_wrappers_that_share_a_pass_or_have_a_hook_train_as_they_do_unwatched(own_hook):
    options = {"epochs": 1, "own_hook": own_hook, "progress": False}
    watched, unwatched = (labkit.train(two_wrappers, TASK, watch=watch, **options) for watch in (True, False))
    assert all(map(torch.equal, watched.model.parameters(), unwatched.model.parameters()))
    assert (watched.calls["op"] == "all_reduce").sum() == 2 * 2 * len(watched.updates.query("rank == 0"))


def zero_skips_a_late_step(job):
    optimizer = ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.SGD, lr=0.1)
    for x, y in job.batches:
        job.loss(job.model(x), y).backward()
        if job.step == 15 and job.rank == 1:
            dist.recv(torch.ones(1), 0)
        optimizer.step()
        optimizer.zero_grad()


def test_a_late_hang_in_zeros_broadcasts_names_the_call():
    with pytest.raises(labkit.WorldError) as caught:
        labkit.train(zero_skips_a_late_step, TASK, epochs=1, progress=False, timeout=120)
    site = caught.value.finding.sites[0]
    assert caught.value.finding.kind == "deadlock"
    assert site.source == "optimizer.step()" and "broadcast" in site.doing


def calls_that_vary(job):
    """One line, with other roots, operations and kinds of tensor, and with its arguments in another order."""
    results = []
    for x, y in job.batches:
        job.loss(job.model(x), y)
        for dtype in torch.float32, torch.complex64, torch.int64:
            tensor = torch.full((2,), job.step + job.rank, dtype=dtype)
            dist.broadcast(tensor, job.step % 2)
            results.append(tensor)
        for op in dist.ReduceOp.MAX, dist.ReduceOp.SUM:
            part, whole = torch.full((2,), float(job.rank + job.step)), torch.empty(4)
            dist.all_gather_into_tensor(input_tensor=part, output_tensor=whole)
            dist.reduce_scatter_tensor(part, whole + job.rank, op)
            dist.all_reduce(whole, op=op, async_op=True).wait()
            results += part, whole
    return [result.tolist() for result in results]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_calls_that_vary_at_one_line_give_what_they_give_unwatched():
    runs = [labkit.train(calls_that_vary, TASK, epochs=1, watch=watch, progress=False) for watch in (True, False)]
    assert runs[0].values == runs[1].values
    assert runs[0].calls.query("rank == 0 and op == 'broadcast'")["root"].tolist()[::3] == [1, 0] * 11 + [1]


def compresses_after_a_warm_up(job):
    model = DDP(job.model)
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        if job.step == 15:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()


def test_a_comm_hook_that_comes_late_takes_over():
    options = {"epochs": 1, "progress": False}
    watched, unwatched = (labkit.train(compresses_after_a_warm_up, TASK, watch=on, **options) for on in (True, False))
    assert all(map(torch.equal, watched.model.parameters(), unwatched.model.parameters()))
    dtypes = watched.calls.query("rank == 0 and op == 'all_reduce'")["dtype"].tolist()
    assert dtypes == ["float32"] * 14 + ["float16"] * (len(watched.updates) // 2 - 14)


def skips_a_late_step_on_one_rank(job):
    model = DDP(job.model)
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        if (job.step, job.rank) != (15, 1):
            optimizer.step()


def test_a_late_drift_claims_no_count_of_steps():
    with pytest.warns(RuntimeWarning, match="replicas"):
        (finding,) = labkit.train(skips_a_late_step_on_one_rank, TASK, epochs=1, progress=False).findings
    assert finding.kind == "drift" and "took" not in str(finding) and "between steps" not in str(finding)
