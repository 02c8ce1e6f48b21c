"""What `labkit record` adds to a DDP step, and how long `labkit report` takes on 1,024 ranks."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import Row, rows_for, timed

from labkit.debug.recorded.files import capacity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from recorded import LOOPBACK, generate, loopback_store

# Long enough to take in a few of the states that a rank writes.
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
steps, x = int(sys.argv[1]), torch.randn(int(sys.argv[2]), 64)
for step in range(-10, steps):
    if step == 0:
        start = time.perf_counter()
    optimizer.zero_grad()
    model(x).pow(2).mean().backward()
    optimizer.step()
print((time.perf_counter() - start) / steps, flush=True)
os._exit(0)  # plain torch sometimes aborts while it shuts down
"""


def seconds_per_step(folder: str, recorded: bool, steps: int, rows: int) -> float:
    """On two ranks with torchrun's variables."""
    store = loopback_store()
    environ = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    environ |= {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}  # see watching.py
    record = ["-m", "labkit", "record", "--to", f"{folder}/record"] if recorded else []
    command = [sys.executable, *record, f"{folder}/train.py", str(steps), str(rows)]
    ranks = [subprocess.Popen(command, env=environ | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    printed = [rank.communicate()[0] for rank in ranks]
    return float(printed[0])


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        rows = rows_for(0.005, lambda rows: seconds_per_step(folder, False, 600, rows))
        pairs = [[seconds_per_step(folder, recorded, 600, rows) for recorded in (False, True)] for _ in range(7)]
        generate(Path(folder), ranks=1024, calls=capacity(1024), absent=700)
        command = [sys.executable, "-m", "labkit", "report", folder]
        reports: list[str] = []
        seconds = timed(lambda: reports.append(subprocess.run(command, capture_output=True, text=True).stdout))()
    if "wait for rank 700" not in reports[0]:
        raise RuntimeError(f"The report is wrong:\n{reports[0]}")
    base = statistics.median(plain for plain, _ in pairs)
    ratio = statistics.median(recorded / plain for plain, recorded in pairs)
    return [
        (f"a recorded DDP step over a plain one ({base * 1e3:.1f} ms)", ratio, "<= 1.10"),
        ("seconds for labkit report on 1,024 killed ranks with full records", seconds, "<= 10"),
    ]
