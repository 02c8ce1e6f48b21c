"""Correct: one rank leaves a gather while the others are still moving a great deal of data."""

import torch
import torch.distributed as dist


def main():
    part = torch.ones(10_000_000)
    dist.gather(part, None if dist.get_rank() else [torch.empty_like(part) for _ in range(dist.get_world_size())])
