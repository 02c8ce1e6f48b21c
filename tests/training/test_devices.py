"""How devices are chosen, on a machine that only claims to have a GPU. tests/gpu/test_training.py trains on one."""

import pytest
import torch
from oracle import small_task

import labkit
from labkit.api.variants import make_plans
from labkit.training import launch
from labkit.training.task import loss_on, moved


@pytest.fixture
def backends(monkeypatch):
    monkeypatch.setattr("labkit.world.options.gpus_for_nccl", lambda: 1)
    monkeypatch.setattr("labkit.world.options.usable_gpus", lambda: 1)
    monkeypatch.setattr(launch, "_model_here", lambda plan: plan.task.model())

    def of(strategies, task, **options):
        return {plan.world.backend for plan in launch.with_probes(make_plans(strategies, task, options)).values()}

    return of


def test_auto_takes_nccl_for_all_the_rows_or_for_none(backends):
    assert backends(["single", "ddp"], small_task(), ranks=1, backend="auto") == {"nccl"}
    assert backends(["single", "ddp"], small_task(), ranks=2, backend="auto") == {"gloo"}
    assert backends(["single", "hogwild"], small_task(), ranks=1, backend="auto") == {"gloo"}
    assert backends(["ddp"], labkit.tasks.ratings(sparse=True), ranks=1, backend="auto") == {"gloo"}


def test_what_cannot_work_on_a_gpu_is_refused(backends):
    with pytest.raises(ValueError, match="sparse gradients"):
        backends(["ddp"], labkit.tasks.ratings(sparse=True), ranks=1, backend="nccl")
    with pytest.raises(ValueError, match="would crash"):
        backends(["fsdp"], small_task(), device="cuda")


def test_a_loss_that_is_a_module_and_a_nested_batch_are_moved():
    meta = torch.device("meta")
    task = small_task(loss=torch.nn.CrossEntropyLoss(torch.ones(3)))
    assert loss_on(task, meta).weight.is_meta and task.loss.weight.is_cpu
    batch = moved({"words": torch.nn.utils.rnn.pack_sequence([torch.ones(2)]), "name": "a"}, meta)
    assert batch["words"].data.is_meta and batch["words"].batch_sizes.is_cpu and batch["name"] == "a"
