"""Balance a pole on a cart, with the dynamics of Barto, Sutton and Anderson (1983), by actor and critic."""

import functools
import math

import numpy as np
import torch
from torch import nn

from labkit.training.task import Task
from labkit.world.options import whole_number

_LONGEST = 200  # steps in an episode, each with a reward of 1
_DISCOUNT = 0.98
_SCORED_EPISODES = list(range(32))


def cartpole(*, hidden: int = 32, lr: float = 0.02) -> Task:
    """Reinforcement learning, with the submodules `policy` and `value`. The metric is the mean return, at most 200.

    A row is one whole episode, played by the current policy. So `batch_size` is the number of episodes in a step.
    """
    return Task(
        model=functools.partial(_Agent, whole_number("hidden", hidden)),
        train=_play,
        val=None,
        loss=_loss,
        optimizer=functools.partial(torch.optim.Adam, lr=lr),
        score=_mean_return,
        name="cart and pole",
    )


class _Agent(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.policy = _network(hidden)  # the log odds of pushing to the right
        self.value = _network(hidden)  # the return that is still to come

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.policy(states), self.value(states)


def _network(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 1), nn.Flatten(-2))


def _play(model: _Agent, seeds: list[int]) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """The states, and the actions and whether the pole was still up, by episode and step.

    An episode's luck comes from its own seed, so it is the same whichever rank plays it.
    """
    luck = np.array([np.random.default_rng(seed).random(4 + _LONGEST) for seed in seeds]).T
    weights = next(model.parameters())
    state = 0.1 * luck[:4] - 0.05
    is_up = np.ones(len(seeds), bool)
    steps = []
    for chance in luck[4:]:
        seen = torch.from_numpy(state.T).to(weights)
        goes_right = chance < model.policy(seen).sigmoid().cpu().numpy()
        steps.append((state.T, goes_right, is_up))
        state = _advance(state, np.where(goes_right, 10.0, -10.0)) * is_up  # an episode that is over stays at zero
        is_up = is_up & (abs(state[0]) < 2.4) & (abs(state[2]) < math.radians(12))
        if not is_up.any():
            break
    states, actions, alive = (torch.from_numpy(np.stack(column, axis=1)).to(weights) for column in zip(*steps))
    return states, (actions, alive)


def _advance(state: np.ndarray, force: np.ndarray) -> np.ndarray:
    """0.02 s later, for a cart of 1 kg with a pole of 0.1 kg and 1 m."""
    _, speed, angle, spin = state
    sin, cos = np.sin(angle), np.cos(angle)
    push = (force + 0.05 * spin**2 * sin) / 1.1
    angular_acceleration = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
    acceleration = push - 0.05 * angular_acceleration * cos / 1.1
    return state + 0.02 * np.array([speed, acceleration, spin, angular_acceleration])


def _loss(output: tuple[torch.Tensor, torch.Tensor], y: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """The policy gradient and the critic's squared error, summed over each episode, as a mean over the episodes."""
    log_odds, values = output
    actions, alive = y
    steps_left = alive.flip(1).cumsum(1).flip(1)
    # An episode that was cut off with the pole still up counts as going on for ever.
    returns = torch.where(steps_left[:, :1] == _LONGEST, 1, 1 - _DISCOUNT**steps_left)
    advantages = returns - values
    surprise = nn.functional.binary_cross_entropy_with_logits(log_odds, actions, reduction="none")
    return ((surprise * advantages.detach() + advantages**2) * alive).sum(1).mean()


def _mean_return(model: nn.Module) -> torch.Tensor:
    _, (_, alive) = _play(model, _SCORED_EPISODES)  # type: ignore[arg-type]
    return alive.sum(1).mean()
