"""Under tensor parallelism, the list that counts a replicated norm once is also the list that is clipped, so its
copies part.
"""

import torch
import torch.distributed as dist
from torch import nn

RANKS = 2
KIND = "drift"


def summed(tensor):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


def main():
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    block = nn.ModuleDict({"norm": nn.LayerNorm(8)})
    block.up = nn.Parameter((torch.randn(16, 8) / 3).chunk(world, 0)[rank].clone())
    block.down = nn.Parameter((torch.randn(8, 16) / 4).chunk(world, 1)[rank].clone())
    opt = torch.optim.SGD(block.parameters(), lr=0.1)
    for _ in range(20):
        x = torch.randn(16, 8)
        opt.zero_grad()
        hidden = block.norm(x)
        hidden.register_hook(summed)
        part = (hidden @ block.up.T).tanh() @ block.down.T
        nn.functional.mse_loss(summed(part) + part - part.detach(), x).backward()
        counted = [block.up, block.down, *(block.norm.parameters() if rank == 0 else [])]
        length = summed(sum(p.grad.pow(2).sum() for p in counted)).sqrt()
        for p in counted:  # <- here
            p.grad.mul_((0.25 / length).clamp(max=1))  # <- here
        opt.step()  # <- here
    return round(block.norm.weight.sum().item(), 4)  # should be equal on all ranks
