"""labkit.run: what a fresh rank is like, and how a run can end."""

import ctypes
import gc
import ipaddress
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import alive, diagnose, eventually, healthy, outcome, ship_by_value, sources
from torch.utils.data import DataLoader, Dataset

import labkit
from labkit.world.forkserver import fork_server

ship_by_value(__name__)


def total():
    dist.all_reduce(value := torch.tensor(dist.get_rank() + 1))
    return value.item()


@pytest.mark.parametrize("ranks", [1, 2, 16])
def test_values_come_by_rank_from_a_ready_group(ranks):
    values = healthy(lambda offset: (dist.get_rank() + offset, total()), 10, ranks=ranks)
    assert values == [(rank + 10, ranks * (ranks + 1) // 2) for rank in range(ranks)]


def test_ranks_draw_different_numbers_unless_seeded():
    def draw():
        return torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()

    torch.manual_seed(0)
    assert len({number for _ in range(2) for numbers in healthy(draw) for number in numbers}) == 12
    assert len(set(healthy(lambda: torch.manual_seed(0) and torch.rand(1).item()))) == 1


def test_the_surroundings_are_those_at_the_time_of_the_call(tmp_path, monkeypatch):
    healthy(total)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "INFO")

    def look():
        return os.getcwd(), sys.path[0], sys.argv, dist.get_debug_level().name, torch.get_default_dtype()

    torch.set_default_dtype(torch.float64)
    try:
        (seen,) = healthy(look, ranks=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen == (str(tmp_path), str(tmp_path / "lib"), ["train.py", "--fast"], "INFO", torch.float64)


def test_the_umask_time_zone_and_temporary_folder_are_the_callers(tmp_path, monkeypatch):
    def look():
        (tmp_path / "made").touch()
        return (tmp_path / "made").stat().st_mode & 0o777, time.localtime(0).tm_hour, tempfile.gettempdir()

    healthy(int)
    monkeypatch.setenv("TZ", "JST-9")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = os.umask(0o077)
    try:
        assert healthy(look, ranks=1) == [(0o600, 9, str(tmp_path))]
    finally:
        os.umask(before)


def test_threads_and_device():
    assert healthy(lambda: (torch.get_num_threads(), labkit.device())) == [(1, torch.device("cpu"))] * 2
    assert healthy(lambda: (torch.ones(500, 500).sum().item(), torch.get_num_threads()), threads=2)[0] == (250_000, 2)


def test_an_idle_rank_takes_little_memory_of_its_own():
    def main():
        gc.collect()
        with open("/proc/self/smaps_rollup") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith("Private_Dirty")) / 1000

    assert max(healthy(main)) < 30


def test_loader_workers_with_a_dataset_that_cannot_be_imported():
    class Squares(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index**2

    assert healthy(lambda: torch.cat(list(DataLoader(Squares(), num_workers=2))).tolist()) == [[0, 1, 4, 9]] * 2


def test_files_and_threads_are_finished_as_at_an_exit(tmp_path):
    def main():
        global log
        log = open(tmp_path / "log", "w")  # noqa: SIM115
        log.write("early ")
        threading.Timer(0.05, log.write, ["late"]).start()

    healthy(main, ranks=1)
    assert (tmp_path / "log").read_text() == "early late"


@pytest.mark.parametrize("init_method", [None, "env://", "tcp://127.0.0.1:29511"])
def test_nothing_listens_beyond_loopback(init_method):
    def main(*rank):
        if rank:
            dist.init_process_group("gloo", init_method, rank=rank[0], world_size=2)
        dist.barrier(dist.new_group())
        return [
            link.laddr.ip
            for pid in (os.getpid(), os.getppid())
            for link in psutil.Process(pid).net_connections()
            if link.status == "LISTEN"
        ]

    for addresses in healthy(main, launch=labkit.spawn if init_method else labkit.run):
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_the_first_error_ends_the_run_while_its_peers_are_busy():
    def parse(text):
        return int(text)

    def main():
        parse("x") if dist.get_rank() == 2 else dist.barrier() if dist.get_rank() else time.sleep(600)

    with pytest.raises(labkit.WorldError) as caught:
        labkit.run(main, ranks=3)
    finding = caught.value.finding
    assert finding.kind == "error" and sources(finding) == {2: "return int(text)"}
    assert "in main" in finding.details and "in parse" in finding.details and "labkit/" not in finding.details
    assert "Connection" not in str(caught.value) and caught.value.result.values == [None] * 3


def test_a_librarys_frame_is_shown_without_its_folder():
    assert "\n  random.py, line " in diagnose("error", lambda: random.choice([])).details


def test_an_error_whose_class_cannot_be_pickled_or_printed():
    class Awkward(Exception):
        def __init__(self, first, second):
            self.lock = threading.Lock()

        def __str__(self):
            raise ValueError

    def main():
        raise Awkward(1, 2)

    assert "Awkward" in diagnose("error", main).summary


def test_making_the_group_again_is_explained():
    assert "labkit.spawn" in diagnose("error", lambda: dist.init_process_group("gloo")).hint


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize(
    "die, words",
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: ctypes.string_at(0), "was killed by SIGSEGV"),
        (lambda: os._exit(0), "ended with status 0"),
    ],
    ids=["kill", "segfault", "_exit"],
)
def test_a_rank_that_dies_is_blamed_and_not_its_peer(die, words, watch):
    finding = diagnose("crash", lambda: die() if dist.get_rank() else dist.barrier(), watch=watch)
    assert finding.summary.startswith(f"Rank 1 {words}")
    assert ["string_at(0)" in site.source for site in finding.sites] == [True] * ("SEGV" in words)


def test_gloos_own_abort_when_unwatched():
    finding = diagnose("crash", lambda: dist.all_reduce(torch.ones(4 + 4 * dist.get_rank())), watch=False)
    assert "op.preamble.length <= op.nbytes" in finding.details and "watch=True" in finding.hint


@pytest.mark.parametrize("watch", [True, False])
def test_a_timeout_shows_where_each_rank_was(watch):
    def main():
        if dist.get_rank() == 0:
            dist.barrier()
        while dist.get_rank() == 1:
            ctypes.PyDLL(None).pause()

    finding = diagnose("timeout", main, ranks=3, timeout=0.5, watch=watch)
    assert sources(finding) == {0: "dist.barrier()", 1: "ctypes.PyDLL(None).pause()"}
    assert "rank 2   returned" in str(finding)


def test_a_timeout_covers_code_that_runs_while_the_function_is_unpacked():
    class Slow:
        def __reduce__(self):
            return time.sleep, (600,)

    diagnose("timeout", id, Slow(), timeout=0.2, ranks=1)


def test_no_process_or_folder_is_left():
    def main():
        child = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
        child.start()
        return os.getpid(), child.pid, multiprocessing.util.get_temp_dir()

    for rank, child, scratch in healthy(main):
        assert not alive([rank]) and not os.path.exists(scratch)
        assert eventually(lambda child=child: not alive([child]))


def test_launches_leak_no_descriptors():
    def open_files():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process(fork_server().process.pid).num_fds()

    shared = torch.zeros(1).share_memory_()
    healthy(total)
    before = open_files()
    for fn in (lambda: shared, lambda: 1 / dist.get_rank(), lambda: os._exit(1)):
        outcome(fn)
    assert all(now <= then for now, then in zip(open_files(), before))


def test_launches_from_several_threads():
    results = {}
    threads = [
        threading.Thread(target=lambda n=ranks: results.update({n: labkit.run(total, ranks=n).values}))
        for ranks in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: [1], 2: [3, 3], 3: [6, 6, 6]}


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"ranks": 0}, ValueError, "ranks must be 1 or more"),
        ({"ranks": 2.0}, TypeError, "whole number"),
        ({"ranks": True}, TypeError, "whole number"),
        ({"ranks": 65}, ValueError, "limit of 64"),
        ({"backend": "mpi"}, ValueError, "Unknown backend 'mpi'"),
        ({"backend": "nccl", "ranks": 64}, ValueError, "one GPU per rank"),
        ({"device": "cuda:99"}, ValueError, "names a GPU"),
        ({"device": "tpu"}, ValueError, "Unknown device"),
        ({"timeout": 0}, ValueError, "more than 0 seconds"),
        ({"timeout": float("nan")}, ValueError, "more than 0 seconds"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"threads": 0}, ValueError, "threads must be 1 or more"),
        ({"watch": False, "drift_every_step": True}, ValueError, "watch=True"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        labkit.run(total, **options)


def test_a_result_given_where_the_function_is_wanted():
    with pytest.raises(TypeError, match="uncalled"):
        labkit.run(3)


def test_a_kind_that_is_ignored_is_not_reported():
    def strided():
        dist.all_reduce(torch.ones(4)[::2])

    diagnose("strided", strided, ignore=["drift"])
    healthy(strided, ignore="strided")
    with labkit.World(ignore=["strided"]) as world:
        healthy(strided, launch=world.run)


@pytest.mark.parametrize("kind, reason", [("deadlock", "cannot go on"), ("drfit", "no such kind.*drift")])
def test_a_kind_that_cannot_be_ignored(kind, reason):
    with pytest.raises(ValueError, match=reason):
        labkit.spawn(int, ignore=[kind])
