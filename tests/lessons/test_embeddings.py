"""The four ways of lesson 09, as its cells define them, against one process that trains a dense table."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

import labkit

lesson = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "embeddings.py"))["load_lesson"]()
# By name, since a rank that was sent the whole lesson would import matplotlib and pandas.
WAYS, train, own_rows, DIM = lesson.WAYS, lesson.train, lesson.own_rows, lesson.DIM
Shared, Sharded, RowAdagrad = lesson.Shared, lesson.Sharded, lesson.RowAdagrad
RANKS, ROWS = 3, 11  # so that the shards differ in length
START = 0.1 * torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(0))
ADAGRAD_WAYS = {
    "shared": lambda weight: Shared(weight, RowAdagrad),
    "sharded": lambda weight: Sharded(own_rows(weight).clone(), ROWS, RowAdagrad),
}

ids_by_rank = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=5), min_size=RANKS, max_size=RANKS).filter(any)
ids_by_step = st.lists(ids_by_rank, min_size=1, max_size=3)
AWKWARD = [[[3, 3, 3], [3, 4], [4, 3]], [[], [10, 0], []], [[0, 3], [6], [9, 3]]]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=6)


@pytest.fixture(scope="module")
def world():
    with labkit.World(ranks=RANKS) as world:
        yield world


def with_ratings(steps):
    generator = torch.Generator().manual_seed(0)

    def share(users):
        items = torch.randint(lesson.ITEMS, (len(users),), generator=generator)
        x = torch.stack([torch.tensor(users, dtype=torch.long), items], dim=1)
        return x, torch.rand(len(users), generator=generator) - 0.5

    return [[share(users) for users in step] for step in steps]


def one_process(batches, adagrad):
    users, items = START.clone().requires_grad_(), lesson.Predictor().items
    optimizer = torch.optim.SGD([items] if adagrad else [items, users], lr=lesson.LR)
    squares = [0.0] * ROWS
    for shares in batches:
        x, y = torch.cat([x for x, _ in shares]), torch.cat([y for _, y in shares])
        users.grad = items.grad = None
        torch.nn.functional.mse_loss((users[x[:, 0]] * items[x[:, 1]]).sum(dim=1), y).backward()
        optimizer.step()
        for row in set(x[:, 0].tolist()) if adagrad else ():
            squares[row] += users.grad[row].square().mean().item()
            users.data[row] = (1 - 0.2 * 0.01) * users.data[row] - 0.2 * users.grad[row] / (squares[row] ** 0.5 + 1e-8)
    return users.detach(), items.detach()


def train_every_way(ways, weights, batches):
    trained = {}
    for name, make_table in ways.items():
        table = make_table(weights[name])
        model, _ = train(table, batches)
        trained[name] = table.weight.detach().clone(), model.items.detach()
    return trained


def assert_equal_to_one_process(world, ways, steps, adagrad):
    batches = with_ratings(steps)
    weights = {name: labkit.shared_table(ROWS, DIM).copy_(START) for name in ways}
    result = world.run(train_every_way, ways, weights, batches)
    assert not result.findings
    users, items = one_process(batches, adagrad)
    touched = {user for step in steps for share in step for user in share}
    untouched = torch.tensor([row not in touched for row in range(ROWS)])
    for rank, trained in enumerate(result.values):
        for name, (got_users, got_items) in trained.items():
            held = slice(rank, None, RANKS) if name == "sharded" else slice(None)
            torch.testing.assert_close({name: (got_users, got_items)}, {name: (users[held], items)})
            same_bits = (got_users.view(torch.int32) == START[held].view(torch.int32)).all(dim=1)
            assert torch.equal(same_bits, untouched[held]), name


@seeded
@given(ids_by_step)
@example(AWKWARD)
def test_every_way_equals_one_process_and_moves_only_the_rows_named(world, steps):
    assert_equal_to_one_process(world, WAYS, steps, adagrad=False)


@seeded
@given(ids_by_step)
@example(AWKWARD)
def test_row_wise_adagrad_equals_one_process_and_moves_only_the_rows_named(world, steps):
    assert_equal_to_one_process(world, ADAGRAD_WAYS, steps, adagrad=True)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_every_way_names_an_id_out_of_range(world, bad):
    def read_bad_id(ways):
        for make_table in ways.values():
            table = make_table(START)
            try:
                table.read(torch.tensor([dist.get_rank(), bad]))
            except IndexError as error:
                yield str(error)

    for messages in world.run(lambda ways: list(read_bad_id(ways)), WAYS).values:
        assert messages == [f"Id {bad} is out of range: the table's ids run from 0 to {ROWS - 1}."] * 4


def test_first_values_depend_on_the_id_alone_and_differ_between_ids():
    ids = torch.cat([torch.arange(500), torch.arange(64_999_500, 65_000_000)])
    values = lesson.first_values(ids)
    assert torch.equal(lesson.first_values(ids.flip(0)), values.flip(0))
    assert len(values.unique(dim=0)) == len(ids) and values.abs().max() <= 0.1
