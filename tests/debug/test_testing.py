"""`on_ranks` and `assert verify(...)`, in a real run of pytest."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from helpers import PATIENCE

import labkit

USERS_TESTS = """
import pytest, torch, torch.distributed as dist, labkit

@pytest.fixture
def numbers():
    return torch.arange(3.0)

@pytest.mark.parametrize("total", [3, 4])
@labkit.on_ranks(3)
def test_sum(numbers, tmp_path, total):
    own = numbers[dist.get_rank()].clone()
    dist.all_reduce(own)
    assert tmp_path.is_dir()
    assert own.item() == total

class TestInAClass:
    @labkit.on_ranks(2)
    def test_raises(self):
        with pytest.raises(ZeroDivisionError):
            1 / 0

@labkit.on_ranks(2)
def test_raises_on_one_rank():
    with pytest.raises(ZeroDivisionError):
        1 / dist.get_rank()

@labkit.on_ranks(2)
def test_one_rank_skips():
    if dist.get_rank() == 1:
        pytest.skip("no such device")
    dist.barrier()

@labkit.on_ranks(2)
def test_hangs():
    if dist.get_rank() == 0:
        dist.barrier()

def step():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    model(torch.randn(8, 4).chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    torch.optim.SGD(model.parameters()).step()

def test_verify():
    assert labkit.verify(step)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By test: "passed", "failure" or "skipped", and what pytest said."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "test_own.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "--junitxml", "report.xml", "-p", "no:cacheprovider"]
    subprocess.run(command, cwd=folder, timeout=PATIENCE, capture_output=True)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return {case.get("name"): (case[0].tag, case[0].text) if len(case) else ("passed", "") for case in cases}


@pytest.mark.parametrize(
    "name, outcome, words",
    [
        ("test_sum[3]", "passed", ""),
        ("test_sum[4]", "failure", "assert 3.0 == 4"),
        ("test_raises", "passed", ""),
        ("test_raises_on_one_rank", "failure", "DID NOT RAISE"),
        ("test_one_rank_skips", "skipped", "no such device"),
        ("test_hangs", "failure", "rank 0 waits for rank 1"),
        ("test_verify", "failure", "At optimizer step 1, the gradient of weight"),
    ],
)
def test_outcome(outcomes, name, outcome, words):
    assert outcomes[name][0] == outcome and words in outcomes[name][1]


def test_the_decorator_needs_a_count():
    with pytest.raises(TypeError, match=r"on_ranks\(2\)"):
        labkit.on_ranks(print)
