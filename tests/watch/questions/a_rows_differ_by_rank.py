"""labkit run. Answer: each rank sends its own number of rows, so the calls cannot pair; use sparse=True, or
exchange the ids.
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
users = nn.Embedding(10_000, 8)
optimizer = torch.optim.SGD(users.parameters(), lr=0.1)
torch.manual_seed(1 + dist.get_rank())
for _ in range(20):
    ids = torch.randint(100, (64,))
    optimizer.zero_grad()
    (users(ids).sum(1) - 1).square().mean().backward()
    touched = ids.unique()
    rows = users.weight.grad[touched]
    dist.all_reduce(rows)  # <- here
    users.weight.grad[touched] = rows / dist.get_world_size()
    optimizer.step()
