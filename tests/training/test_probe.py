"""How a loss combines over shards is measured, and then it is got right, refused, or named in a finding."""

import pytest
import torch
from oracle import SGD, dataset, distance, one_process, small_task, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import labkit
from labkit.training.probe import probe

X, Y = dataset(40).tensors
IGNORED = TensorDataset(X, Y.masked_fill(torch.arange(40) % 3 == 0, -100))
WEIGHTS = torch.tensor([1.0, 1.0, 5.0])
ONE_RARE_ROW = TensorDataset(dataset(2000).tensors[0], (torch.arange(2000) == 1234) * 2)


def contrastive(output, _):
    return cross_entropy(output @ output.T, torch.arange(len(output)))


def summed(output, y):
    return cross_entropy(output, y, reduction="sum") / 7


class InHalf(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 64), nn.Dropout(), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


class Balanced(nn.Linear):
    """Adds a term over the whole batch, but only in training."""

    def __init__(self, noise=0.0):
        super().__init__(4, 3)
        self.noise = noise

    def forward(self, x):
        output = nn.functional.dropout(super().forward(x), self.noise, self.training)
        return output - output.mean(0) if self.training else output


def zeros():
    model = nn.Linear(4, 3)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def with_variance(output, y):
    return cross_entropy(output, y) + 3 * output.var(0, correction=0).sum()


def verdict(task, batch_size=16):
    torch.manual_seed(0)
    found = probe(task, task.model(), batch_size)
    if found.refusal:
        return "refused"
    if found.error:
        return "finding"
    return "sum" if found.is_sum else "mean"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "mean"),
        ({"train": dataset(1)}, "mean"),
        ({"model": InHalf}, "mean"),
        ({"loss": lambda output, y: cross_entropy(output.bfloat16(), y)}, "mean"),
        ({"loss": lambda output, y: cross_entropy(output, y, WEIGHTS, reduction="none").mean()}, "mean"),
        ({"loss": lambda output, y: cross_entropy(output + torch.randn_like(output), y)}, "mean"),
        ({"loss": lambda output, y: summed(output + torch.randn_like(output), y)}, "sum"),
        ({"loss": summed}, "sum"),
        ({"loss": nn.CrossEntropyLoss(WEIGHTS, reduction="sum"), "train": IGNORED}, "sum"),
        ({"train": IGNORED}, "refused"),
        ({"train": IGNORED, "weight": lambda y: (y >= 0).sum()}, "mean"),
        ({"train": IGNORED, "weight": len}, "finding"),
        ({"loss": lambda output, y: cross_entropy(output, y, WEIGHTS)}, "refused"),
        ({"loss": lambda output, y: cross_entropy(output, y, WEIGHTS), "train": ONE_RARE_ROW}, "refused"),
        ({"loss": nn.CrossEntropyLoss(WEIGHTS), "train": list(ONE_RARE_ROW)}, "refused"),
        ({"loss": lambda output, y: cross_entropy(output, y).sqrt()}, "refused"),
        ({"loss": lambda output, y: cross_entropy(output, y) + output.square().sum() / 100}, "refused"),
        ({"loss": contrastive}, "refused"),
        ({"loss": contrastive, "weight": len}, "finding"),
    ],
)
def test_what_the_probe_finds(changes, expected):
    assert verdict(small_task(40, **changes)) == expected


class Pooled(nn.Embedding):
    def forward(self, x):
        return super().forward(x).mean(1)  # over the padding too


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": lambda: nn.Sequential(Balanced(), nn.Dropout())}, "refused"),
        ({"model": lambda: Balanced().eval()}, "mean"),
        ({"model": lambda: Balanced(noise=0.5)}, "mean"),  # a documented limit
        ({"model": zeros, "loss": with_variance}, "refused"),
        ({"model": zeros}, "mean"),
        ({"loss": nn.CrossEntropyLoss(WEIGHTS), "train": TensorDataset(X, X[:, :3].softmax(1)), "val": None}, "mean"),
    ],
)
def test_the_probe_sees_the_loss_as_training_will(changes, expected):
    assert verdict(small_task(**changes)) == expected


def test_a_strategy_whose_replicas_part_has_combined_no_gradients():
    def average_at_the_end(job):
        labkit.strategies.single(job)
        for parameter in job.model.parameters():
            torch.distributed.all_reduce(parameter.data.div_(job.ranks))

    assert not train(average_at_the_end, small_task(loss=contrastive, weight=len)).findings


def test_a_model_that_sees_its_padding_is_no_fault_of_the_loss():
    def collate(rows):
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) % 3 for row in rows])

    rows = [torch.arange(1, 2 + index % 9) for index in range(40)]
    assert verdict(labkit.Task(lambda: Pooled(10, 3), rows, None, cross_entropy, SGD, collate=collate)) == "finding"


@pytest.mark.parametrize(("weight", "expected"), [(None, "refused"), (lambda y: (y >= 0).sum(), "mean")])
def test_random_masks_do_not_hide_a_mean_over_tokens(weight, expected):
    def collate(rows):
        x = torch.stack(rows)
        return x, x.masked_fill(torch.rand(x.shape) > 0.5, -100)

    def loss(output, y):
        return cross_entropy(output.flatten(0, 1), y.flatten())

    rows = list(torch.arange(48 * 16).view(48, 16) % 20)
    task = labkit.Task(lambda: nn.Embedding(20, 20), rows, None, loss, SGD, collate=collate, weight=weight)
    assert verdict(task) == expected


@pytest.mark.parametrize("name", labkit.tasks.__all__)
def test_the_built_in_tasks_add_up(name):
    assert verdict(getattr(labkit.tasks, name)(), 64) == "mean"


def test_a_sum_over_rows_equals_one_process_and_is_scored_per_row():
    task = small_task(loss=summed)
    run = train("ddp", task, ranks=3)
    assert distance(run.model, one_process(task, 2, 7)) < 1e-5 and not run.findings
    x, y = task.val.tensors
    assert run.val_loss == pytest.approx(summed(run.model(x), y).item() / len(y))


def test_any_other_loss_is_refused_only_where_ranks_combine_gradients():
    task = small_task(loss=contrastive)
    with pytest.raises(ValueError, match="weight=") as refused:
        labkit.compare(["single", "ddp"], task)
    assert not refused.value.comparison.runs
    with pytest.raises(labkit.WorldError, match="weight="):
        train(lambda job: labkit.strategies.ddp(job), task)
    others = {"single": "single", "local": "local_sgd", "own": lambda job: labkit.strategies.hogwild(job)}
    assert not any(labkit.compare(others, task, seeds=1, epochs=1, progress=False).table["findings"])


def test_a_weight_that_does_not_make_it_exact_is_a_finding_everywhere(tmp_path):
    with pytest.warns(RuntimeWarning, match="do not add up"):
        study = labkit.compare(["single", "ddp"], small_task(loss=contrastive, weight=len), seeds=1, progress=False)
    study.save(tmp_path / "study.labkit")
    for each in (study, labkit.load(tmp_path / "study.labkit")):
        assert each.table["findings"].tolist() == ["", "gradient"] and "gradient" in repr(each)
        assert [finding.kind for finding in each.runs["ddp"][0].findings] == ["gradient"]
