"""What holds for every check: it can be turned off, it may fail, and it changes nothing."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset, random_split

from labkit.debug import checks
from labkit.watch.recorder import current_recorder

ship_by_value(__name__)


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

        data.fingerprint = None
        dist.all_reduce(torch.ones(4, 4)[:, 0])
        return same_batches()

    checks._say_switched_off.cache_clear()
    result = outcome(main)
    assert [finding.kind for finding in result.findings] == ["strided"]
    assert result.values == healthy(same_batches, watch=False)
    assert capfd.readouterr().err.count("the data check failed, and was switched off") == 1


def test_notes_stop_growing():
    def size_after(epochs):
        same_batches(epochs)
        return len(repr(current_recorder().checks.notes()))

    short, long = (outcome(size_after, epochs).values[0] for epochs in (10, 40))
    assert long <= 1.05 * short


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

        class Experts(nn.ModuleList):
            def forward(self, x):
                return self[dist.get_rank()](x)

        model, mesh = Experts([nn.Linear(4, 4), nn.Linear(4, 4)]), init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        model(torch.ones(4))

    finding = diagnose("mismatch", main)
    assert "call the same modules" in finding.hint and "for 1" in finding.sites[1].doing
