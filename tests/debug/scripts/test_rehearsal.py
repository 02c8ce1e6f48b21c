import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE, healthy, ship_by_value
from torch._subclasses import FakeTensorMode

from labkit import Finding, Site
from labkit.debug.scripts.rehearsal import LIMITS, advise, rehearse

ship_by_value(__name__)

IDIOMS = Path(__file__).with_name("gpu_idioms.py")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def labkit_run(folder, *arguments):
    command = [sys.executable, "-m", "labkit", "run", *map(str, arguments)]
    environ = os.environ | {"PYTHONHASHSEED": "0"}  # so that the ranks can be forks
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, timeout=PATIENCE)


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


@pytest.mark.parametrize(("mistake", "words"), re.findall(r'def (mistake_\w+).*\n +r?"""(.*)"""', IDIOMS.read_text()))
def test_a_mistake_fails_as_it_would_on_gpus(rehearsed, mistake, words):
    folder, _ = rehearsed
    for rank in (0, 1):
        error = json.loads((folder / f"rank{rank}.json").read_text())[mistake]
        assert error and re.search(words, error.splitlines()[-1]), error


def test_the_idioms_raise_no_alarm_and_the_last_line_gives_the_limits(rehearsed):
    _, done = rehearsed
    assert done.returncode == 0 and done.stderr.endswith(f"labkit: {LIMITS}\n"), done.stderr


def where_each_lands(cases):
    """For each expression and the devices of `a` and `b`: the result's device, or None if they cannot meet."""
    answers = []
    for expression, *devices in cases:
        a, b = (torch.ones(2, 2, device=device) for device in devices)
        try:
            answers.append(str(eval(expression, {"torch": torch, "a": a, "b": b}).device))
        except RuntimeError:
            answers.append(None)
    return answers


def test_devices_meet_as_torchs_own_fake_tensors_do():
    expressions = ["a + b", "a - b.sum()", "a.sum() * b", "a @ b", "a < b", "a.relu().T / b", "torch.cat([a, b])"]
    expressions += ["torch.where(a > 0, b, 0)", "torch.nn.functional.mse_loss(a, b)", "torch.zeros_like(a) + b"]
    expressions += ["a.new_ones(2) * b", "a.to(b.device) + b", "torch.ones(2) + a", "a.type_as(b)"]
    cases = list(itertools.product(expressions, ["cpu", "cuda:0"], ["cpu", "cuda:0"]))

    def faked():
        with FakeTensorMode():
            return where_each_lands(cases)

    def in_a_rehearsal():
        rehearse(2)
        return where_each_lands(cases)

    (expected,), (got,) = healthy(faked, ranks=1), healthy(in_a_rehearsal, ranks=1)
    assert dict(zip(cases, got)) == dict(zip(cases, expected)) and {None, "cpu", "cuda:0"} == set(expected)


@pytest.fixture
def on_nccl(tmp_path):
    def run(body):
        start = "import torch, torch.distributed as dist\ndist.init_process_group('nccl'); rank = dist.get_rank()\n"
        (tmp_path / "job.py").write_text(start + body)
        return labkit_run(tmp_path, "--cpu", "job.py")

    return run


def test_a_ring_of_isend_and_recv_is_named_as_a_deadlock(on_nccl):
    done = on_nccl("x = torch.ones(4).to(rank)\nsent = dist.isend(x, 1 - rank)\ndist.recv(x.clone(), 1 - rank)")
    assert done.returncode == 1
    assert all(words in done.stderr for words in ("deadlock", "job.py, line 4", "batch_isend_irecv")), done.stderr


def test_two_ranks_on_one_gpu_are_refused(on_nccl):
    done = on_nccl("dist.all_reduce(torch.ones(1).cuda())")
    assert done.returncode == 1 and "both use cuda:0" in done.stderr and "job.py, line 3" in done.stderr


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
