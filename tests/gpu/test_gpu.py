import pytest
import torch
import torch.distributed as dist
from helpers import diagnose
from oracle import ADAM, distance, one_process, small_task, train

import labkit

GPUS = torch.cuda.device_count()
RANKS = min(GPUS, 2)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


def add_up():
    value = torch.ones(2, device=labkit.device())
    dist.all_reduce(value)
    return value, str(labkit.device()), dist.get_backend()


@pytest.mark.parametrize("backend", ["nccl", "auto"])
def test_each_rank_has_its_own_gpu_after_this_process_has_used_cuda(backend):
    torch.ones(1, device="cuda").sum().item()
    result = labkit.run(add_up, ranks=RANKS, backend=backend)
    for rank, (value, device, used) in enumerate(result.values):
        assert (value.device.type, value.tolist(), device, used) == ("cpu", [RANKS] * 2, f"cuda:{rank}", "nccl")
    assert result.calls["op"].tolist() == ["all_reduce"] * RANKS


def test_live_gloo_ranks_share_a_gpu():
    with labkit.World(2, device="cuda") as world:
        assert [(value.tolist(), device) for value, device, _ in world.run(add_up).values] == [([2, 2], "cuda:0")] * 2


@pytest.mark.parametrize("strategy", ["single", "allreduce", "ddp"])
@pytest.mark.parametrize("where", [{"backend": "nccl", "ranks": RANKS}, {"device": "cuda"}], ids=["nccl", "gloo"])
def test_training_equals_one_process_on_the_cpu(strategy, where):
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


@needs_two
def test_nccl_calls_are_judged():
    def rank_0_goes_on():
        for _ in range(2 - dist.get_rank()):
            add_up()

    assert "size" in diagnose("mismatch", uneven, backend="nccl", timeout=120).summary
    assert diagnose("deadlock", rank_0_goes_on, backend="nccl", timeout=120).sites[0].rank == 0
