"""Fork servers other than the usual one."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value

import labkit
from labkit.world import forkserver, launch

ship_by_value(__name__)


@pytest.fixture
def own_server(monkeypatch):
    monkeypatch.setattr(forkserver, "_servers", {})
    yield
    forkserver.stop_servers()


def test_an_unknown_start_method(monkeypatch):
    monkeypatch.setenv("LABKIT_START_METHOD", "thread")
    with pytest.raises(ValueError, match="'fork' or 'spawn'"):
        labkit.run(int)


def test_a_server_that_cannot_start_says_why(own_server, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    with pytest.raises(RuntimeError, match="(?s)did not start.*a broken install"):
        labkit.run(int)


def test_a_timeout_ends_a_start_that_hangs(own_server, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    assert "fork server hung" in diagnose("timeout", int, timeout=0.1).summary


def test_a_torch_that_lacks_a_private_name_runs_unwatched_and_says_so_once(own_server, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ndel torch.distributed.Work.unbox")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    launch._say_unwatched.cache_clear()

    def total():
        dist.all_reduce(value := torch.ones(1))
        return value.item()

    with pytest.warns(RuntimeWarning, match="runs unwatched.*unbox") as caught:
        results = [labkit.run(total) for _ in range(2)]
    assert len(caught) == 1
    assert all(result.values == [2, 2] and "not watched" in repr(result) for result in results)

    with labkit.World() as world:  # calls cannot be counted, so an error on one rank might have left one behind
        assert "kept their" in diagnose("error", lambda: 1 / 0, launch=world.run).hint
        assert "default group anew" in diagnose("error", lambda: 1 / dist.get_rank(), launch=world.run).hint
        assert healthy(total, launch=world.run) == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
@pytest.mark.parametrize("ending", ["return", "crash"])
def test_no_openmp_marker_is_left(own_server, ending):
    """conda's torch makes these files itself. The wheels' OpenMP makes none, so they are planted too."""
    pids = torch.zeros(2, dtype=torch.long).share_memory_()

    def marker(pid):
        return Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")

    def main():
        pids[dist.get_rank()] = os.getpid()
        marker(os.getpid()).touch()
        dist.barrier()
        if ending == "crash" and dist.get_rank():
            os._exit(3)

    healthy(main) if ending == "return" else diagnose("crash", main)
    server = forkserver.fork_server().process.pid
    marker(server).touch()
    forkserver.stop_servers()
    assert [pid for pid in [*pids.tolist(), server] if marker(pid).exists()] == []
