import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ADAM, MOMENTUM, SGD, Awkward, dataset, distance, one_process, small_task, train
from torch import nn

import labkit

AVERAGING = ["allreduce", "ddp", "shared_grads", "queue"]


@pytest.mark.parametrize("strategy", ["single", *AVERAGING])
@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM], ids=["momentum", "adam"])
def test_uneven_shards_and_a_last_batch_of_one_row(strategy, optimizer):
    task = small_task(rows=22, optimizer=optimizer)
    run = train(strategy, task, ranks=3)
    assert distance(run.model, one_process(task, 2, 7)) < 1e-5
    assert run.samples == 44 and not run.findings
    assert run.model.first.weight is run.model.second.weight


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    strategy=st.sampled_from([*AVERAGING, "local_sgd"]),
    rows=st.integers(1, 20),
    batch_size=st.integers(1, 24),
    ranks=st.integers(1, 4),
    seed=st.integers(0, 99),
    by_class=st.booleans(),
)
def test_any_sizes(strategy, rows, batch_size, ranks, seed, by_class):
    task = small_task(rows, split_by=dataset(rows).tensors[1] if by_class else None)
    options = {"every": 1} if strategy == "local_sgd" else {}
    run = train(strategy, task, ranks=ranks, batch_size=batch_size, seed=seed, **options)
    assert distance(run.model, one_process(task, 2, batch_size, seed)) < 1e-5 and not run.findings


@pytest.mark.parametrize("strategy", AVERAGING)
def test_ranks_that_never_have_rows_of_their_own_raise_no_alarm(strategy):
    assert not train(strategy, small_task(20), ranks=3, batch_size=1).findings


@pytest.mark.parametrize("strategy", AVERAGING)
def test_a_parameter_that_is_never_used_is_never_decayed(strategy):
    def with_spare():
        model = Awkward()
        model.spare = nn.Parameter(torch.ones(2))
        return model

    task = small_task(model=with_spare, optimizer=MOMENTUM)
    run = train(strategy, task, **({"find_unused_parameters": True} if strategy == "ddp" else {}))
    assert run.model.spare.tolist() == [1, 1]
    assert distance(run.model, one_process(task, 2, 7)) < 1e-5


def test_local_sgd_is_separate_training_and_then_a_mean():
    x, y = dataset(8).tensors
    halves = torch.tensor([0] * 4 + [1] * 4)
    run = train("local_sgd", small_task(8, split_by=halves), epochs=3, batch_size=8, every=100)
    replicas = []
    for half in (0, 1):
        torch.manual_seed(0)
        replicas.append(model := Awkward())
        for _ in range(3):
            model.zero_grad()
            nn.functional.cross_entropy(model(x[halves == half]), y[halves == half]).backward()
            SGD(model.parameters()).step()
    for got, first, second in zip(*(model.parameters() for model in (run.model, *replicas))):
        torch.testing.assert_close(got, (first + second) / 2)


def test_between_averages_local_sgd_is_scored_by_the_model_that_it_would_return():
    def own(job):  # which says nothing about itself
        labkit.strategies.local_sgd(job, every=100)

    task = small_task(8, split_by=torch.tensor([0] * 4 + [1] * 4))
    stopped = [train("local_sgd", task, epochs=epochs, batch_size=8, every=100).val_loss for epochs in (1, 2)]
    run = train("local_sgd", task, epochs=3, batch_size=8, every=100, evaluate="pause")
    assert run.history["val_loss"][1:3].tolist() == pytest.approx(stopped)
    assert run.evaluations["loss"][:2].tolist() == pytest.approx(stopped)
    assert train(own, task, epochs=3, batch_size=8).history["val_loss"][1:3].tolist() == pytest.approx(stopped)


@pytest.mark.parametrize("strategy", AVERAGING)
def test_sparse_gradients(strategy):
    task = labkit.tasks.ratings(users=30, items=5, dim=4, samples=22, sparse=True)
    assert distance(train(strategy, task, ranks=3).model, one_process(task, 2, 7)) < 1e-5


@pytest.mark.parametrize(
    ("strategy", "sparse", "optimizer"),
    [
        *((strategy, False, MOMENTUM) for strategy in ("allreduce", "shared_grads", "queue")),
        *((strategy, True, torch.optim.SparseAdam) for strategy in ("allreduce", "shared_grads", "queue")),
        ("local_sgd", False, SGD),
        ("local_sgd", True, SGD),
    ],
)
def test_ranks_whose_rows_use_different_parameters(strategy, sparse, optimizer):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Embedding(5, 3, sparse=sparse) for _ in range(4))

        def forward(self, x):
            # The last expert's dense gradient is exactly zero, which must still decay it.
            scales = [1, 1, 1, int(sparse)]
            return torch.stack([self.experts[expert](row) * scales[expert] for expert, row in x])

    x = torch.stack([torch.arange(22) % 4, torch.arange(22) % 5], dim=1)
    data = torch.utils.data.TensorDataset(x, torch.arange(22) % 3)
    task = small_task(model=Experts, train=data, val=None, optimizer=optimizer, split_by=x[:, 0])
    run = train(strategy, task, batch_size=5, **({"every": 1} if strategy == "local_sgd" else {}))
    assert distance(run.model, one_process(task, 2, 5)) < 1e-5 and not run.findings


@pytest.mark.parametrize("strategy", ["single", *AVERAGING, "zero", "fsdp"])
def test_padded_text_with_clipping_and_a_schedule(strategy):
    task = dataclasses.replace(labkit.tasks.text(sentences=15, width=8, layers=1), optimizer=MOMENTUM, clip=0.3)
    run = train(strategy, task, ranks=3)
    assert distance(run.model, one_process(task, 2, 7)) < 1e-5 and not run.findings
    x, y = task.collate(task.val)
    assert run.val_loss == pytest.approx(task.loss(run.model(x), y).item())


@pytest.mark.parametrize("strategy", ["allreduce", "ddp"])
def test_class_weights_and_shards_with_nothing_to_learn_from(strategy):
    weights = torch.tensor([0.0, 1.0, 10.0])
    loss, y = nn.CrossEntropyLoss(weights), dataset(20).tensors[1]
    task = small_task(20, loss=loss, weight=lambda y: weights[y].sum(), split_by=y)
    run = train(strategy, task, ranks=3, batch_size=10)
    assert distance(run.model, one_process(task, 2, 10)) < 1e-5 and not run.findings
    assert run.val_loss == pytest.approx(loss(run.model(task.val.tensors[0]), task.val.tensors[1]).item())


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_sharded_state_with_tied_and_frozen_weights_survives_a_restart(strategy):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

    task = small_task(optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01), schedule=schedule)
    run = train(strategy, task, evaluate="restart")
    assert distance(run.model, one_process(task, 2, 7)) < 1e-5 and not run.findings and len(run.updates) == 16


def test_sparse_gradients_are_clipped_as_dense_ones_are():
    sparse, dense = (
        dataclasses.replace(labkit.tasks.ratings(users=30, items=5, dim=4, samples=22, sparse=sparse), clip=0.01)
        for sparse in (True, False)
    )
    assert distance(train("ddp", sparse).model, one_process(dense, 2, 7)) < 1e-5


def test_fsdp_with_an_in_place_step_on_a_layers_output():
    def model():
        layers = nn.Unflatten(1, (2, 2)), nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 3)
        return nn.Sequential(*layers)

    task = small_task(model=model)
    assert distance(train("fsdp", task).model, one_process(task, 2, 7)) < 1e-5
