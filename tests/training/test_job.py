"""Users' own strategies are measured truly."""

import copy
import dataclasses
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from oracle import ADAM, distance, one_process, small_task, train
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import labkit
from labkit.training.worker import CHECKED_STEPS
from labkit.watch.recorder import current_recorder


def test_logs_values_and_calls():
    def logs(job):
        for _ in job.batches:
            job.log(twice=torch.tensor(2.0 * job.step))
            if job.step == 3:
                job.log(own=job.rank)
                dist.all_reduce(torch.ones(5))
        return job.rank or (step for step in range(3))

    with pytest.warns(RuntimeWarning, match="cannot leave its rank"):
        run = train(logs, small_task(), evaluate="pause", patience=5)
    assert run.values == [None, 1] and run.logs.columns.tolist() == ["rank", "step", "twice", "own"]
    assert run.logs["twice"].tolist() == [2.0 * (row // 2 + 1) for row in range(16)]
    assert run.logs.dropna().to_numpy().tolist() == [[0, 3, 6, 0], [1, 3, 6, 1]]
    assert run.calls["op"].tolist() == ["all_reduce"] * 2 and run.bytes == 20
    assert {"twice", "own"} <= {axes.get_title(loc="left") for axes in run.plot().axes}


def test_replicas_that_end_apart():
    def never_averages(job):
        labkit.strategies.single(job)
        return parameters_to_vector(job.model.parameters()).detach()

    with pytest.warns(RuntimeWarning, match="replicas of never_averages"):
        run = train(never_averages, small_task())
    (finding,) = run.findings
    assert finding.kind == "drift" and f"{(run.values[0] - run.values[1]).abs().max():.2g} apart" in finding.summary
    assert "never_averages" in finding.sites[0].source and "frozen.weight" not in finding.parameters
    assert not train(never_averages, small_task(), ignore=["drift"]).findings


def test_a_parameter_server():
    def server(job):
        parameters = list(job.model.parameters())
        optimizer, flat = job.optimizer(parameters), parameters_to_vector(parameters).detach()
        read, staleness, rows = {1: 0, 2: 0}, [], 0
        for x, y in job.batches:
            if job.rank:
                grads = torch.autograd.grad(nn.functional.cross_entropy(job.model(x), y), parameters)
                dist.send(parameters_to_vector(grads), 0)
                dist.recv(flat, 0)
                vector_to_parameters(flat.clone(), parameters)
                rows += len(y)
                continue
            for _ in read:
                worker = dist.recv(flat)
                for parameter, grad in zip(parameters, flat.split([12, 3])):
                    parameter.grad = grad.view_as(parameter).clone()
                optimizer.step()
                staleness.append(len(staleness) - read[worker])
                read[worker] = len(staleness)
                dist.send(parameters_to_vector(parameters).detach(), worker)
        return rows or staleness

    run = train(server, small_task(24, model=lambda: nn.Linear(4, 3)), ranks=3, batch_size=6)
    assert run.updates["staleness"].tolist() == run.values[0] and max(run.values[0]) > 0
    assert run.samples == sum(run.values[1:]) == 32 == run.history["samples"].iloc[-1] and not run.findings
    assert run.bytes == 16 * 60


def test_a_sharded_model_has_the_curve_and_evaluations_of_one_process():
    def sharded(job):
        from torch.distributed.fsdp import fully_shard

        optimizer = job.optimizer(fully_shard(job.model).parameters())
        for x, y in job.batches:
            optimizer.zero_grad()
            job.loss(job.model(x), y).backward()
            optimizer.step()

    task = small_task(optimizer=ADAM)
    run, alone = (train(strategy, task, evaluate="one_worker", patience=3) for strategy in (sharded, "single"))
    assert run.history["loss"].tolist() == pytest.approx(alone.history["loss"].tolist(), abs=1e-5)
    assert run.evaluations["loss"].tolist() == pytest.approx(alone.evaluations["loss"].tolist(), abs=1e-5)
    assert distance(run.model, alone.model) < 1e-5 and not run.findings


def test_shards_of_different_layers_that_meet_are_named():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            return self.right(x) if dist.is_initialized() and dist.get_rank() else self.left(x)

    with pytest.warns(RuntimeWarning, match="different"):
        assert [finding.kind for finding in train("fsdp", small_task(model=Experts)).findings] == ["gradient"]


def test_training_a_copy_gives_a_curve_only_if_the_strategy_says_where_it_is():
    def on_a_copy(job, tells):
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(job.model))
        optimizer = job.optimizer(model.parameters())
        if tells:
            job.gather_with(model.module.state_dict)
        for x, y in job.batches:
            optimizer.zero_grad()
            job.loss(model(x), y).backward()
            optimizer.step()

    with pytest.warns(RuntimeWarning, match="gather_with"):
        assert len(train(on_a_copy, small_task(), tells=False).history) == 2
    run = train(on_a_copy, small_task(), tells=True, evaluate="pause")
    assert distance(run.model, one_process(small_task(), 2, 7)) < 1e-5 and run.history["loss"].nunique() == 9
    assert run.evaluations["loss"].iloc[-1] == pytest.approx(run.val_loss)


def test_a_schedule_that_cannot_be_followed_is_not_passed_over():
    def own(job):
        optimizer = torch.optim.SGD(job.model.parameters(), 0.1)
        for x, y in job.batches:
            optimizer.zero_grad()
            job.loss(job.model(x), y).backward()
            optimizer.step()

    with pytest.warns(RuntimeWarning, match="clip and schedule were not used"):
        train(own, small_task(clip=1.0), ranks=1)
    with pytest.raises(labkit.WorldError, match="takes no metric"):
        train("single", dataclasses.replace(small_task(), schedule=torch.optim.lr_scheduler.ReduceLROnPlateau))


def with_a_closure(job):
    optimizer = job.optimizer(job.model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        optimizer.step(lambda x=x, y=y: job.loss(job.model(x), y).backward())


def with_a_scaler(job):
    optimizer, scaler = job.optimizer(job.model.parameters()), torch.amp.GradScaler("cpu")
    for x, y in job.batches:
        optimizer.zero_grad()
        scaler.scale(job.loss(job.model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("strategy", [with_a_closure, with_a_scaler])
@pytest.mark.parametrize("fused", [False, True])
def test_the_true_gradients_are_clipped_however_the_step_is_taken(strategy, fused):
    task = small_task(clip=0.1, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, fused=fused))
    assert distance(train(strategy, task, ranks=1).model, one_process(task, 2, 7)) < 1e-5


@pytest.mark.parametrize("copies", [False, True])
def test_a_strategy_that_looks_ahead_is_stopped(copies):
    def looks_ahead(job):
        batches = itertools.chain(((x, y.clone() if copies else y) for x, y in job.batches), [None])
        for (x, y), _ in itertools.pairwise(batches):
            job.loss(job.model(x), y).backward()

    with pytest.raises(labkit.WorldError, match="use each before you take the next"):
        train(looks_ahead, small_task(), ranks=1)


def test_each_row_counts_once_whichever_part_of_the_model_it_trains_and_however_often():
    def parts(job):
        earlier, weights = [], []
        for x, y in job.batches:
            if job.step == 1:
                earlier = x, y
                weights.append(job.loss(job.model(x), y) / nn.functional.cross_entropy(job.model(x), y))
            elif job.step < 8:  # the last batch of one row is left out
                (job.model.head if job.step % 3 else job.model.first)(x).sum().backward()
        x, y = earlier
        weights.append(job.loss(job.model(x), y) / nn.functional.cross_entropy(job.model(x), y))
        return [weight.item() for weight in weights]

    run = train(parts, small_task())
    assert run.samples == 43 and sum(run.values, []) == pytest.approx([8 / 7, 8 / 7, 6 / 7, 6 / 7])


def test_the_checks_rest_after_the_first_steps_and_a_late_hang_is_still_diagnosed():
    def hangs_late(job):
        for _ in job.batches:
            if job.step == 8 and job.rank == 0:
                dist.recv(torch.ones(1), 1)
            elif job.step == 8:
                dist.recv(torch.ones(1), 0)

    def examined(job):
        return [current_recorder().checks.examines(job.step) for _ in job.batches]

    assert train(examined, small_task()).values == [[True] * CHECKED_STEPS + [False] * (8 - CHECKED_STEPS)] * 2
    with labkit.expect("deadlock"):
        train(hangs_late, small_task())


def test_what_a_process_pays_at_its_first_step_is_paid_before_the_clock_starts():
    paid = []

    class Lazy(nn.Linear):
        def forward(self, x):
            if self.training and not paid:
                paid.append(time.monotonic())
            return super().forward(x)

    def began(job):
        now = time.monotonic()
        labkit.strategies.single(job)
        return paid[0] < now

    assert train(began, small_task(model=lambda: Lazy(4, 3)), ranks=1).values == [True]


def masked_task(generator):
    def collate(rows):
        return (x := torch.stack(rows)), x.masked_fill(torch.rand(x.shape, generator=generator) > 0.4, -100)

    return labkit.Task(
        lambda: nn.Embedding(20, 20),
        list(torch.arange(48 * 16).view(48, 16) % 20),
        None,
        lambda output, y: nn.functional.cross_entropy(output.flatten(0, 1), y.flatten()),
        ADAM,
        collate=collate,
        weight=lambda y: (y != -100).sum(),
    )


def test_tokens_that_are_masked_at_random_are_weighed_as_they_fall():
    task = masked_task(None)

    def weights(job):
        ratios = ((y, job.loss(job.model(x), y) / task.loss(job.model(x), y)) for x, y in job.batches)
        return torch.tensor([(task.weight(y), ratio.item()) for y, ratio in ratios])

    tokens, used = torch.stack(train(weights, task, ranks=3, batch_size=12).values).unbind(2)
    torch.testing.assert_close(used, 3 * tokens / tokens.sum(0))
    assert len(tokens.unique()) > 3


def test_masks_that_the_ranks_cannot_foresee_are_refused():
    with pytest.raises(ValueError, match="draw from the default generators"):
        train("ddp", masked_task(torch.Generator().manual_seed(0)))


def test_random_masks_are_the_same_at_each_scoring():
    task = masked_task(None)
    task = dataclasses.replace(task, val=task.train, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.0))
    run = train("ddp", task, epochs=3, evaluate="pause")
    assert set(run.evaluations["loss"]) == {run.val_loss}
