"""Actors queue log-probabilities that still have a graph; the queue's thread drops them, and the learner waits for
ever.
"""

import torch
import torch.multiprocessing as mp
from torch import nn

RANKS = 2
KIND = "deadlock"
SCRIPT = True


def act(rank, policy, rollouts, done):
    torch.manual_seed(rank)
    for _ in range(5):
        states = torch.randn(16, 4)
        choice = torch.distributions.Categorical(logits=policy(states))
        actions = choice.sample()
        rewards = (actions == (states[:, 0] > 0)).float()
        rollouts.put((states, actions, rewards, choice.log_prob(actions)))  # <- here
    done.wait()


if __name__ == "__main__":
    context = mp.get_context("spawn")
    policy, rollouts, done = nn.Linear(4, 2).share_memory(), context.Queue(), context.Event()
    actors = [context.Process(target=act, args=(rank, policy, rollouts, done)) for rank in range(RANKS)]
    for actor in actors:
        actor.start()
    opt = torch.optim.SGD(policy.parameters(), lr=0.1)
    for update in range(5 * RANKS):
        states, actions, rewards, old = rollouts.get()  # <- here
        new = torch.distributions.Categorical(logits=policy(states)).log_prob(actions)
        opt.zero_grad()
        (-(new - old).exp() * (rewards - 0.5)).mean().backward()
        opt.step()
    done.set()
    for actor in actors:
        actor.join()
    print("updates", update + 1)  # should be 10
