"""When the supervisor gives up, and when it must not."""

import multiprocessing
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value, sources

from labkit.world import hangs, outsiders, process

ship_by_value(__name__)
CONTEXT = multiprocessing.get_context("spawn")


@pytest.fixture
def lone_caller(monkeypatch):
    """Other tests leave threads in this process, such as a kernel's client."""
    theirs = [SimpleNamespace(ident=ident) for ident in sys._current_frames()]
    has_other_threads = outsiders.has_other_threads
    monkeypatch.setattr(outsiders, "has_other_threads", lambda: has_other_threads(*theirs))


def test_a_queue_that_is_read_only_after_the_run(lone_caller):
    def main(results):
        results.put(bytes(10**6))

    assert sources(diagnose("deadlock", main, CONTEXT.Queue()))[0] == "results.put(bytes(10**6))"


@pytest.mark.parametrize("releaser", ["the caller's thread", "a rank's thread", "a rank's child"])
def test_a_wait_that_somebody_else_may_end(lone_caller, releaser):
    def release(event):
        time.sleep(2.5)
        event.set()

    def main(event):
        if dist.get_rank() == 0 and releaser != "the caller's thread":
            start = threading.Thread if "thread" in releaser else multiprocessing.Process
            start(target=release, args=(event,), daemon=True).start()
        if dist.get_rank() == 1 or "child" in releaser:
            event.wait()

    event = CONTEXT.Event()
    if releaser == "the caller's thread":
        threading.Thread(target=release, args=(event,)).start()
    healthy(main, event)


def test_the_time_for_which_the_caller_was_paused_does_not_count(monkeypatch):
    watch, later = process.Stopwatch(), time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert watch.tick() <= 1


@pytest.mark.parametrize("prints", [True, False])
def test_no_notice_of_silence_while_a_rank_prints(monkeypatch, capsys, prints):
    def main():
        for _ in range(0 if dist.get_rank() else 125):
            time.sleep(0.02)
            print(end="." if prints else "", flush=True)
        dist.barrier()

    monkeypatch.setattr(hangs, "NOTICE_AFTER", 1.0)
    healthy(main)
    assert ("no call has begun" in capsys.readouterr().err) != prints


def test_no_notice_while_no_rank_waits(monkeypatch, capsys):
    monkeypatch.setattr(hangs, "NOTICE_AFTER", 0.5)
    healthy(time.sleep, 2.5)
    assert "Still waiting" not in capsys.readouterr().err
