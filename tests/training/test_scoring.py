import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SGD, dataset, small_task, train
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import labkit
from labkit.training import joining
from labkit.training.probe import probe
from labkit.training.scoring import Scorer


def test_a_metric_that_is_no_mean_and_rows_that_alternate():
    y = torch.arange(4096) % 2
    x = (torch.randn(4096, generator=torch.Generator().manual_seed(0)) * (0.2 + 2 * y) + y)[:, None]
    rows = TensorDataset(x, y)

    def auc(output, y):
        margin = output[:, 1] - output[:, 0]
        return (margin[y == 1, None] > margin[y == 0]).float().mean()

    run = train("single", labkit.Task(lambda: nn.Linear(1, 2), rows, rows, cross_entropy, SGD, auc), batch_size=256)
    assert run.metric == pytest.approx(roc_auc_score(y, run.model(x).diff().detach()), abs=1e-5)
    assert run.loss == pytest.approx(run.val_loss, rel=0.05)
    assert run.history["metric"].iloc[-1] == pytest.approx(run.metric, abs=0.03)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 5), *[st.booleans()] * 3)
def test_padded_batches_are_scored_as_one(lengths, batch_size, on_the_left, in_a_file, sorts):
    def collate(rows):
        rows = sorted(rows, key=len, reverse=True) if sorts else rows
        words = pad_sequence(rows, True, 9, "left" if on_the_left else "right")
        return words, {"words": words, "real": words != 9, "lengths": torch.tensor([len(row) for row in rows])}

    def metric(output, y):
        calls.append(len(output))
        assert torch.equal(y["real"], y["words"] != 9) and torch.equal(y["real"].sum(1), y["lengths"])
        outermost = output[:, -1 if on_the_left else 0].mean()
        return output[y["real"]].gather(1, y["words"][y["real"]][:, None]).median() + outermost

    def loss(output, y):
        return cross_entropy(output.flatten(0, 1), y["words"].flatten(), ignore_index=9)

    rows, calls, model = (
        [torch.arange(length) + index % 3 for index, length in enumerate(lengths)],
        [],
        nn.Embedding(10, 9),
    )
    sizes = []
    model.register_forward_hook(lambda _, x, output: sizes.append(len(output)))
    task = small_task(val=rows, loss=loss, metric=metric, collate=collate, weight=lambda y: y["real"].sum())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "_MOST_IN_MEMORY", 0 if in_a_file else 1 << 20)
        got = Scorer(task, batch_size).validate(model)
    assert calls == [len(rows)] and max(sizes) <= max(batch_size, 3)  # 3 rows show where the rows are
    x, y = collate(rows)
    assert got == pytest.approx((loss(model(x), y).item(), metric(model(x), y).item()), rel=1e-5, abs=1e-6)


def test_outputs_that_cannot_be_joined_come_from_one_batch():
    model = nn.Linear(4, 3)
    model.register_forward_hook(lambda _, x, output: output.T)
    task = small_task(loss=lambda output, y: cross_entropy(output.T, y), metric=lambda output, _: output[0].std())
    assert Scorer(task, 3).validate(model).metric == model(task.val.tensors[0])[0].std().item()


@pytest.mark.parametrize("reshape", [lambda output: output.T, lambda output: output @ output.T], ids=["T", "pairs"])
def test_a_first_dimension_that_only_happens_to_be_the_batchs(reshape):
    model, rows = nn.Linear(4, 3), dataset(12)
    model.register_forward_hook(lambda _, x, output: reshape(output))
    task = small_task(val=rows, loss=lambda output, _: output.mean(), metric=lambda output, _: output[0].std())
    assert Scorer(task, 3).validate(model).metric == model(rows.tensors[0])[0].std().item()


def test_a_metric_that_refuses_nan_does_not_lose_a_diverged_run():
    model = nn.Linear(4, 3)
    model.weight.data.fill_(math.nan)
    task = small_task(metric=lambda output, y: roc_auc_score(y == 0, output[:, 0]))
    assert math.isnan(Scorer(task, 3).validate(model).metric)


def test_a_costly_model_gets_a_smaller_sample_and_a_long_run_a_larger():
    cheap, costly = (labkit.tasks.digits(hidden=hidden) for hidden in (64, 20_000))
    cases = (cheap, 5000), (costly, 5000), (costly, 10**6)
    assert [probe(task, task.model(), 64).curve_rows(samples) for task, samples in cases] == [2048, 128, 2048]


@pytest.mark.parametrize(("lr", "diverged"), [(0, False), (0.3, False), (10, True), (30, True)])
def test_a_loss_that_blew_up_and_is_finite(lr, diverged):
    run = labkit.train("single", dataclasses.replace(labkit.tasks.digits(lr=lr), val=None), progress=False)
    assert run.diverged is diverged and math.isfinite(run.loss)


def test_a_run_that_patience_rescues_has_not_diverged():
    def blows_up_late(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 46 else 100)

    task = dataclasses.replace(labkit.tasks.digits(lr=0.3), schedule=blows_up_late)
    run = labkit.train("single", task, epochs=8, evaluate="pause", patience=2, progress=False)
    first, last = run.history["loss"].iloc[[0, -1]]
    assert run.best_epoch == 2 and run.loss < first / 2 < last and not run.diverged


def test_a_loss_that_starts_below_zero_can_diverge():
    task = dataclasses.replace(labkit.tasks.digits(lr=30), loss=lambda output, y: cross_entropy(output, y) - 5)
    run = labkit.train("single", task, progress=False)
    assert run.history["loss"].iloc[0] < 0 and math.isfinite(run.loss) and run.diverged
