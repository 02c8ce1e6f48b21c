"""The closing lines say what happened, and nothing that did not."""

import copy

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


def from_a_shared_model(shared, mistake):
    model = copy.deepcopy(shared)
    optimizer = torch.optim.SGD((model if mistake else shared).parameters(), 0.1)
    for _ in range(10):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(8, 4)).sum().backward()
        for own, parameter in zip(model.parameters(), optimizer.param_groups[0]["params"]):
            parameter.grad = own.grad
        optimizer.step()


@pytest.mark.parametrize("mistake", [False, True])
def test_local_copies_of_a_shared_model(mistake):
    facts = "\n".join(outcome(from_a_shared_model, nn.Linear(4, 2).share_memory(), mistake).facts)
    assert ("trained private copies" in facts) == mistake and "never reach" not in facts


def test_drift_counts_two_optimizers_as_one_step():
    def main():
        model = DDP(linear())
        optimizers = [torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()]
        fit(model, 5, *optimizers)
        model.module.bias.data += dist.get_rank()
        fit(model, 7, *optimizers)

    (finding,) = outcome(main).findings
    assert "between steps 5 and 6" in finding.summary and "took 12 steps" in str(finding)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, has_aux):
        return self.main(x) + self.aux(x) if has_aux else self.main(x)


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("steps", [False, True])
def test_a_parameter_that_one_rank_left_out_explains_the_others_wait(logs, steps):
    def main():
        model = DDP(Auxiliary())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            model(torch.randn(2, 4), (step, dist.get_rank()) != (2, 1)).sum().backward()
            if steps or step < 2:
                optimizer.step()
            if logs:
                dist.all_reduce(torch.ones(1))

    finding = outcome(main).findings[0]
    assert finding.kind == ("mismatch" if logs else "deadlock") and finding.parameters == ["aux.weight", "aux.bias"]
    assert finding.hint.startswith("On rank 1, the last backward pass gave no gradient to aux.weight")


def test_a_rank_that_has_returned_is_shown_with_the_call_that_it_made():
    def work():
        for _ in range(1 + dist.get_rank()):
            dist.barrier()

    def main():
        work()
        dist.destroy_process_group()

    outermost, _ = outcome(main).findings[0]._other_stacks[0]
    assert outermost.source == "work()"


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
