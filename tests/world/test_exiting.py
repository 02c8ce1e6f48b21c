"""However a launch ends, each rank ends as a Python process does."""

import atexit
import gzip
import logging.handlers
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import zipfile

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value

import labkit

ship_by_value(__name__)


def leave_things_open(folder):
    global kept
    (folder := folder / os.environ["RANK"]).mkdir()
    kept = gzip.open(folder / "log.gz", "wt"), zipfile.ZipFile(folder / "all.zip", "w")  # noqa: SIM115
    kept += (tempfile.TemporaryDirectory(dir=folder),)
    kept[0].write("loss 1.0")
    kept[1].writestr("name", "text")
    buffered = logging.handlers.MemoryHandler(100, target=logging.FileHandler(folder / "log"))
    logging.getLogger("ending").addHandler(buffered)
    logging.getLogger("ending").warning("hello")
    atexit.register((folder / "atexit").touch)
    dist.barrier()


def assert_finished(tmp_path):
    for folder in (tmp_path / "0", tmp_path / "1"):
        assert sorted(path.name for path in folder.iterdir()) == ["all.zip", "atexit", "log", "log.gz"]
        assert gzip.decompress((folder / "log.gz").read_bytes()) == b"loss 1.0"
        assert zipfile.ZipFile(folder / "all.zip").read("name") == b"text"
        assert (folder / "log").read_text() == "hello\n"


@pytest.mark.parametrize(
    "kind, then",
    [
        (None, lambda rank: None),
        ("error", lambda rank: time.sleep(600) if rank else 1 / 0),
        ("error", lambda rank: dist.barrier() if rank else 1 / 0),
        ("deadlock", lambda rank: dist.recv(torch.ones(1), 1 - rank)),
        ("mismatch", lambda rank: dist.broadcast(torch.ones(1), rank)),
    ],
)
def test_files_logs_and_exit_handlers(tmp_path, kind, then):
    def main():
        leave_things_open(tmp_path)
        then(dist.get_rank())

    diagnose(kind, main) if kind else healthy(main)
    assert_finished(tmp_path)


def test_closing_a_world(tmp_path):
    def main():
        leave_things_open(tmp_path)
        signal.signal(signal.SIGTERM, lambda *_: threading.Timer(0.3, (tmp_path / "late").touch).start())

    with labkit.World() as world:
        world.run(main)
    assert_finished(tmp_path)
    assert (tmp_path / "late").exists()


def test_a_child_that_is_no_daemon_may_finish(tmp_path):
    healthy(lambda: multiprocessing.Process(target=lambda: time.sleep(0.2) or (tmp_path / "saved").touch()).start())
    assert (tmp_path / "saved").exists()


def test_a_tensor_on_a_queue_can_be_fetched_after_its_sender_has_ended():
    def main(queue, has_ended):
        if dist.get_rank():
            return has_ended.wait() and queue.get().item()
        queue.put(torch.tensor(7))
        multiprocessing.util.Finalize(None, has_ended.set, exitpriority=-100)  # the last of the exit handlers

    context = multiprocessing.get_context("spawn")
    assert healthy(main, context.Queue(), context.Event()) == [None, 7]


def test_a_peers_handler_runs_after_a_failure(tmp_path):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit((tmp_path / os.environ["RANK"]).touch()))
        dist.barrier()
        time.sleep(600 / dist.get_rank())

    diagnose("error", main)
    assert os.listdir(tmp_path) == ["1"]


def test_a_thread_that_never_ends_costs_only_the_grace(tmp_path):
    def main():
        leave_things_open(tmp_path)
        threading.Thread(target=time.sleep, args=(600,), daemon=False).start()
        raise KeyError

    diagnose("error", main)
    assert_finished(tmp_path)


@pytest.mark.parametrize("sends_before", range(5))
def test_an_interrupt_at_any_send_leaves_the_next_launch_working(monkeypatch, sends_before):
    send, left = socket.send_fds, iter(range(sends_before, -1, -1))

    def interrupted(*arguments):
        if next(left, None) == 0:
            raise KeyboardInterrupt
        return send(*arguments)

    healthy(int)
    monkeypatch.setattr(socket, "send_fds", interrupted)
    with pytest.raises(KeyboardInterrupt):
        labkit.run(int)
    assert healthy(lambda: 42) == [42, 42]


def test_a_timeout_ends_a_rank_that_was_suspended_between_calls():
    with labkit.World() as world:
        os.kill(world.run(os.getpid).values[1], signal.SIGSTOP)
        assert "rank 1   has not started" in str(diagnose("timeout", int, launch=world.run, timeout=0.1))
        assert healthy(int, launch=world.run) == [0, 0]
