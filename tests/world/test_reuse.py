"""LABKIT_START_METHOD=spawn: ranks are interpreters that are used again, and carry nothing over."""

import decimal
import gc
import glob
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Awaitable, Mapping, Sequence

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import alive, descendants, diagnose, eventually, healthy, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit
from labkit.world import forkserver

ship_by_value(__name__)


@pytest.fixture(scope="module", autouse=True)
def spawned():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "_servers", {})
        patch.setenv("LABKIT_START_METHOD", "spawn")
        patch.delenv("PYTHONHASHSEED", raising=False)
        yield
        spares = descendants(forkserver.fork_server().process.pid)
        forkserver.stop_servers()
        assert eventually(lambda: not alive(spares))


def pids(ranks=2):
    return set(healthy(os.getpid, ranks=ranks))


def train():
    torch.manual_seed(0)
    model = DDP(nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2) * dist.get_rank()).backward()
    optimizer.step()
    return model.module.weight.tolist()


def test_each_is_an_interpreter_of_its_own_that_shares_what_it_is_given():
    shared, count = torch.zeros(2).share_memory_(), multiprocessing.get_context("spawn").Value("i")

    def main():
        with count.get_lock():
            count.value += 1
        shared[dist.get_rank()] = 1
        return os.getpid(), hash("seed")

    used, hashes = zip(*healthy(main))
    assert len(set(hashes)) == 2 and pids() == set(used)
    assert shared.tolist() == [1, 1] and count.value == 2


def test_the_same_interpreters_serve_however_a_launch_ends():
    weights = healthy(train)
    assert healthy(train) == weights
    before = pids()
    diagnose("deadlock", lambda: dist.recv(torch.ones(1), 1 - dist.get_rank()))
    diagnose("deadlock", lambda: dist.get_rank() or dist.new_group())
    diagnose("mismatch", lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())))
    diagnose("error", lambda: (1 / dist.get_rank(), dist.barrier()))
    with labkit.World() as world:
        diagnose("deadlock", lambda: dist.get_rank() or dist.barrier(), launch=world.run)
    assert healthy(train, watch=False) == healthy(train) == weights
    assert pids() == before


def test_nothing_that_a_run_changes_in_python_reaches_the_next(tmp_path, monkeypatch):
    (tmp_path / "users_module.py").write_text("seen = []")
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        return [
            list(__import__("users_module").seen),
            [name for name in ("left", "left_by_exec") if name in globals() or hasattr(sys.modules["__main__"], name)],
            [hasattr(owner, "left") for owner in (torch, torch.Tensor, torch.save, logging.root)],
            [isinstance({}, Mapping), isinstance(1, Sequence), isinstance(1, Awaitable)],
            nn.Identity()(1),
            nn.ReLU()(torch.ones(())).item(),
            [os.environ.get("LEFT"), os.getcwd(), len(sys.path), len(warnings.filters), os.umask(0o22)],
            [logging.getLogger("left").level, decimal.getcontext().prec, repr(torch.tensor(1 / 3))],
            [signal.getsignal(signum) for signum in (signal.SIGCHLD, signal.SIGTERM)],
            [torch.get_num_threads(), dist.new_group().group_name, threading.active_count()],
        ]

    def change():
        global left
        left = sys.modules["__main__"].left_by_exec = 1
        __import__("users_module").seen.append(1)
        for owner in (torch, torch.Tensor, torch.save, logging.root):
            owner.left = 1
        Sequence.register(int)
        Awaitable.register(int)
        nn.Identity.forward = lambda *_: 2
        nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 3)
        os.environ["LEFT"] = "1"
        os.chdir("/")
        os.umask(0o77)
        sys.path.append("/left")
        warnings.filterwarnings("ignore", "left")
        logging.getLogger("left").setLevel(1)
        decimal.getcontext().prec = 3
        torch.set_printoptions(precision=1)
        torch.set_num_threads(2)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # as a loader with workers does
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return os.getpid()

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    fresh = healthy(look, ranks=1)
    used = healthy(change, ranks=1)
    assert healthy(look, ranks=1) == fresh and pids(1) == set(used)
    draws = [healthy(fn, ranks=1)[0] for fn in (change, draw, change, draw)][1::2]
    assert len({*draws[0], *draws[1]}) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
@pytest.mark.parametrize("hangs", [False, True])
def test_no_file_is_left_under_macos_way_of_sharing(monkeypatch, hangs):
    def main(shared):
        global kept
        torch.multiprocessing.set_sharing_strategy("file_system")
        kept = shared, torch.ones(1).share_memory_()
        if hangs:
            dist.recv(torch.ones(1), 1 - dist.get_rank())

    used = pids()
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    shared = torch.ones(1).share_memory_()
    diagnose("deadlock", main, shared) if hangs else healthy(main, shared)
    del shared
    gc.collect()
    assert [name for pid in (os.getpid(), *used) for name in glob.glob(f"/dev/shm/torch_{pid}_*")] == []
    assert pids() == used


def test_launches_leak_nothing_in_a_rank():
    def holdings():
        (rank,) = map(psutil.Process, pids(1))
        return rank.pid, rank.num_fds(), rank.num_threads()

    healthy(train, ranks=1)
    before = holdings()
    for _ in range(3):
        healthy(train, ranks=1)
    assert holdings() == before


def test_a_rank_that_cannot_be_reset_is_not_used_again():
    changes = [
        lambda: torch.set_default_dtype(torch.float64),
        lambda: threading.Thread(target=time.sleep, args=(600,), daemon=True).start(),
    ]
    used = healthy(lambda: (changes[dist.get_rank()](), os.getpid())[1])
    assert not alive(used)
    (spare,) = pids(1)
    os.kill(spare, signal.SIGKILL)
    assert eventually(lambda: not alive([spare]))
    assert healthy(torch.get_default_dtype, ranks=1) == [torch.float32]
