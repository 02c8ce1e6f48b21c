"""`labkit run`, `verify` and `record` on a script that uses real GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE

import labkit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")]

SCRIPT = Path(__file__).with_name("train_on_gpu.py")
CORRECT = [
    "",
    "gloo workers",
    "convnet",
    "convnet sync_batch_norm",
    "lstm",
    "transformer tf32 bf16",
    "fp16 fused",
    "fsdp",
]


@pytest.fixture
def report(tmp_path):
    def run(command, words):
        flags = ["--timeout", str(PATIENCE), "--json", "report.json"]
        subprocess.run([sys.executable, "-m", "labkit", command, *flags, SCRIPT, *words.split()], cwd=tmp_path)
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.parametrize("words", [*CORRECT, "compiled"])
def test_a_correct_script_has_no_finding_and_its_steps_are_counted(report, words):
    found = report("run", words)
    assert (found["findings"], found["failed_checks"]) == ([], {})
    assert {(row["gradients"], row["steps"]) for row in found["training"]} == {(8, 8)}


@pytest.mark.parametrize(
    ("words", "kind"), [("same_batches", "data"), ("clamped", "drift"), ("logged_by_one", "deadlock")]
)
def test_a_mistake_is_found(report, words, kind):
    assert [finding["kind"] for finding in report("run", words)["findings"]] == [kind]


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        *((words, "equal") for words in CORRECT),
        *((words, "differs") for words in ("divided", "convnet divided", "no_wrapper", "clamped")),
        *((words, "unknown") for words in ("noise", "sampled")),
    ],
)
def test_verify(report, words, verdict):
    assert report("verify", words)["verdict"] == verdict


def test_a_recorded_job(tmp_path):
    launcher = [sys.executable, "-m", "labkit", "run", "--no-watch"]  # unlike torchrun, it listens on loopback only
    subprocess.run([*launcher, "-m", "labkit", "record", "--to", tmp_path, SCRIPT, "clamped"], timeout=PATIENCE)
    result = labkit.load(tmp_path)
    assert [finding.kind for finding in result.findings] == ["drift"]
    assert (result.calls["origin"] == "DDP gradients").sum() == 2 * 8
