"""The built-in strategies. Each is a plain function of one Job, and repeats the loop so that it reads on its own."""

from labkit.common.frames import Role, declare
from labkit.strategies.allreduce import allreduce
from labkit.strategies.cadence import cadence
from labkit.strategies.ddp import ddp
from labkit.strategies.fsdp import fsdp
from labkit.strategies.hogwild import hogwild
from labkit.strategies.local_sgd import local_sgd
from labkit.strategies.queue import queue
from labkit.strategies.shared_grads import shared_grads
from labkit.strategies.single import single
from labkit.strategies.zero import zero

__all__ = ["allreduce", "cadence", "ddp", "fsdp", "hogwild", "local_sgd", "queue", "shared_grads", "single", "zero"]

declare(__file__, Role.EXAMPLE)
