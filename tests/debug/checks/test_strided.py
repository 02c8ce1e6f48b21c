"""A strided finding comes exactly when gloo really gets the answer wrong."""

import itertools

import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value

import labkit
from labkit.watch.ring import CAPACITY

ship_by_value(__name__)

LAYOUTS = {
    "plain": lambda values: values.clone(),
    "transposed": lambda values: values.t().contiguous().t(),
    "gapped": lambda values: torch.full((len(values), 8), -1.0)[:, ::2].copy_(values),
}
# Each takes a function that lays out an input, and one that lays out an output.
OPERATIONS = {
    "all_reduce": lambda given, _: (dist.all_reduce(x := given()), [x]),
    "broadcast": lambda given, _: (dist.broadcast(x := given(), 0), [x]),
    "reduce": lambda given, _: (dist.reduce(x := given(), 0), [x][dist.get_rank() :]),
    "all_gather": lambda given, out: (dist.all_gather(x := [out(), out()], given()), x),
    "all_gather_into_tensor": lambda given, out: (dist.all_gather_into_tensor(x := out(4), given()), [x]),
    "gather": lambda given, out: (dist.gather(given(), x := [] if dist.get_rank() else [out(), out()], 0), x),
    "scatter": lambda given, out: (dist.scatter(x := out(), [] if dist.get_rank() else [given(), given()], 0), [x]),
    "reduce_scatter": lambda given, out: (dist.reduce_scatter(x := out(), [given(), given()]), [x]),
    "reduce_scatter_tensor": lambda given, out: (dist.reduce_scatter_tensor(x := out(), given(4)), [x]),
    "all_to_all_single": lambda given, out: (dist.all_to_all_single(x := out(), given()), [x]),
    "send": lambda given, out: (dist.recv(x := out(), 0) if dist.get_rank() else dist.send(x := given(), 1), [x]),
}


def call(operation, inputs, outputs):
    """`inputs` names a layout for each rank."""
    torch.manual_seed(dist.get_rank())

    def given(rows=2):
        return LAYOUTS[inputs[dist.get_rank()]](torch.rand(rows, 4))

    _, results = operation(given, lambda rows=2: LAYOUTS[outputs](torch.zeros(rows, 4)))
    return [result.tolist() for result in results]


@pytest.fixture(scope="module")
def world():
    with labkit.World(timeout=120) as live:
        yield live


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_finding_exactly_when_the_answer_is_wrong(world, name):
    right = world.run(call, OPERATIONS[name], ("plain", "plain"), "plain").values
    inputs = [(layout, layout) for layout in LAYOUTS] + [("plain", "transposed"), ("transposed", "plain")]
    misjudged = []
    for layouts in itertools.product(inputs, ["plain"] if name in ("all_reduce", "broadcast", "reduce") else LAYOUTS):
        if name in ("send", "all_to_all_single") and layouts[0][0] != layouts[0][1]:
            continue  # torch would refuse on one rank only, and leave the other waiting
        result = outcome(call, OPERATIONS[name], *layouts, launch=world.run)
        kinds = {finding.kind for finding in result.findings}
        if kinds == {"error"} and "contiguous" in result.findings[0].summary:
            continue
        if kinds != ({"strided"} if result.values != right else set()):
            misjudged.append((layouts, kinds))
    assert misjudged == []


def test_a_repeated_mistake_is_reported_once_with_a_fix_that_works():
    def main(mend):
        table = torch.arange(6.0).reshape(3, 2)
        for _ in range(3):
            buffer = table[:, 0].contiguous() if mend else table[:, 0]
            dist.all_reduce(buffer)
            table[:, 0].copy_(buffer)
        return table[:, 0].tolist()

    (finding,) = outcome(main, False).findings
    assert finding.kind == "strided" and "contiguous()" in finding.hint
    assert labkit.run(main, True).values == [[0.0, 16.0, 32.0]] * 2


def test_it_outlives_the_record_and_the_error_that_it_causes():
    def main():
        dist.all_reduce(torch.ones(4, 4)[:, 0])
        for _ in range(CAPACITY + 1):
            with labkit.span("filler"):
                pass
        raise ValueError("the sum is wrong")

    assert [finding.kind for finding in outcome(main).findings] == ["error", "strided"]
