"""Train a Task with a strategy on real ranks, measure it, and compare strategies.

In the caller, a checked `plan` goes to `launch`. In each rank the strategy gets a `job`, which hands out the `task`'s
batches, follows one of the `policies` and fills a `report`. The reports become a `run`, and runs a `comparison`.
"""

from labkit.common.frames import Role, declare

declare(__file__, Role.COPIER)
