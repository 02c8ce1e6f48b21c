import time

import pytest
import torch
from oracle import ADAM, distance, one_process, small_task, train
from torch import nn

import labkit
from labkit.training import joining
from labkit.training.scoring import Scorer

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")]


def device_of_training(job):
    labkit.strategies.ddp(job)
    return job.device.type


def test_fsdp_on_gloo_is_refused():
    with pytest.raises(ValueError, match="backend='nccl'"):
        train("fsdp", small_task(), device="cuda")


def test_auto_puts_all_the_rows_on_one_kind_of_device():
    for ranks, device in (([1], "cuda"), ([1, GPUS + 1], "cpu")):
        study = labkit.compare(device_of_training, small_task(), seeds=1, sweep={"ranks": ranks}, backend="auto")
        assert {runs[0].values[0] for runs in study.runs.values()} == {device}


def test_sparse_gradients_never_go_to_nccl():
    task = labkit.tasks.ratings(users=30, items=5, dim=4, samples=22, sparse=True)
    assert train(device_of_training, task, ranks=1, backend="auto").values == ["cpu"]
    with pytest.raises(ValueError, match="sparse"):
        train("ddp", task, ranks=1, backend="nccl")


def test_a_loss_with_class_weights_follows_the_model():
    weights = torch.tensor([1.0, 2.0, 10.0])
    task = small_task(loss=nn.CrossEntropyLoss(weights), weight=lambda y: weights[y].sum())
    assert distance(train("ddp", task, device="cuda").model, one_process(task, 2, 7)) < 1e-4
    assert task.loss.weight.is_cpu


def test_an_output_that_is_kept_in_a_file_is_scored_beside_labels_that_are_not(monkeypatch):
    task = small_task()
    model = task.model()
    expected = Scorer(task, 3).validate(model)
    monkeypatch.setattr(joining, "_MOST_IN_MEMORY", 100)  # the outputs take 120 bytes, and the labels 80
    assert Scorer(task, 3).validate(model.cuda()) == pytest.approx(expected, rel=1e-4)


def test_memory_is_the_gpus_peak_without_the_evaluations():
    class Hungry(nn.Linear):
        def forward(self, x):
            torch.ones(25_000_000 if self.training else 100_000_000, device=x.device)
            return super().forward(x)

    run = train("single", small_task(model=lambda: Hungry(4, 3)), device="cuda", evaluate="pause")
    assert run.memory == pytest.approx(100e6, rel=0.05)


def test_the_model_has_run_on_the_gpu_before_the_clock_starts():
    times = []

    class Noted(nn.Linear):
        def forward(self, x):
            times.append(time.monotonic() if x.is_cuda and self.training else float("inf"))
            return super().forward(x)

    def is_warm(job):
        began = time.monotonic()
        labkit.strategies.single(job)
        return min(times) < began

    assert train(is_warm, small_task(model=lambda: Noted(4, 3), optimizer=ADAM), ranks=1, device="cuda").values[0]


def test_batches_are_drawn_from_a_model_on_the_gpu():
    run = labkit.train("cadence", labkit.tasks.cartpole(), every={"policy": 2}, epochs=2, device="cuda")
    assert run.metric > run.history["metric"].iloc[0]
