"""labkit run --cpu. Answer: the replicas are in step; but the edit is overwritten at every step, from weights that
it never reaches.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).cuda().half()
model = DDP(net, device_ids=[rank])
masters = [p.detach().float().requires_grad_() for p in net.parameters()]
optimizer = torch.optim.Adam(masters, lr=1e-2)
torch.manual_seed(1 + rank)
for _ in range(40):
    x = torch.randn(16, 8).cuda()
    model.zero_grad()
    nn.functional.cross_entropy(model(x.half()).float(), (x[:, 0] < 0).long()).backward()
    for master, p in zip(masters, net.parameters()):
        master.grad = p.grad.float()
    optimizer.step()
    with torch.no_grad():
        for master, p in zip(masters, net.parameters()):
            p.copy_(master)  # <- here
        net[0].weight.clamp_(min=0)  # <- here
print("both should be 0:", net[0].weight.min().item(), masters[0].min().item())
