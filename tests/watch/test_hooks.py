import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value, sources
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from labkit.common.frames import is_users
from labkit.watch import hooks
from labkit.watch.failures import place_in_dump

ship_by_value(__name__)


def test_an_operator_that_labkit_does_not_know_is_counted_and_compared():
    def main():
        from labkit.watch.operators import FAMILY, OPERATORS

        del OPERATORS["broadcast_"], FAMILY["broadcast"]
        dist.broadcast(torch.ones(1), 0)
        dist.broadcast(torch.ones(1), 0) if dist.get_rank() else dist.barrier()

    assert "after 1 matching call" in diagnose("mismatch", main).summary


def test_every_operator_with_a_group_has_a_kernel():
    def unhooked():
        names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
        return [name for name in names if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")]

    assert set(healthy(unhooked, ranks=1)[0]) <= {"c10d::check_for_nan"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs SCHED_BATCH")
@pytest.mark.parametrize("watch", [True, False])
def test_gloos_threads_do_not_preempt_the_rank(watch):
    def policies():
        before = set(Path("/proc/self/task").iterdir())
        dist.barrier(dist.new_group())
        gloos = set(Path("/proc/self/task").iterdir()) - before
        return os.sched_getscheduler(0), {os.sched_getscheduler(int(task.name)) for task in gloos}

    assert healthy(policies, watch=watch) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


def comm_hook(name):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    model = DDP(nn.Linear(32, 32))
    if name == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if name == "power":
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return model


def sharded(_):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Linear(32, 32), mesh=init_device_mesh("cpu", (2,)))


@pytest.mark.parametrize("make, name", [(comm_hook, None), (comm_hook, "fp16"), (comm_hook, "power"), (sharded, None)])
def test_a_wait_for_a_slow_rank_is_booked_as_waiting(make, name):
    """Rank 1 goes on only once rank 0 is in a call, so its sleep lies wholly inside rank 0's wait."""
    in_call = torch.zeros(1).share_memory_()

    def main():
        model = make(name)
        for _ in range(3):
            model(torch.randn(4, 32)).sum().backward()
        dist.barrier()
        start = time.monotonic()
        if dist.get_rank() == 0:
            hooks.before_call.append(lambda _: in_call.fill_(1))
        else:
            while not in_call:
                time.sleep(0.001)
            time.sleep(0.4)
        model(torch.randn(4, 32)).sum().backward()
        return start, time.monotonic()

    result = outcome(main)
    start, end = result.values[0]
    moving, waiting = result._record.time_in_calls(0, start, end)
    assert waiting > 0.2 and moving + waiting <= end - start


@pytest.mark.parametrize("first", ["Partial", "Shard"])
def test_a_hang_under_dtensor(first):
    def main():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial, Shard

        mesh = init_device_mesh("cpu", (2,))
        parts = DTensor.from_local(torch.ones(4, 4), mesh, [Partial() if first == "Partial" else Shard(0)])
        parts = parts.redistribute(mesh, [Shard(0)])
        if dist.get_rank() == 0:
            return parts.full_tensor().sum().item()

    finding = diagnose("deadlock", main)
    assert "all_gather" in finding.sites[0].doing and "full_tensor()" in sources(finding)[0]


def test_calls_from_different_lines_are_said_to_be_so():
    def main():
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        model = sharded(None)
        if dist.get_rank() == 0:
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        dist.all_gather_object([None, None], 1.0)

    finding = diagnose("mismatch", main)
    assert "calls from different lines meet" in finding.summary and finding.hint.startswith("Calls pair up by")


def test_a_rank_that_has_destroyed_the_group_will_never_call():
    def main():
        if dist.get_rank():
            dist.destroy_process_group()
            time.sleep(600)  # as NCCL would, waiting for the others
        dist.barrier()

    assert "destroyed the group" in str(diagnose("deadlock", main))


@pytest.mark.parametrize("folder", ["venv/lib/site-packages", "target"])
def test_sites_skip_a_package_wherever_it_is_installed(folder, tmp_path, monkeypatch):
    root = tmp_path / folder
    for name, text in {
        "framework/__init__.py": "import torch\ndef sync():\n    torch.distributed.barrier()\n",
        "framework-1.dist-info/RECORD": "framework/__init__.py,,\n",
    }.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)

    def main():
        import framework

        return dist.get_rank() or framework.sync()

    (site,) = diagnose("deadlock", main).sites
    assert site.source.endswith("framework.sync()") and site.doing == "barrier #1, framework"
    shutil.copy(root / "framework/__init__.py", tmp_path / "mine.py")
    assert is_users(str(tmp_path / "mine.py"))


def test_a_dump_with_the_c_stack_of_python_3_14():
    dump = (
        'Current thread 0x7f [python] (most recent call first):\n  File "/home/me/train.py", line 7 in main\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x42 [0x5b27f7d7147e]\n'
    )
    assert place_in_dump(dump)[:2] == ("/home/me/train.py", 7)
