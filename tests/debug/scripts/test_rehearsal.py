import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE

from labkit import Finding, Site
from labkit.debug.scripts.rehearsal import advise

IDIOMS = Path(__file__).with_name("gpu_idioms.py")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def labkit_run(folder, *arguments):
    command = [sys.executable, "-m", "labkit", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idioms")
    return folder, labkit_run(folder, "--cpu", "--strict", IDIOMS)


@pytest.mark.parametrize("idiom", re.findall(r"def (idiom_\w+)", IDIOMS.read_text()))
def test_an_idiom_does_what_it_would_on_gpus(rehearsed, idiom):
    folder, _ = rehearsed
    for rank in (0, 1):
        error = json.loads((folder / f"rank{rank}.json").read_text())[idiom]
        assert error is None, error


def test_the_idioms_raise_no_alarm_and_it_is_called_a_rehearsal_once(rehearsed):
    _, done = rehearsed
    assert done.returncode == 0 and done.stderr.count("rehearsal") == 1, done.stderr


@without_a_gpu
def test_what_cannot_be_rehearsed_is_named_with_its_line(tmp_path):
    (tmp_path / "graph.py").write_text("import torch\nassert torch.cuda.device_count() == 3\ntorch.cuda.CUDAGraph()\n")
    done = labkit_run(tmp_path, "--gpus", 3, "graph.py")
    assert done.returncode == 1 and "cannot be rehearsed: graph.py, line 3" in done.stderr


def failure_of(source):
    with pytest.raises(BaseException) as caught:
        exec(source, {"torch": torch, "sys": sys})
    summary = f"Rank 0 raised {caught.typename}: {str(caught.value).splitlines()[0] if str(caught.value) else ''}"
    return Finding("error", summary, [Site(0, "a.py", 1, "raised", "a.py, line 1", source)], "the usual")


@without_a_gpu
@pytest.mark.parametrize(
    "source",
    [
        "torch.ones(1).cuda()",
        "torch.ones(1).to(0)",
        "torch.cuda.set_device(0)",
        "torch.accelerator.current_accelerator(check_available=True).type",
        "assert torch.cuda.device_count() >= 2",
        "sys.exit('This needs two GPUs')",
    ],
)
def test_a_script_that_wants_a_gpu_is_pointed_to_cpu(source):
    assert "--cpu" in advise(failure_of(source), rehearsed=False).hint


@pytest.mark.parametrize("rehearsed", [False, True])
@pytest.mark.parametrize("source", ["[].cuda()", "gpu", "open('/no/gpu/cuda.pt')", "torch.ones(2) @ torch.ones(3)"])
def test_an_ordinary_bug_is_not_blamed_on_the_gpu(source, rehearsed):
    assert advise(failure_of(source), rehearsed).hint == "the usual"
