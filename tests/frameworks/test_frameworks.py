"""labkit under the real accelerate, Lightning and transformers. `make test-frameworks` installs them and runs this."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE, healthy, ship_by_value

ship_by_value(__name__)

PROGRAMS = Path(__file__).with_name("programs")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture
def labkit_run(tmp_path):
    """What the script printed, and the findings."""

    def run(flags, program, *arguments):
        command = [sys.executable, "-m", "labkit", "run", "--json", "found.json", *flags.split(), PROGRAMS / program]
        done = subprocess.run([*command, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, timeout=3 * PATIENCE)
        return done.stdout.decode(), json.loads((tmp_path / "found.json").read_text())["findings"]

    return run


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=without_a_gpu), "cuda"])
@pytest.mark.parametrize(
    ("program", "ranks"),
    [("with_accelerate.py", 2), ("with_trainer.py", 2), ("with_lightning.py", 2), ("with_lightning.py", 1)],
)
def test_a_correct_program_makes_one_world_and_has_no_finding(labkit_run, program, ranks, device):
    """With --ranks 1, Lightning starts the second rank itself."""
    printed, findings = labkit_run(f"--ranks {ranks} {'--cpu' if device == 'cuda' else ''}", program)
    assert findings == [] and printed.count(f"2 processes on {device}") == 2


@without_a_gpu
def test_lightnings_rewording_of_ddps_error_is_understood(labkit_run):
    _, (finding,) = labkit_run("", "with_lightning.py", "--unused")
    assert finding["kind"] == "ddp" and all("head." in name for name in finding["parameters"])
    assert len(finding["parameters"]) == 2


def test_a_rehearsal_names_a_cpu_tensor_that_accelerate_gives_to_nccl(labkit_run):
    _, (finding,) = labkit_run("--cpu", "with_accelerate.py", "--cpu-metric")
    assert "on the CPU" in finding["summary"] and "accelerator.gather" in finding["sites"][0]["source"]


def test_accelerate_joins_the_world_of_a_function():
    def count_processes():
        from accelerate import Accelerator, PartialState

        return PartialState().num_processes, Accelerator().num_processes

    assert healthy(count_processes) == [(2, 2)] * 2


def test_a_model_of_transformers_keeps_its_auxiliary_loss_on_a_rank():
    """In a process of its own, since transformers imports a package that has the name of tests/kernels.py."""
    printed = subprocess.check_output([sys.executable, PROGRAMS / "auxiliary_loss.py"], timeout=3 * PATIENCE)
    here, *on_ranks = json.loads(printed)
    assert here > 0 and on_ranks == [pytest.approx(here)] * 2
