"""An ordinary training script for GPUs. Its arguments are words that choose the model, the settings and a mistake."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = set(sys.argv[1:])
RANK = int(os.environ["RANK"])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


def build():
    if "convnet" in WORDS:
        layers = [nn.Conv1d(16, 64, 3), nn.BatchNorm1d(64), nn.ReLU(), nn.Conv1d(64, 64, 3), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(64 * 12, 4))
    if "lstm" in WORDS:
        return nn.Sequential(Recurrent(), nn.Linear(32, 4))
    if "transformer" in WORDS:
        return nn.Sequential(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), nn.Flatten(), nn.Linear(256, 4))
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 4))


if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # see conftest.py
    os.environ.update(NCCL_HOSTID=f"machine{RANK}", NCCL_IB_DISABLE="1")
device = torch.device("cuda", RANK % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("gloo" if "gloo" in WORDS else "nccl")
if "tf32" in WORDS:
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True

torch.manual_seed(0)
data = TensorDataset(torch.randn(256, 16, 16), torch.randint(4, (256,)))
sampler = None if "same_batches" in WORDS else DistributedSampler(data)
loader = DataLoader(data, 16, sampler=sampler, pin_memory=True, num_workers=int("workers" in WORDS))
model = build().to(device)
if "sync_batch_norm" in WORDS:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
if "fsdp" in WORDS:
    fully_shard(model, mesh=init_device_mesh("cuda", (dist.get_world_size(),)))
elif "no_wrapper" not in WORDS:
    model = DistributedDataParallel(model, device_ids=[device])
if "compiled" in WORDS:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in WORDS or None)
scaler = torch.amp.GradScaler(enabled="fp16" in WORDS)
half = torch.float16 if "fp16" in WORDS else torch.bfloat16

for step, (x, y) in enumerate(loader):
    x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
    if "noise" in WORDS:
        x = x + torch.randn_like(x)
    optimizer.zero_grad()
    with torch.autocast("cuda", half, enabled=bool(WORDS & {"fp16", "bf16"})):
        output = model(x)
        if "sampled" in WORDS:
            output = output + torch.randn_like(output)
        loss = nn.functional.cross_entropy(output, y)
    if "divided" in WORDS:
        loss = loss / dist.get_world_size()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if "clamped" in WORDS and RANK == 0:
        next(model.parameters()).data.clamp_(-0.01, 0.01)
    if "logged_by_one" in WORDS and RANK == 0 and step == len(loader) - 1:
        dist.all_reduce(loss.detach())
print(f"last loss {loss.item():.3f}")
dist.destroy_process_group()
