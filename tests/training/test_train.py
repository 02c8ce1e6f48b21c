import concurrent.futures
import copy
import functools
import math
import random
import threading

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
from oracle import ADAM, Awkward, accuracy, batches_seen, dataset, distance, one_process, small_task, train
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import labkit


def test_every_world_size_sees_the_same_batches_and_each_row_once_an_epoch():
    alone, shared_out = batches_seen(11, 1, 2, 5), batches_seen(11, 3, 2, 5)
    assert [sorted(sum(step, [])) for step in shared_out] == [step[0] for step in alone]
    assert [list(map(len, step)) for step in shared_out[:3]] == [[2, 2, 1], [2, 2, 1], [1, 0, 0]]
    assert sorted(row for step in alone[3:] for row in step[0]) == list(range(11))
    assert alone[:3] != alone[3:] and alone != batches_seen(11, 1, 2, 5, seed=1)


def test_digits_split_by_class_gives_each_rank_five_digits():
    task = labkit.tasks.digits(split="class")
    (step,) = batches_seen(len(task.train), 2, 1, 2000, split_by=task.split_by)
    assert [task.train.tensors[1][rows].unique().tolist() for rows in step] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_history_runs_from_the_first_weights_to_the_last():
    task = small_task(40)
    run = train("ddp", task, seed=3)
    torch.manual_seed(3)
    x, y = task.train.tensors
    assert run.history["loss"].iloc[0] == pytest.approx(task.loss(Awkward()(x), y).item())
    assert run.history["loss"].iloc[-1] == pytest.approx(task.loss(run.model(x), y).item()) == run.loss
    assert run.metric == pytest.approx(accuracy(run.model(task.val.tensors[0]), task.val.tensors[1]).item())
    assert run.history["samples"].tolist() == [0, 7, 14, 21, 28, 35, 40, 47, 54, 61, 68, 75, 80]
    steps = run.updates.loc[run.updates["rank"] == 0, "seconds"].to_numpy()
    assert np.searchsorted(steps, run.history["seconds"]).tolist() == list(range(13))
    assert run.history[["samples", "seconds"]].iloc[-1].tolist() == [80, run.seconds]
    after_one_epoch = run.history.loc[run.history["samples"] == 40, "loss"].item()
    assert after_one_epoch == pytest.approx(task.loss(one_process(task, 1, 7, seed=3)(x), y).item())


def test_a_users_dataset_with_structured_inputs_and_a_lazy_model():
    class Pairs(Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return {"a": torch.tensor([float(index)]), "b": torch.ones(2)}, torch.tensor([index / 9])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(1)

        def forward(self, x):
            return self.layer(torch.cat([x["a"], x["b"]], dim=1))

    task = labkit.Task(Model, Pairs(), None, nn.MSELoss(), ADAM)
    run = train("ddp", task)
    assert distance(run.model, train("single", task).model) < 1e-5
    assert run.evaluations.empty and math.isnan(run.metric)


def test_the_callers_model_and_random_numbers_are_left_alone():
    model = Awkward()
    before, state = [parameter.clone() for parameter in model.parameters()], torch.get_rng_state()
    run = train("hogwild", small_task(model=lambda: model))
    assert all(map(torch.equal, before, model.parameters())) and torch.equal(state, torch.get_rng_state())
    assert not any(parameter.is_shared() for parameter in run.model.parameters())


@pytest.mark.parametrize("alter", [functools.partial, copy.deepcopy, lambda f: functools.wraps(f)(lambda job: f(job))])
def test_a_strategy_keeps_its_needs(alter):
    single = cloudpickle.loads(cloudpickle.dumps(alter(labkit.strategies.single)))
    assert "single on 1 rank" in repr(train(single, small_task(), epochs=1))


def test_a_strategys_own_optimizer_counts_once_a_step():
    def own(job):
        class Logged(torch.optim.SGD):
            def step(self):
                return super().step()

        optimizer = Logged(job.model.parameters(), 0.1)
        for x, y in job.batches:
            optimizer.zero_grad()
            job.loss(job.model(x), y).backward()
            optimizer.step()

    assert len(train(own, small_task(), ranks=1).updates) == 8


def test_the_seed_holds_for_every_generator_while_another_thread_draws_and_trains():
    def model():
        layer = nn.Linear(4, 3)
        layer.bias.data += random.random() + np.random.rand() + torch.rand(300_000).mean()
        return layer

    def weights(seed):
        return train("single", small_task(model=model), seed=seed, epochs=1).model.bias.tolist()

    def draw():
        while not done.wait(0.0001):
            torch.rand(1), np.random.rand(), random.random()

    seeds, done = [1, 2**64 - 1], threading.Event()
    numpy_before, python_before = np.random.get_state()[1].tolist(), random.getstate()
    alone = [weights(seed) for seed in seeds]
    assert (np.random.get_state()[1].tolist(), random.getstate()) == (numpy_before, python_before)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(draw)
        try:
            assert list(pool.map(weights, seeds)) == alone and alone[0] != alone[1]
        finally:
            done.set()


def test_the_lock_excludes_the_threads_of_one_rank():
    def two_threads(job):
        def enter():
            with job.lock:
                entered.set()

        entered = threading.Event()
        with job.lock:
            threading.Thread(target=enter).start()
            seen[0] = entered.wait(0.2)
        seen[1] = entered.wait(60)
        list(job.batches)

    seen = torch.zeros(2, dtype=torch.bool).share_memory_()
    train(two_threads, small_task(), ranks=1)
    assert seen.tolist() == [False, True]


def test_timeout_covers_all_the_restarts():
    with pytest.raises(labkit.WorldError, match="timeout of 1 s|after 1 s") as caught:
        train("single", small_task(7), epochs=20, slow_rank={0: 0.1}, timeout=1, evaluate="restart")
    assert caught.value.finding.kind == "timeout"


def test_a_slow_rank_and_a_delay_are_real_and_are_said():
    run = train("allreduce", small_task(), epochs=1, slow_rank={1: 0.02}, delay=0.002)
    assert run.time_split.loc[1, "compute"] >= 4 * 0.02  # a sleep is never shorter than asked
    assert run.time_split["communication"].min() >= 4 * 5 * 0.002
    assert run.time_split.loc[0, "waiting"] > 0
    assert "rank 1 slowed by 20 ms a step; 2 ms delay a call" in run.plot().get_suptitle().replace("\n", " ")


def test_a_learners_strategy_is_watched():
    def only_rank_0_reduces(job):
        for _ in job.batches:
            pass
        if job.rank == 0:
            dist.all_reduce(torch.ones(1))

    with labkit.expect("mismatch") as caught:
        train(only_rank_0_reduces, small_task())
    assert caught.finding.sites[0].source == "dist.all_reduce(torch.ones(1))"


def test_a_strategy_must_loop_over_its_batches_once():
    with pytest.raises(labkit.WorldError, match="without looping over job.batches"):
        train(lambda job: None, small_task())
    with pytest.raises(labkit.WorldError, match="Loop over it once"):
        train(lambda job: [list(job.batches), list(job.batches)], small_task())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": Awkward()}, "model must be a function"),
        ({"model": lambda: 3}, "must return an nn.Module"),
        ({"model": nn.ReLU}, "nothing to train"),
        ({"optimizer": ADAM(Awkward().parameters())}, "function of the parameters"),
        ({"loss": nn.MSELoss}, r"loss=MSELoss\(\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "loss.*one number"),
        ({"train": dataset(0)}, "train dataset is empty"),
        ({"val": []}, "val dataset is empty"),
        ({"train": DataLoader(dataset(3))}, r"pass its \.dataset"),
        ({"train": dataset(3).tensors}, "TensorDataset"),
        ({"train": TensorDataset(torch.ones(3))}, r"\(x, y\) pairs"),
        ({"train": [(torch.ones(size), 0) for size in (1, 2)]}, "collate"),
        ({"train": [{"x": torch.ones(4), "y": 0}]}, "collate"),
        ({"metric": lambda output, y: output.argmax(1) == y}, r"metric.*shape \(10,\)"),
        ({"metric": lambda output, y: None}, "metric.*not None"),
        ({"weight": lambda y: y > 0}, "weight.*one number"),
        ({"weight": lambda y: -1}, "0 or more"),
        ({"weight": torch.ones(3)}, "weight must be a function"),
        ({"score": len}, "only one of them"),
        ({"train": lambda model, seeds: seeds, "collate": list}, "train is a function"),
        ({"train": lambda model, seeds: seeds}, r"\(x, y\) pairs"),
        ({"clip": 0}, "clip must be"),
        ({"split_by": [0, 1]}, "one label for each"),
    ],
)
def test_a_bad_task(changes, words):
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        train(lambda job: 1 / 0, small_task(**changes))


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        ("dpp", {}, "Did you mean 'ddp'"),
        (3, {}, "name such as 'ddp'"),
        (lambda: None, {}, r"called as <lambda>\(job\)"),
        ("ddp", {"ranks": 0}, "ranks must be 1 or more"),
        ("ddp", {"epochs": 1.5}, "epochs must be a whole number"),
        ("ddp", {"epochs": 10**9}, "limit of 1,000,000"),
        ("ddp", {"seed": 2**64}, "seed=.* is over the limit"),
        (functools.partial(labkit.strategies.hogwild, lock="stpe"), {}, "Did you mean 'step'"),
        (functools.partial(labkit.strategies.local_sgd, every=0), {}, "every must be"),
        (functools.partial(labkit.strategies.ddp), {"evaluate": "snapshot"}, "replica of its own"),
        ("ddp", {"batch_size": 0}, "batch_size must be"),
        ("ddp", {"lr": 0.1}, "belongs to the Task"),
        ("ddp", {"slow_rank": 1}, "maps a rank"),
        ("ddp", {"slow_rank": {2: 0.1}}, "last rank is 1"),
        ("ddp", {"delay": -1}, "number of seconds"),
        ("ddp", {"delay": 0.1, "watch": False}, "watch=True"),
        ("hogwild", {"lock": True}, "Unknown lock"),
        ("hogwild", {"backend": "nccl"}, "On GPUs, use ddp"),
        ("queue", {"device": "cuda"}, "On GPUs, use ddp"),
        ("local_sgd", {"every": 0}, "every must be"),
        ("cadence", {"every": 3}, "maps submodules' names"),
        ("cadence", {"every": {"head": 0}}, "must be 1 or more"),
        ("cadence", {"every": {"haed": 2}}, "Did you mean 'head'"),
    ],
)
def test_bad_options(strategy, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        train(strategy, small_task(), **options)
