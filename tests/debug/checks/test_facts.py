"""The closing lines say what happened, and nothing that did not."""

import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

ship_by_value(__name__)


def linear():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    torch.manual_seed(1 + dist.get_rank())
    return model


def backward(model):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()


def fit(model, steps, *optimizers):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), 0.1)]
    for _ in range(steps):
        backward(model)
        for optimizer in optimizers:
            optimizer.step()


def three_folds():
    for _ in range(3):
        fit(DDP(linear()), 5)


def two_optimizers():
    model = DDP(linear())
    fit(model, 5, *(torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()))


def averaged_at_the_end():
    fit(model := linear(), 5)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(2))


def parameter_server():
    model = linear()
    optimizer = torch.optim.SGD([model.weight], 0.1)
    for _ in range(5):
        if dist.get_rank():
            backward(model)
            dist.send(model.weight.grad, 0)
        else:
            model.weight.grad = torch.empty(2, 4)
            dist.recv(model.weight.grad, 1)
            optimizer.step()


def nan_in_one_row():
    table = nn.Embedding(5000, 8)
    (table(torch.tensor(1234)).sum() * torch.nan).backward()
    torch.optim.SGD(table.parameters(), 0.1).step()


def flat_master_that_is_never_copied_back():
    model = linear()
    master = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    optimizer = torch.optim.SGD([master], 0.1)
    for _ in range(5):
        backward(model)
        master.grad = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        optimizer.step()


def checkpoint_that_misses_the_masters():
    model = linear()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    model.load_state_dict(nn.Linear(4, 2).state_dict())
    for _ in range(5):
        backward(model)
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)


def functional_gradients():
    model = DDP(linear())
    fit(model, 2)
    torch.func.grad(lambda x: model.module(x).sum())(torch.ones(4))
    model(torch.randn(1, 4)).sum().backward()
    torch.func.grad(lambda x: model.module(x).sum())(torch.ones(4))


@pytest.mark.parametrize(
    ("program", "said", "unsaid"),
    [
        (three_folds, "stepped 15 times each", "never"),
        (two_optimizers, "stepped 5 times each", "never"),
        (averaged_at_the_end, "stepped 5 times each", "differed"),
        (parameter_server, "rank 0 stepped 5 times", "never reach"),
        (nan_in_one_row, "NaN in weight", "never"),
        (flat_master_that_is_never_copied_back, "weight and bias, which got the gradients, never changed", "reach"),
        (checkpoint_that_misses_the_masters, "from which the model has parted", "never changed"),
        (functional_gradients, "stepped 2 times each", "never"),
    ],
)
def test_facts(program, said, unsaid):
    result = outcome(program)
    facts = "\n".join(result.facts)
    assert said in facts and unsaid not in facts and not (result.findings or result.failed_checks)


def test_gradients_that_piled_up_earlier_in_the_run():
    def main():
        model = DDP(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for steps in 10, 3:
            optimizer.zero_grad()
            for _ in range(steps):
                model(torch.randn(8, 4)).sum().backward()
                optimizer.step()

    (finding,) = outcome(main).findings
    assert "pile up" in finding.summary
