"""Correct programs get no finding, and give the same values watched as unwatched."""

import _thread
import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import healthy, outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

ship_by_value(__name__)
LONG = 0.9  # seconds: twice what it takes to call a deadlock


def network():
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def fit(model, optimizer=None, steps=5):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).pow(2).mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def fp16_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model = DDP(network(), gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return fit(model)


def own_hook():
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / 2)

    model = DDP(network())
    model.register_comm_hook(None, hook)
    return fit(model)


def power_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    model = DDP(network())
    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    return fit(model)


def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = DDP(network())
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(local.PostLocalSGDState(None, alone, start_localSGD_iter=1), local.post_localSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return fit(model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period=3, warmup_steps=1)), steps=6)


def zero_redundancy_under_join():
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    with Join([model, optimizer]):
        loss = fit(model, optimizer, steps=3 + dist.get_rank())
    optimizer.consolidate_state_dict()
    return loss


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh("cpu", (2,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return fit(model), model[0].weight.full_tensor().tolist()


def join_with_unused_parameters():
    model = DDP(network(), find_unused_parameters=True)
    with model.join():
        fit(model, steps=1 + 3 * dist.get_rank())
    return fit(model)


def no_sync():
    model = DDP(network())
    with model.no_sync():
        for _ in range(1 + dist.get_rank()):
            model(torch.randn(4, 8)).sum().backward()
    model(torch.randn(4, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model.module[0].bias.tolist()


def static_graph_with_a_reentrant_checkpoint():
    class Twice(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)
            return x

    torch.manual_seed(dist.get_rank())
    return fit(DDP(Twice(8, 8), static_graph=True))


def channels_last():
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    return fit(DDP(layers.to(memory_format=torch.channels_last)))


def sparse_gradients():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Embedding(50, 4, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(50, (2 + 5 * dist.get_rank(),))).pow(2).sum().backward()
        optimizer.step()
    return model.module.weight.tolist()


def compiled():
    from torch.distributed import _functional_collectives as functional

    def total(x):
        dist.all_reduce(x)
        return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    summed = torch.compile(total, backend="aot_eager", fullgraph=True)(torch.ones(2)).tolist()
    return summed, fit(torch.compile(DDP(network()), backend="aot_eager"), steps=3)


def objects():
    mine, everyones, given, received = "x" * (1 + 50 * dist.get_rank()), [None, None], [None], [None]
    dist.all_gather_object(everyones, mine)
    dist.gather_object(mine, None if dist.get_rank() else [None, None])
    dist.scatter_object_list(given, None if dist.get_rank() else everyones)
    dist.broadcast_object_list(shared := [mine], src=1)
    dist.recv_object_list(received, 0) if dist.get_rank() else dist.send_object_list([mine], 1)
    return everyones, given, shared, received


def shapes_that_differ_with_equal_sizes():
    with torch.inference_mode():
        dist.all_reduce(values := torch.ones((2, 2) if dist.get_rank() else (4,)))
        dist.all_reduce(torch.ones(0))
        dist.all_reduce(waves := torch.ones(2, dtype=torch.complex64))
    return values.tolist(), waves.tolist()


def uneven_all_to_all():
    sends, expects = [([1, 3], [1, 0]), ([0, 2], [3, 2])][dist.get_rank()]
    received = torch.empty(sum(expects), 2)
    dist.all_to_all_single(received, torch.full((sum(sends), 2), float(dist.get_rank())), expects, sends)
    return received.tolist()


def batched_messages():
    peer, received = 1 - dist.get_rank(), torch.empty(2)
    batch = [dist.P2POp(dist.isend, torch.full((2,), float(peer)), peer), dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received.tolist()


def tags_received_out_of_order():
    if dist.get_rank() == 0:
        return [work.wait() for work in [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2, 3)]]
    return [dist.recv(torch.ones(tag), None if tag == 2 else 0, tag=tag) for tag in (3, 2, 1)]


def a_group_for_each_thread():
    groups, totals = [dist.new_group() for _ in range(3)], [torch.ones(size) for size in (1, 2, 3)]

    def work(index):
        for _ in range(10):
            dist.all_reduce(totals[index], group=groups[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads if dist.get_rank() else reversed(threads):
        thread.start()
    for thread in threads:
        thread.join()
    return torch.cat(totals).tolist()


def a_thread_with_no_python_frames():
    """As autograd's threads are, on a GPU."""
    total = torch.ones(1)
    _thread.start_new_thread(dist.group.WORLD.allreduce, ([total],))
    deadline = time.monotonic() + 20
    while total.item() == 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    dist.barrier()
    return total.item()


def groups_that_only_their_members_make():
    group = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    dist.all_reduce(own := torch.ones(1 + dist.get_rank()), group=group)
    dist.monitored_barrier(timeout=timedelta(seconds=50))
    dist.monitored_barrier(wait_all_ranks=True)
    return own.tolist()


def destroyed_and_made_again():
    totals = []
    for size in (1, 2, 3):
        dist.all_reduce(total := torch.ones(size), group=dist.new_group())
        totals.append((total.tolist(), fit(DDP(network()), steps=1)))
        dist.destroy_process_group()
        dist.init_process_group("gloo")
    return totals


def rejected_calls(rank_goes_first):
    rejected = 0
    for bad in (
        lambda: dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(2)),
        lambda: dist.broadcast(torch.ones(1), group_src=7),
        lambda: dist.send(torch.ones(4)[::2], 1),
        lambda: dist.all_reduce(torch.eye(2).to_sparse(), dist.ReduceOp.MAX),
    ):
        if dist.get_rank() == rank_goes_first:
            time.sleep(0.02)
        if dist.get_rank() == 0:
            try:
                bad()
            except (RuntimeError, ValueError):
                rejected += 1
        dist.all_reduce(total := torch.ones(1))
    return rejected, total.item()


def rejected_before_the_peer_comes():
    return rejected_calls(1)


def rejected_after_the_peer_came():
    return rejected_calls(0)


@pytest.mark.parametrize(
    "program",
    [
        *(fp16_hook, own_hook, power_sgd, post_local_sgd, zero_redundancy_under_join, fsdp2, no_sync),
        *(join_with_unused_parameters, static_graph_with_a_reentrant_checkpoint, channels_last, sparse_gradients),
        *(compiled, objects, shapes_that_differ_with_equal_sizes, uneven_all_to_all, batched_messages),
        *(tags_received_out_of_order, a_group_for_each_thread, a_thread_with_no_python_frames),
        *(groups_that_only_their_members_make, destroyed_and_made_again),
        *(rejected_before_the_peer_comes, rejected_after_the_peer_came),
    ],
)
def test_correct_program(program):
    assert healthy(program, drift_every_step=True) == healthy(program, watch=False)


def stopped():
    subprocess.Popen(["sh", "-c", f"sleep {LONG}; while kill -CONT {os.getpid()}; do sleep 0.1; done"])
    os.kill(os.getpid(), signal.SIGSTOP)


def holding_the_gil():
    ctypes.PyDLL(None).usleep(int(LONG * 1e6))


def asleep_in_backward():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: time.sleep(LONG))
    x.sum().backward()


@pytest.mark.parametrize("delay", [stopped, holding_the_gil, asleep_in_backward])
def test_a_slow_rank_is_never_a_deadlock(delay):
    def main():
        early = dist.all_reduce(torch.ones(1), async_op=True) if dist.get_rank() else None
        delay() if dist.get_rank() else dist.recv(torch.ones(1), 1)
        dist.send(torch.ones(1), 0) if dist.get_rank() else dist.all_reduce(torch.ones(1))
        return early and early.wait()

    assert healthy(main) == [None, True]


def test_a_thread_that_will_end_the_wait():
    def main():
        peer = 1 - dist.get_rank()
        threading.Timer(LONG, lambda: dist.send(torch.ones(1), peer)).start()
        return dist.recv(torch.ones(1), peer)

    assert healthy(main) == [1, 0]


def test_a_wait_that_is_meant_to_run_out():
    def main():
        if dist.get_rank() == 0:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(timeout=timedelta(seconds=LONG))
                return "met"
            return "gave up"

    assert healthy(main) == ["gave up", None]


def test_a_call_from_a_thread_with_no_python_frames_gets_the_main_threads_line():
    calls = outcome(a_thread_with_no_python_frames).calls
    assert set(calls.loc[calls["op"] == "all_reduce", "filename"]) == {__file__}
