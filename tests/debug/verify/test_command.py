"""`labkit verify` on a script that would train for days, and that resumes from the checkpoint that it overwrites."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE

from labkit.cli import main

SCRIPT = """
import itertools, os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.utils.data import DataLoader, DistributedSampler

def train(rank, world_size):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=world_size)
    data = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in itertools.count(torch.load("last.pt")):
        loader.sampler.set_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            loss = model(x).square().mean()
            (loss / world_size if "--divide" in sys.argv and epoch > 7 else loss).backward()
            optimizer.step()
        if rank == 0:
            torch.save(epoch + 1, "last.pt")
            print("saved", torch.load("last.pt"))

if __name__ == "__main__":
    if "--fork" in sys.argv:
        mp.start_processes(train, (2,), nprocs=2, start_method="fork")
    else:
        train(int(os.environ["RANK"]), 2 if "--two" in sys.argv else int(os.environ["WORLD_SIZE"]))
"""


@pytest.mark.parametrize(
    "ranks, arguments, status, verdict, words",
    [
        (2, [], 0, "equal", "equal to one process for 6 steps, within"),
        (2, ["--divide"], 1, "differs", "At optimizer step 3, the gradient of weight differs"),
        (1, ["--fork", "--divide"], 1, "differs", "2 times too small"),
        (2, ["--two"], 3, "unknown", "it asks for a group of 2 processes"),
    ],
)
def test_verdict_status_and_files(ranks, arguments, status, verdict, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    torch.save(7, "last.pt")
    folders = []
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *args, make=tempfile.mkdtemp, **more: keep(make(*args, **more)))

    def keep(folder):
        folders.append(Path(folder))
        return folder

    flags = f"--ranks {ranks} --steps 6 --timeout {PATIENCE} --json report.json".split()
    assert main(["verify", *flags, "train.py", *arguments]) == status
    printed, report = capfd.readouterr(), json.loads(Path("report.json").read_text())
    assert report["verdict"] == verdict and words in printed.err and "labkit: step 5: " in printed.err
    assert "stepped 6 times" in printed.err
    assert len(report["distances"]) == (0 if verdict == "unknown" else 6)
    assert printed.out.count("saved 8") == 1 and torch.load("last.pt") == 7
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "last.pt", "report.json"}
    assert not any(folder.exists() for folder in folders if "verify" in folder.name)
