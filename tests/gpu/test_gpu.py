import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy
from oracle import ADAM, distance, one_process, small_task, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit

GPUS = torch.cuda.device_count()
RANKS = 2
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")]


def add_up():
    value = torch.ones(2, device=labkit.device())
    dist.all_reduce(value)
    return value, str(labkit.device()), dist.get_backend()


@pytest.mark.parametrize("backend", ["nccl", "auto"])
def test_each_rank_has_its_own_gpu_after_this_process_has_used_cuda(backend):
    torch.ones(1, device="cuda").sum().item()
    result = labkit.run(add_up, ranks=GPUS, backend=backend)
    for rank, (value, device, used) in enumerate(result.values):
        assert (value.device.type, value.tolist(), device, used) == ("cpu", [GPUS] * 2, f"cuda:{rank}", "nccl")
    assert result.calls["op"].tolist() == ["all_reduce"] * GPUS


def test_live_gloo_ranks_share_a_gpu():
    with labkit.World(2, device="cuda") as world:
        assert [(value.tolist(), device) for value, device, _ in world.run(add_up).values] == [([2, 2], "cuda:0")] * 2


@pytest.mark.parametrize("strategy", ["single", "allreduce", "ddp", "zero"])
@pytest.mark.parametrize("where", [{"backend": "nccl"}, {"device": "cuda"}], ids=["nccl", "gloo"])
def test_training_equals_one_process_on_the_cpu(strategy, where, two_nccl_ranks):
    task = small_task(optimizer=ADAM)
    assert distance(train(strategy, task, **where).model, one_process(task, 2, 7)) < 1e-4


def test_too_few_gpus():
    with pytest.raises(ValueError, match="one GPU per rank"):
        labkit.run(add_up, ranks=GPUS + 1, backend="nccl")


def uneven():
    add_up()
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device=labkit.device()))


def test_a_mismatch_on_a_shared_gpu():
    assert "size" in diagnose("mismatch", uneven, device="cuda", timeout=120).summary


def test_nccl_calls_are_judged(two_nccl_ranks):
    def rank_0_goes_on():
        for _ in range(2 - dist.get_rank()):
            add_up()

    assert "size" in diagnose("mismatch", uneven, backend="nccl", timeout=120).summary
    assert diagnose("deadlock", rank_0_goes_on, backend="nccl", timeout=120).sites[0].rank == 0


def fit(seed_by_rank=True, edit=0.0, steps=4):
    torch.manual_seed(dist.get_rank() * seed_by_rank)
    model = DDP(nn.Linear(4, 2).to(labkit.device()))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4).to(labkit.device())).square().mean().backward()
        optimizer.step()
    model.module.bias.data += edit * dist.get_rank()


def used_in_flight():
    work = dist.all_reduce(total := torch.ones(2, device=labkit.device()), async_op=True)
    total /= 2
    work.wait()


def test_the_checks_work_on_gpu_tensors(capfd, two_nccl_ranks):
    healthy(fit, device="cuda")
    healthy(fit, backend="nccl")
    assert "same 4 batches" in diagnose("data", fit, False, device="cuda").summary
    assert "up to 0.5" in diagnose("drift", fit, True, 0.5, device="cuda").summary
    diagnose("race", used_in_flight, backend="nccl")
    assert "switched off" not in capfd.readouterr().err


def uneven_steps():
    fit(steps=4 - dist.get_rank())


def skips_and_leaves():
    if dist.get_rank() == 0:
        add_up()[0].sum().item()
    dist.destroy_process_group()


@pytest.mark.parametrize("program", [uneven_steps, skips_and_leaves])
@pytest.mark.parametrize("where", [{"device": "cuda"}, {"backend": "nccl"}], ids=str)
def test_a_call_that_one_rank_skips(program, where, two_nccl_ranks):
    assert diagnose("deadlock", program, **where).sites[0].rank == 0


def test_fsdp_on_nccl_equals_one_process(two_nccl_ranks):
    task = small_task(optimizer=ADAM)
    assert distance(train("fsdp", task, backend="nccl").model, one_process(task, 2, 7)) < 1e-4


def barrier_on_rank_0():
    add_up()
    if dist.get_rank() == 0:
        dist.barrier()


def first_call_on_rank_0():
    group = dist.new_group(use_local_synchronization=False)
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1, device=labkit.device()), group=group)


@pytest.mark.parametrize("program", [barrier_on_rank_0, first_call_on_rank_0])
def test_a_call_that_waits_inside_its_operator(program, two_nccl_ranks):
    assert "rank 0 waits for rank 1" in diagnose("deadlock", program, backend="nccl").summary


def test_tags_do_not_pair_messages_on_nccl(two_nccl_ranks):
    def main():
        rank = dist.get_rank()
        message = torch.full((1,), float(rank), device=labkit.device())
        (dist.recv if rank else dist.send)(message, 1 - rank, tag=rank + 1)
        return message.item()

    assert healthy(main, backend="nccl") == [0, 0]


def test_ddps_calls_from_autograds_thread_have_the_users_line(two_nccl_ranks):
    calls = labkit.run(fit, backend="nccl").calls
    sources = calls["source"][calls["origin"] == "DDP gradients"]
    assert len(sources) == 4 * RANKS and sources.str.endswith(".backward()").all()


def test_an_asynchronous_call_leaves_the_current_stream_free(two_nccl_ranks):
    def main():
        add_up()
        taken = []
        labkit.watch.torch_internals.future_of = taken.append
        dist.all_reduce(torch.ones(2, device=labkit.device()), async_op=True).wait()
        return taken

    assert healthy(main, backend="nccl") == [[]] * RANKS


def test_a_functional_collective_is_waited_for_by_wait_tensors(two_nccl_ranks):
    if not hasattr(torch.ops._c10d_functional, "wait_tensors"):
        pytest.skip("needs torch 2.15")

    def main():
        functional = torch.ops._c10d_functional
        total = functional.all_reduce(torch.ones(2, device=labkit.device()), "sum", dist.group.WORLD.group_name)
        return functional.wait_tensors([total])[0].tolist()

    assert healthy(main, backend="nccl") == [[RANKS] * 2] * RANKS


def test_a_captured_graph_replays_its_call(two_nccl_ranks):
    def main():
        total, _, _ = add_up()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(total)
        graph.replay()
        return total.tolist()

    result = labkit.run(main, backend="nccl")
    assert result.values == [[RANKS**2] * 2] * RANKS and len(result.calls) == RANKS
