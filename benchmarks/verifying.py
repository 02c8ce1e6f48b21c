"""What `labkit verify` costs: its time over `labkit run`'s, and its memory and disk against the steps."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from timing import Row

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
steps, layers, width, rows = map(int, sys.argv[1:])
dist.init_process_group("gloo")
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(layers)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
data = torch.randn(10 * rows * 2, width)
loader = DataLoader(data, rows, sampler=DistributedSampler(data))
for step in range(steps):
    if step % len(loader) == 0:
        loader.sampler.set_epoch(step)
        batches = iter(loader)
    x = next(batches)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x).backward()
    optimizer.step()
dist.destroy_process_group()
"""
# The layers, their width, and the rows of each rank's batch.
SMALL = 4, 1024, 256  # 4 million parameters
LARGE = 24, 2048, 32  # 101 million


class Cost(NamedTuple):
    seconds: float
    memory: int  # the peak over all the processes, in bytes
    disk: int  # the peak in the temporary folder


def cost(command: str, steps: int, model: tuple[int, ...]) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        flags = ["--steps", str(steps)] if command == "verify" else []
        words = [sys.executable, "-m", "labkit", command, *flags, "train.py", *map(str, (steps, *model))]
        with open(f"{folder}/output", "w") as output:
            start = time.perf_counter()
            process = psutil.Popen(words, cwd=folder, env=os.environ | {"TMPDIR": folder}, stderr=output)
        memory = disk = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):  # processes and files come and go
                memory = max(memory, sum(map(_memory_of, [process, *process.children(recursive=True)])))
                disk = max(disk, sum(path.stat().st_size for path in Path(folder).glob("labkit-verify-*/*")))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start
        printed = Path(folder, "output").read_text()
    if process.returncode or (command == "verify" and "equal to one process for" not in printed):
        raise RuntimeError(f"labkit {command} failed:\n{printed}")
    return Cost(seconds, memory, disk)


def _memory_of(process: psutil.Process) -> int:
    """Pages that several processes share count for each, so this errs on the high side."""
    return process.memory_info().rss


def measure(small: tuple[int, ...] = SMALL, large: tuple[int, ...] = LARGE, steps: int = 50) -> list[Row]:
    run, short, long = cost("run", steps, small), cost("verify", steps, small), cost("verify", 4 * steps, small)
    large_run, large_verify = (cost(command, steps // 5, large) for command in ("run", "verify"))
    return [
        (f"labkit verify over labkit run, {steps} steps of a small model", short.seconds / run.seconds, "<= 5"),
        (f"the same, {steps // 5} steps of 100 million parameters", large_verify.seconds / large_run.seconds, "<= 5"),
        ("GB of memory to verify 100 million parameters", large_verify.memory / 1e9, "<= 12"),
        (f"verify's memory for {4 * steps} steps over that for {steps}", long.memory / short.memory, "<= 1.1"),
        (f"verify's disk for {4 * steps} steps over that for {steps}", long.disk / short.disk, "<= 1.25"),
    ]
