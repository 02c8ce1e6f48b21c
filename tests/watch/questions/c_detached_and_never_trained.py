"""labkit run. Answer: find_unused_parameters hides that the last detach cuts off `project` and `refine`; only
`head` trains.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


class Recycler(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8).requires_grad_(False)
        self.project, self.refine, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        state = self.project(self.encoder(x))
        for _ in range(3):
            state = checkpoint(self.refine, state, use_reentrant=False).detach()  # <- here
        return self.head(state)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DDP(Recycler(), find_unused_parameters=True)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(30):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()  # <- here
    optimizer.step()  # <- here
