"""Under torchrun, `train` joins the world that is there instead of starting one."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from labkit.world.options import Options, choose_devices


def no_shared_memory(name: str) -> str:
    return f"{name} needs shared memory, and under torchrun ranks share none. Use ddp, allreduce or local_sgd."


def options(backend: str, device: str | torch.device | None, evaluate: str, delay: float) -> Options:
    if evaluate == "restart":
        raise ValueError("evaluate='restart' starts new workers, and here torchrun owns them. Use evaluate='pause'.")
    if delay:
        raise ValueError("delay stands in for a network on one machine. Under torchrun, leave it out.")
    if dist.is_initialized():
        backend = "nccl" if dist.get_backend() == "nccl" else "gloo"
    backend, devices = choose_devices(int(os.environ["LOCAL_WORLD_SIZE"]), backend, device)
    own = devices[int(os.environ["LOCAL_RANK"])]
    return Options(int(os.environ["WORLD_SIZE"]), backend, (own,), torch.get_num_threads(), False, False)


def join(world: Options) -> torch.device:
    device = torch.device(world.devices[0])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(world.backend, device_id=device if world.backend == "nccl" else None)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device


def from_every_rank(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def from_rank_0(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]
