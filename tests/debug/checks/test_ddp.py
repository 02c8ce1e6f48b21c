"""Each error of DDP's reducer gets the parameters by name, and a fix that really mends it."""

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

ship_by_value(__name__)
HEAD = {"head.weight", "head.bias"}


class Net(nn.Module):
    """`route` is its forward pass."""

    def __init__(self, route):
        super().__init__()
        self.fixed = nn.Linear(2, 2).requires_grad_(False)  # shifts the reducer's indices against the names
        self.body, self.head, self.route = nn.Linear(2, 2), nn.Linear(2, 2), route

    def forward(self, x, step):
        return self.route(self, self.fixed(x), step)


def train(route, options, loss=torch.sum, after_wrapping=id):
    model = DDP(Net(route), **options)
    after_wrapping(model.module)
    for step in range(5):
        model.zero_grad()
        loss(model(torch.ones(1, 2), step)).backward()


def whole(net, x, step):
    return net.head(net.body(x))


def head_on_some_steps(net, x, step):
    return net.body(x) if step == 2 else whole(net, x, step)


def head_from_a_later_step(net, x, step):
    return net.body(x) if step < 2 else whole(net, x, step)


def two_outputs(net, x, step):
    return net.body(x), net.head(x)


def checkpointed(times, reentrant):
    def route(net, x, step):
        x = net.body(x)
        for _ in range(times):
            x = checkpoint(net.head, x, use_reentrant=reentrant)
        return x

    return route


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_part_that_is_sometimes_skipped(ranks):
    finding = diagnose("ddp", train, head_on_some_steps, {}, ranks=ranks)
    assert set(finding.parameters) == HEAD and "find_unused_parameters=True" in finding.hint
    assert finding.sites[0].source == "loss(model(torch.ones(1, 2), step)).backward()"
    healthy(train, head_on_some_steps, {"find_unused_parameters": True}, ranks=ranks)


def test_a_part_that_one_rank_skips():
    def route(net, x, step):
        return net.body(x) if dist.get_rank() == 1 else whole(net, x, step)

    finding = diagnose("ddp", train, route, {})
    assert set(finding.parameters) == HEAD and [site.rank for site in finding.sites] == [1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_frozen_after_wrapping(ranks):
    finding = diagnose("ddp", train, whole, {}, torch.sum, lambda net: net.head.requires_grad_(False), ranks=ranks)
    assert set(finding.parameters) == HEAD and "frozen after DDP wrapped" in finding.hint


def test_replaced_after_wrapping():
    finding = diagnose("ddp", train, whole, {}, torch.sum, lambda net: setattr(net, "head", nn.Linear(2, 2)))
    assert set(finding.parameters) == HEAD and "replaced after DDP wrapped" in finding.hint


def test_an_output_that_the_loss_leaves_out():
    finding = diagnose("ddp", train, two_outputs, {}, lambda outputs: outputs[0].sum())
    assert set(finding.parameters) == HEAD
    healthy(train, two_outputs, {"find_unused_parameters": True}, lambda outputs: outputs[0].sum())


@pytest.mark.parametrize("times, options", [(2, {}), (1, {"find_unused_parameters": True})])
def test_ready_twice_under_a_reentrant_checkpoint(times, options):
    finding = diagnose("ddp", train, checkpointed(times, reentrant=True), options)
    assert finding.parameters and set(finding.parameters) <= HEAD
    assert "use_reentrant=False" in finding.hint and ("find_unused_parameters" in finding.hint) == bool(options)
    healthy(train, checkpointed(times, reentrant=False), options)


def test_ready_twice_for_a_parameter_used_outside_forward():
    def main():
        model = DDP(Net(lambda net, x, step: net.body(x)), find_unused_parameters=True)
        model.module.head(model(torch.ones(1, 2), 0)).sum().backward()

    finding = diagnose("ddp", main)
    assert finding.parameters and set(finding.parameters) <= HEAD and "inside the wrapper's forward" in finding.hint


@pytest.mark.parametrize("route", [head_on_some_steps, head_from_a_later_step])
def test_a_static_graph_that_changes(route):
    finding = diagnose("ddp", train, route, {"static_graph": True})
    assert finding.parameters and set(finding.parameters) <= HEAD and "static_graph=True" in finding.hint
    healthy(train, route, {"find_unused_parameters": True})


def test_two_backward_passes_after_one_forward():
    def main():
        model = DDP(Net(two_outputs), find_unused_parameters=True)
        for step in range(3):
            model.zero_grad()
            for output in model(torch.ones(1, 2), step):
                output.sum().backward(retain_graph=True)

    assert "call backward() once" in diagnose("ddp", main).hint


def test_a_sparse_table_that_is_skipped():
    def main():
        net = Net(whole)
        net.table = nn.Embedding(4, 2, sparse=True)
        model = DDP(net, find_unused_parameters=True)
        model(torch.ones(1, 2), 0).sum().backward()

    finding = diagnose("ddp", main)
    assert finding.parameters == ["table.weight"] and "sparse table" in finding.hint


def test_the_model_at_fault_is_found_among_several():
    def main():
        faulty, sound = DDP(Net(head_on_some_steps)), DDP(nn.Linear(2, 2))
        for step in range(5):
            faulty(torch.ones(1, 2), step).sum().backward()
            sound(torch.ones(1, 2)).sum().backward()

    assert set(diagnose("ddp", main).parameters) == HEAD


@pytest.mark.parametrize(
    "change, names",
    [
        (lambda net: setattr(net, "extra", nn.Linear(2, 2, bias=False)), {"extra.weight"}),
        (lambda net: setattr(net, "head", nn.Linear(2, 3)), HEAD),
        (lambda net: net.head.requires_grad_(False), HEAD),
        (lambda net: net.head.double(), HEAD),
        (lambda net: net.register_buffer("count", torch.zeros(3)), {"count"}),
    ],
    ids=["extra layer", "shape", "frozen", "dtype", "buffer"],
)
def test_different_models(change, names):
    def main():
        net = Net(whole)
        if dist.get_rank() == 2:
            change(net)
        DDP(net)

    finding = diagnose("ddp", main, ranks=3)
    assert set(finding.parameters) == names and "same model on every rank" in finding.hint
    assert {site.source for site in finding.sites} == {"DDP(net)"}
