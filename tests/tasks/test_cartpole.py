"""Tasks that draw their batches from the model, and are scored by a function of it."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from oracle import SGD, distance, train
from torch import nn

import labkit
from labkit.tasks._cartpole import _advance


def test_the_dynamics_are_those_of_the_equations_of_motion():
    state, force = np.array([0.3, -0.5, 0.1, 0.8]), 10.0
    _, _, angle, spin = state
    cart, pole, half = 1.0, 0.1, 0.5
    coupling = pole * half * math.cos(angle)
    masses = [[cart + pole, coupling], [coupling, 4 / 3 * pole * half**2]]
    forces = [force + pole * half * spin**2 * math.sin(angle), pole * 9.8 * half * math.sin(angle)]
    assert (_advance(state, force) - state)[[1, 3]] / 0.02 == pytest.approx(np.linalg.solve(masses, forces))


def test_it_learns_to_balance():
    run = labkit.train("cadence", labkit.tasks.cartpole(), every={"policy": 3}, epochs=4, batch_size=32, progress=False)
    assert run.history["metric"].iloc[0] < 40 and run.metric > 100 and not run.diverged and not run.findings
    assert run.samples == 4096 and run.plot().axes[0].get_ylabel() == "metric"


def test_ranks_play_the_episodes_that_one_process_would():
    task = dataclasses.replace(labkit.tasks.cartpole(), epoch_rows=20, optimizer=functools.partial(SGD, lr=0.002))
    alone = train("single", task)
    assert distance(train("ddp", task, ranks=3).model, alone.model) < 1e-5
    with pytest.raises(ValueError, match="draws its batches"):
        train("fsdp", task)


def test_a_stream_sees_the_current_weights_and_patience_follows_the_score():
    def draw(model, seeds):
        return torch.zeros(len(seeds), 1), model.bias.expand(len(seeds), 1) + 1  # the target keeps one step ahead

    def model():
        layer = nn.Linear(1, 1)
        nn.init.zeros_(layer.bias)
        return layer

    def score(model):
        return -(model.bias - 0.4).abs()

    task = labkit.Task(model, draw, None, nn.L1Loss(), SGD, score=score, epoch_rows=14)
    run = train("ddp", task, epochs=50, evaluate="pause", patience=2)
    assert run.best_epoch == 2 and run.metric == pytest.approx(0, abs=1e-6) and run.samples == 4 * 14
    assert math.isnan(run.val_loss) and task.batch(3)[1].tolist() == [[1]] * 3
