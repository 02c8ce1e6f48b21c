"""What holds for every check: it can be turned off, it may fail, and it changes nothing."""

import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset, random_split

import labkit
from labkit.debug.checks import running
from labkit.watch.recorder import current_recorder

ship_by_value(__name__)
NEW_CHECK = """
from labkit.debug.checks.check import Check
from labkit.watch.findings import Finding

class Barriers(Check):
    kind = "barriers"

    def on_begin(self):
        self.count = 0

    def on_call(self, call, payload, terms):
        self.count += call.op == "barrier"

    def notes(self):
        return self.count

    @staticmethod
    def findings(evidence):
        yield Finding("barriers", f"{evidence.notes[0]} barriers.", [], "")
"""


def same_batches(epochs=2):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    rows, _ = random_split(TensorDataset(torch.randn(40, 4)), [32, 8])
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(epochs):
        for (x,) in DataLoader(rows, batch_size=4, shuffle=True):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            work = dist.all_reduce(total := loss.detach().clone(), async_op=True)
            work.wait()
    return total.item(), type(total).__name__, torch.rand(1).item(), np.random.rand(), random.random()


def test_checks_change_neither_numbers_nor_random_state():
    result = outcome(same_batches)
    assert [finding.kind for finding in result.findings] == ["data"]
    assert result.values == healthy(same_batches, watch=False) == healthy(same_batches, ignore=["data"])


def test_a_check_that_fails_is_switched_off_with_one_notice(capfd):
    def main():
        from labkit.debug.checks import data

        data.checksum = None
        dist.all_reduce(torch.ones(4, 4)[:, 0])
        return same_batches()

    running._notice_once.cache_clear()
    result = outcome(main)
    assert [finding.kind for finding in result.findings] == ["strided"]
    assert result.values == healthy(same_batches, watch=False)
    assert capfd.readouterr().err.count("the data check failed, and was switched off") == 1
    assert list(result.failed_checks) == ["data"] and "not checked: data, because that check failed" in repr(result)
    assert result.training["steps"].eq(16).all()


def test_odd_modules_take_nothing_down():
    class Odd(nn.Linear):
        __hash__ = None

        def parameters(self, recurse=True):
            return list(super().parameters(recurse))

        def named_modules(self, *args, **kwargs):
            raise NotImplementedError

    def main():
        odd, loop = Odd(2, 2), nn.Linear(2, 2)
        loop.itself = loop
        unused = [
            odd,
            loop,
            nn.LazyLinear(2),
            nn.Linear(2, 2, device="meta"),
            getattr(torch.jit, "trace", lambda module, _: module)(nn.Linear(2, 2), odd.bias),  # torch 2.16 has none
        ]
        model = DDP(nn.Linear(2, 1))
        model.module(torch.ones(2) * dist.get_rank()).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        dist.all_reduce(torch.ones(4, 4)[:, 0])
        return len(unused)

    result = outcome(main)
    assert {finding.kind for finding in result.findings} == {"drift", "strided"} and not result.failed_checks


def test_a_new_check_is_one_file(tmp_path):
    shutil.copytree(Path(labkit.__file__).parent, tmp_path / "labkit")
    (tmp_path / "labkit/debug/checks/barriers.py").write_text(NEW_CHECK)
    program = """
import labkit, torch.distributed as dist
with labkit.expect("barriers"):
    labkit.run(lambda: [dist.barrier() for _ in range(3)])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert "3 barriers." in done.stdout, done.stderr


def test_resting_checks_do_nothing_until_the_end():
    def main():
        checks, model = current_recorder().checks, DDP(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            if step == 2:
                checks.rest()
            optimizer.zero_grad()
            (model if step < 5 else model.module)(torch.randn(2) + dist.get_rank()).sum().backward()
            optimizer.step()
        return checks.ledger.passes, checks.ledger.steps, checks.examines(0)

    result = outcome(main)
    assert result.values == [(2, 2, False)] * 2 and result.training.empty
    assert [finding.kind for finding in result.findings] == ["drift"]


def test_compiling_while_a_buffer_is_in_flight():
    def main():
        other_work = torch.compile(lambda x, buffer: x * buffer.shape[0], backend="eager", fullgraph=True)
        values = []
        for _ in range(12):  # more than torch.compile would compile it again
            work = dist.all_reduce(buffer := torch.ones(4), async_op=True)
            values.append(other_work(torch.ones(1), buffer).item())
            work.wait()
        return values

    assert healthy(main) == [[4.0] * 12] * 2


def test_a_buffer_in_flight_is_pickled_as_a_plain_tensor():
    def main():
        work = dist.all_reduce(buffer := torch.zeros(4), async_op=True)
        copy = pickle.loads(pickle.dumps(buffer))
        work.wait()
        return type(copy).__name__

    assert outcome(main).values == ["Tensor"] * 2


def test_parameters_can_still_be_swapped():
    def main():
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return str(model.double().weight.dtype)

    assert labkit.run(main).values == ["torch.float64"] * 2


def test_notes_stop_growing():
    def size_after(epochs):
        from labkit.debug.checks import samples

        samples._MOST_STEPS = 24  # so that a short run reaches the bound
        same_batches(epochs)
        return len(repr(current_recorder().checks.notes()))

    short, long = (outcome(size_after, epochs).values[0] for epochs in (10, 40))
    assert long <= 1.1 * short


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer: buffer.sum(),
        lambda buffer: buffer[1:].T.tolist(),
        lambda buffer: buffer.div_(2),
        lambda buffer: torch.ones(2, 2).add_(buffer),
        lambda buffer: f"{buffer}",
    ],
)
def test_a_buffer_that_is_used_in_flight(use):
    def main():
        work = dist.all_reduce(buffer := torch.ones(2, 2), async_op=True)
        use(buffer)
        work.wait()

    assert "used before its wait" in diagnose("race", main).summary


@pytest.mark.parametrize("folder, kinds", [(".tool", []), ("out", ["race"])])
def test_a_packages_hidden_files_are_its_own_business(folder, kinds, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "tool.py").write_text("def note(path):\n    open(path, 'w').close()\n")
    monkeypatch.syspath_prepend(packages)
    path = tmp_path / folder / "settings"
    assert [finding.kind for finding in outcome(lambda: __import__("tool").note(path)).findings] == kinds
    diagnose("race", lambda: torch.save(1, path))


def test_a_buffer_may_be_measured_and_viewed_in_flight():
    def main():
        work = dist.all_reduce(buffer := torch.ones(2, 2), async_op=True)
        views = [*buffer.view(-1).split(2), buffer.detach(), buffer.to("cpu"), *buffer]
        spare = torch.zeros_like(buffer) + buffer.new_ones(buffer.shape) * buffer.numel() * len(buffer)
        work.wait()
        return [type(view).__name__ for view in (buffer, *views)], views[0].tolist(), spare.sum().item()

    assert healthy(main) == [(["Tensor"] * 7, [2.0, 2.0], 32.0)] * 2


def test_fsdp_modules_of_one_size_that_differ_by_rank():
    def main():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        class Experts(nn.Sequential):
            def forward(self, x):
                return self[dist.get_rank()](x)

        model, mesh = Experts(nn.Linear(4, 4), nn.Linear(4, 4)), init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        model(torch.ones(4))

    finding = diagnose("mismatch", main)
    assert "call the same modules" in finding.hint and "for 1" in finding.sites[1].doing
