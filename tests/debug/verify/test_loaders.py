"""`labkit.verify` on loops as people write them: a batch size for each rank, and a sampler."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import outcome, ship_by_value
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import labkit

ship_by_value(__name__)


class Sentences(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.arange(index, index + random.randint(3, 9)) % 19  # another length at each draw


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=19)


def mask(rows):
    batch = pad(rows)
    return batch.where(torch.rand(batch.shape) < 0.8, 0)


def fit(mistake="", workers=0, accumulate=lambda ranks: 2, collate=pad):
    """With padding, dropout, accumulation, a short last batch, a scaler, a schedule and scoring on rank 0."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    data = Sentences(36)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=collate, num_workers=workers)
    model = DDP(nn.Sequential(nn.Embedding(20, 8), nn.Dropout(), nn.Linear(8, 20)))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))
    if rank == 0:
        next(iter(loader))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for index, batch in enumerate(loader, 1):
            is_due = index % accumulate(ranks) == 0 or index == len(loader)
            tokens = (batch != 19).sum()
            if mistake != "a mean over each rank's tokens":
                dist.all_reduce(tokens)
                tokens = tokens / ranks
            with contextlib.nullcontext() if is_due else model.no_sync():
                loss = F.cross_entropy(model(batch).transpose(1, 2), batch, ignore_index=19, reduction="sum")
                scaler.scale(loss / tokens / accumulate(ranks)).backward()
            if is_due or (mistake == "a step under no_sync" and epoch):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
        if rank == 0:
            with torch.no_grad():
                scored = sum(len(model.module(batch)) for batch in DataLoader(Sentences(10), 4, collate_fn=pad))
    return scored if rank == 0 else None


def verified(fn=fit, **options):
    return outcome(lambda: fn(**options), launch=labkit.verify)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_right_loop_is_equal(workers):
    result = verified(workers=workers)
    assert result and result.findings == []
    assert "for 6 steps" in repr(result) and "One process returned 10, and the ranks [10, None]" in repr(result)
    assert "stepped with lr" not in repr(result)


@pytest.mark.parametrize("mistake, step", [("a mean over each rank's tokens", 1), ("a step under no_sync", 4)])
def test_a_mistake_is_found_at_its_step(mistake, step):
    assert f"differs from one process at step {step}" in repr(verified(mistake=mistake))


def test_a_collate_that_masks_at_random_proves_nothing():
    result = verified(collate=mask)
    assert result.verdict == "unknown" and "times the mean of the ranks' own" in repr(result)


def regress(batches, accumulate=1, divide=1, average=True):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for index, x in enumerate(batches, 1):
        (F.mse_loss(model(x), x[:, :2]) / accumulate / divide).backward()
        if index % accumulate == 0:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size() if average else 1
            optimizer.step()
            optimizer.zero_grad()


def test_accumulation_that_is_divided_by_the_world_size():
    def main():
        data = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        regress(DataLoader(data, 4, sampler=DistributedSampler(data)), accumulate=4 // dist.get_world_size())

    assert "equal to one process for 4 steps" in repr(verified(main))


@pytest.mark.parametrize(
    "average, divide, verdict, words",
    [
        (True, False, "unknown", "The gradient applied is the mean of the ranks' own"),
        (False, True, "unknown", "is 2 times the mean"),  # right, since the loss was divided
        (False, False, "differs", "a sum in place of a mean"),
    ],
)
def test_batches_that_are_drawn_by_hand(average, divide, verdict, words):
    def main():
        batches = torch.randn(5, 8, 4, generator=torch.Generator().manual_seed(dist.get_rank()))
        regress(batches, divide=dist.get_world_size() if divide else 1, average=average)

    result = verified(main)
    assert result.verdict == verdict and words in repr(result) and "replicas of 2 tensors agree" in repr(result)


def test_one_hot_rows_are_told_apart():
    def main():
        regress(torch.eye(4)[torch.randint(4, (3, 8), generator=torch.Generator().manual_seed(dist.get_rank()))])

    assert verified(main).verdict == "unknown"


def test_a_step_that_uses_only_rank_0s_batch_is_not_equal():
    """One process draws rank 0's batches too, so their gradients are the same."""

    def main():
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        model(torch.randn(2, 8, 4)[dist.get_rank()]).square().mean().backward()
        for parameter in model.parameters():
            dist.broadcast(parameter.grad, 0)
        torch.optim.SGD(model.parameters()).step()

    assert "one rank's gradient only, that of rank 0" in verified(main).findings[0].hint


def rows_and_labels():
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(32, 4, generator=generator), torch.randint(3, (32,), generator=generator))
    return DataLoader(data, 4, sampler=DistributedSampler(data))


def assigns_its_gradients(divides):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in rows_and_labels():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            dist.all_reduce(gradient := gradient.contiguous())
            parameter.grad = gradient / dist.get_world_size() if divides else gradient
        optimizer.step()


def test_gradients_from_autograd_grad_are_judged_as_those_from_backward():
    assert labkit.verify(assigns_its_gradients, True)
    with labkit.expect("gradient") as wrong:
        labkit.verify(assigns_its_gradients, False)
    assert "a sum in place of a mean" in wrong.finding.hint


def one_step_with_no_module():
    weight = nn.Parameter(torch.zeros(4, 3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for x, y in rows_and_labels():
        F.cross_entropy(x @ weight, y).backward()
    dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
    optimizer.step()


def test_a_parameter_in_no_module_is_judged_at_its_first_step():
    assert labkit.verify(one_step_with_no_module)


def leaves_a_temperature_out():
    torch.manual_seed(0)
    model, temperature = DDP(nn.Linear(4, 3)), nn.PReLU(init=1.0)
    optimizer = torch.optim.SGD([*model.parameters(), *temperature.parameters()], lr=0.1)
    for x, y in rows_and_labels():
        optimizer.zero_grad()
        F.cross_entropy(temperature(model(x)), y).backward()
        optimizer.step()


def test_one_number_that_is_not_averaged_is_not_said_to_be_scaled():
    with labkit.expect("gradient") as wrong:
        labkit.verify(leaves_a_temperature_out)
    assert "left out of the averaging" in wrong.finding.hint


def shares_updates_and_not_gradients():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=5e-7)
    for x, y in rows_and_labels():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_replicas_that_agree_do_not_show_that_the_gradients_were_averaged():
    with labkit.expect("gradient") as wrong:
        labkit.verify(shares_updates_and_not_gradients)
    assert "step 1, the gradient of" in wrong.finding.summary and "nothing averaged them" in wrong.finding.hint


def has_an_unused_parameter():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    model.spare = nn.Parameter(torch.ones(1))
    model = DDP(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in rows_and_labels():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        dist.barrier()  # or one rank might raise before the other has taken its first step


@pytest.mark.filterwarnings("ignore:labkit")
def test_the_reducers_own_reason_is_the_hint():
    result = labkit.verify(has_an_unused_parameter)
    assert result.verdict == "differs" and "no gradient came for spare" in result.findings[0].hint
    assert "The ranks failed after 1 step" in repr(result)


def combines_inside_its_step(op, divides_its_loss):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))

    def combine(*_):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, getattr(dist.ReduceOp, op))

    optimizer.register_step_pre_hook(combine)
    for x, y in rows_and_labels():
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) / (dist.get_world_size() if divides_its_loss else 1)).backward()
        optimizer.step()
        warm_up.step()


def test_gradients_that_are_combined_inside_the_step_are_judged_as_combined():
    assert labkit.verify(combines_inside_its_step, "AVG", False)
    assert labkit.verify(combines_inside_its_step, "SUM", True)
    with labkit.expect("gradient") as wrong:
        labkit.verify(combines_inside_its_step, "SUM", False)
    assert "a sum in place of a mean" in wrong.finding.hint


def two_optimizers_on_one_pass(second_op):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model]
    for batch in torch.randn(3, 8, 4):
        model.zero_grad()
        model(batch[dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
        for layer, optimizer, op in zip(model, optimizers, ["AVG", second_op]):
            for parameter in layer.parameters():
                dist.all_reduce(parameter.grad, getattr(dist.ReduceOp, op))
            optimizer.step()


def test_a_second_optimizer_is_judged_on_the_rows_of_the_first():
    assert labkit.verify(two_optimizers_on_one_pass, "AVG")
    with labkit.expect("gradient") as wrong:
        labkit.verify(two_optimizers_on_one_pass, "SUM")
    assert "step 2" in wrong.finding.summary and "a sum in place of a mean" in wrong.finding.hint


def scores_a_moving_average():
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, 3))
    average = torch.optim.swa_utils.AveragedModel(model.module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in rows_and_labels():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model.module)
        with torch.no_grad():
            average(x)


def test_a_model_that_was_not_compared_is_mentioned():
    result = labkit.verify(scores_a_moving_average)
    assert result and "not checked: a model that only runs without gradients" in repr(result)
    assert "not checked" not in repr(labkit.verify(fit))
