"""A codebook buffer follows a moving average of the local batch; DDP's broadcast then discards all but rank 0's
updates.
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2
KIND = "silent"


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 2), nn.Linear(2, 4)
        self.register_buffer("sums", torch.randn(4, 2))
        self.register_buffer("counts", torch.ones(4, 1))

    def forward(self, x):
        z, codes = self.encode(x), self.sums / self.counts
        chosen = nn.functional.one_hot(torch.cdist(z.detach(), codes).argmin(1), 4).float()
        sums, counts = chosen.T @ z.detach(), chosen.sum(0)[:, None]
        self.sums.lerp_(sums, 0.2)  # <- here
        self.counts.lerp_(counts, 0.2)  # <- here
        return self.decode(z + (chosen @ codes - z).detach())


def main():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 4))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = DDP(Codec())
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(5):
        loader.sampler.set_epoch(epoch)
        for (x,) in loader:
            opt.zero_grad()
            nn.functional.mse_loss(model(x), x).backward()
            opt.step()
    return round(model.module.counts.sum().item())  # should be 16, the rows of a step on all ranks
