import tracemalloc

import pytest
import torch
from torch.profiler import profile

import labkit


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def validation_loss(task, model):
    x, y = task.val.tensors
    return task.loss(model(x), y).item()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_plain_loop_halves_the_loss_in_four_epochs(sparse):
    torch.manual_seed(0)
    task = labkit.tasks.ratings(sparse=sparse)
    model = task.model()
    optimizer = task.optimizer(model.parameters())
    x, y = task.train.tensors
    before = validation_loss(task, model)
    for _ in range(4):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            task.loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
    assert validation_loss(task, model) < before / 2
    assert all(parameter.grad.is_sparse == sparse for parameter in model.parameters())


def test_the_metric_is_the_mean_absolute_error():
    task = labkit.tasks.ratings()
    assert task.metric(torch.tensor([1.0, -1.0]), torch.tensor([0.0, 2.0])) == 2
    assert not task.higher_is_better


def test_making_the_task_allocates_nothing_for_each_user():
    with profile(profile_memory=True) as profiler:
        tracemalloc.start()
        labkit.tasks.ratings(users=65_000_000)
        _, python_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < 1e6
    assert python_peak < 5e6


def test_ids_are_skewed_and_lie_all_over_the_table():
    users = labkit.tasks.ratings(users=65_000_000).train.tensors[0][:, 0]
    ids, counts = users.unique(return_counts=True)
    assert counts.topk(len(ids) // 100).values.sum() > 0.15 * len(users)
    assert counts.median() == 1
    assert len((ids[counts.topk(50).indices] // 6_500_000).unique()) == 10


@pytest.mark.parametrize("count", [1, 2, 6, 10])
def test_every_id_in_range_can_be_drawn_and_no_other(count):
    x, _ = labkit.tasks.ratings(users=count, items=count).train.tensors
    assert x[:, 0].unique().tolist() == x[:, 1].unique().tolist() == list(range(count))


def test_the_seed_alone_decides_the_data():
    state = torch.get_rng_state()
    first, again, other = (labkit.tasks.ratings(seed=seed).train.tensors for seed in (0, 0, 1))
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, other))
    assert torch.equal(state, torch.get_rng_state())


def test_the_options_set_the_sizes():
    task = labkit.tasks.ratings(users=7, items=5, dim=3, samples=9)
    assert [parameter.shape for parameter in task.model().parameters()] == [(7, 3), (5, 3)]
    assert (len(task.train), len(task.val)) == (9, 2)


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ([1000, 0], "Id 1000 is out of range for 1,000 users"),
        ([-1, 0], "Id -1 is out of range for 1,000 users"),
        ([0, 100], "Id 100 is out of range for 100 items"),
    ],
)
def test_an_id_out_of_range_is_named(pair, words):
    with pytest.raises(IndexError, match=words):
        labkit.tasks.ratings().model()(torch.tensor([[1, 1], pair]))


@pytest.mark.parametrize(
    "options",
    [{"users": 0}, {"users": 65e6}, {"items": 2**70}, {"dim": -1}, {"samples": 0}, {"sparse": "no"}, {"lr": 0}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        labkit.tasks.ratings(**options)
