import contextlib
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, outcome, ship_by_value, sources
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from labkit.watch.deadlock import Statuses, find_stuck
from labkit.watch.record import Call, Group, Signature
from labkit.watch.status import Status
from labkit.world import hangs

ship_by_value(__name__)


def through_a_future():
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def through_a_functional_collective():
    functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).tolist()


def in_a_thread():
    thread = threading.Thread(target=lambda: dist.barrier())
    thread.start()
    thread.join()


def in_a_thread_pool():
    ThreadPoolExecutor(2).submit(lambda: dist.barrier()).result()


def from_any_source():
    dist.recv(torch.ones(1))


def in_an_object_collective():
    dist.all_gather_object([None, None], "mine")


def in_a_monitored_barrier():
    dist.monitored_barrier()


def in_new_group():
    dist.new_group([0, 1])


def in_the_wrapper():
    DDP(nn.Linear(1, 1))


def with_loader_workers():
    for batch in DataLoader(range(100), num_workers=1):
        dist.all_reduce(batch)


@pytest.mark.parametrize(
    "wait",
    [
        *(through_a_future, through_a_functional_collective, in_a_thread, in_a_thread_pool, from_any_source),
        *(in_an_object_collective, in_a_monitored_barrier, in_new_group, in_the_wrapper, with_loader_workers),
    ],
)
def test_waiting_for_a_rank_that_has_returned(wait):
    finding = diagnose("deadlock", lambda: None if dist.get_rank() else wait())
    assert "rank 0 waits for rank 1" in finding.summary
    (site,) = finding.sites
    assert site.rank == 0 and site.filename == __file__
    assert 0 < site.lineno - wait.__code__.co_firstlineno <= 2


def test_a_ring_in_which_everyone_receives_first():
    def main():
        dist.recv(torch.ones(1), (dist.get_rank() - 1) % 4)

    finding = diagnose("deadlock", main, ranks=4)
    assert "ranks 0 to 3 wait for each other" in finding.summary and "irecv" in finding.hint
    assert [site.doing.partition(",")[0] for site in finding.sites] == [f"recv #1 from rank {n}" for n in (3, 0, 1, 2)]


def test_a_cycle_through_three_groups():
    def main():
        groups = [dist.new_group(sorted([rank, (rank + 1) % 3])) for rank in range(3)]
        dist.barrier(groups[dist.get_rank()])

    finding = diagnose("deadlock", main, ranks=3)
    assert len(finding.sites) == 3 and "different orders" in finding.hint


def test_a_message_against_a_collective():
    def main():
        if dist.get_rank():
            dist.send(torch.ones(1), 0)
        dist.barrier()

    assert sources(diagnose("deadlock", main)) == {0: "dist.barrier()", 1: "dist.send(torch.ones(1), 0)"}


def test_tags_that_differ():
    def main():
        dist.recv(torch.ones(1), 0, tag=2) if dist.get_rank() else dist.send(torch.ones(1), 1, tag=1)

    finding = diagnose("deadlock", main)
    assert "same tag" in finding.hint and "tag 1" in str(finding) and "tag 2" in str(finding)


def test_one_message_too_few_for_a_server():
    def main():
        for _ in range(3 if dist.get_rank() == 0 else 1):
            dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1))

    assert "rank 0 waits for ranks 1 and 2" in diagnose("deadlock", main, ranks=3).summary


def test_one_message_too_many_for_a_server():
    def main():
        dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1))

    (site,) = diagnose("deadlock", main, ranks=3).sites
    assert site.doing.startswith("send #1 to rank 0")


def test_a_deadlock_in_one_group_while_another_rank_lives_on():
    def main():
        if dist.get_rank() == 2:
            threading.Event().wait(600)
        dist.send(torch.ones(1), 1 - dist.get_rank())

    assert set(sources(diagnose("deadlock", main, ranks=3))) == {0, 1}


def test_a_deadlock_while_the_other_ranks_keep_making_calls():
    def main():
        busy = dist.new_group([2, 3])
        while dist.get_rank() >= 2:
            dist.barrier(busy)
        dist.send(torch.ones(1), 1 - dist.get_rank())

    assert set(sources(diagnose("deadlock", main, ranks=4))) == {0, 1}


def test_a_rank_that_has_only_just_joined_the_deadlock_is_in_it():
    world = Group("0", (0, 1, 2), "world")

    def status(rank, seconds, waiting):
        call = Call(rank, Signature("barrier", group=world), seq=1)
        waits = {"waits": [[call]], "main_is_blocked": True, "counts": {call.channel: 1}} if waiting else {}
        return Status(rank, taken=seconds, all_paired=True, **waits)

    def history(since):
        return [Statuses({rank: status(rank, at, at >= since[rank]) for rank in range(3)}) for at in range(3)]

    assert set(find_stuck(history([0, 2, 9]), finished=[2])) == {0, 1}
    assert set(find_stuck(history([2, 2, 9]), finished=[2])) == set()


def test_uneven_batches_with_several_buckets_on_three_ranks():
    def main():
        model = DDP(nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), bucket_cap_mb=0.01)
        for _ in range(3 if dist.get_rank() == 1 else 4):
            model(torch.ones(1, 64)).sum().backward()

    finding = diagnose("deadlock", main, ranks=3)
    assert set(sources(finding)) == {0, 2} and "Rank 1 ran fewer backward passes" in finding.hint


@contextlib.contextmanager
def barrier_on_exit():
    try:
        yield
    finally:
        dist.barrier()


def step():
    if dist.get_rank() == 1:
        raise KeyError("label")
    dist.all_reduce(torch.ones(1))


def with_finally():
    try:
        step()
    finally:
        dist.barrier()


def with_a_context_manager():
    with barrier_on_exit():
        step()


def with_reraise():
    try:
        step()
    except KeyError:
        dist.send(torch.ones(1), 0)
        raise


@pytest.mark.parametrize("main", [with_finally, with_a_context_manager, with_reraise])
def test_an_exception_outranks_the_call_that_holds_it_up(main):
    finding = diagnose("error", main)
    assert finding.summary == "Rank 1 raised KeyError: 'label'"
    assert sources(finding) == {1: 'raise KeyError("label")'}


def test_an_exception_that_was_caught_is_not_blamed():
    def main():
        try:
            step()
        except KeyError:
            dist.barrier()

    assert "operation" in diagnose("mismatch", main).summary


def test_a_users_own_connection_error_is_not_taken_for_a_return():
    def main():
        if dist.get_rank():
            raise ConnectionRefusedError(111, "Connection refused")
        dist.barrier()

    assert "Rank 1 raised ConnectionRefusedError" in diagnose("error", main).summary


def test_an_exit_outranks_the_deadlock():
    finding = diagnose("error", lambda: sys.exit(3) if dist.get_rank() else dist.barrier())
    assert finding.summary == "Rank 1 exited with SystemExit(3)"


def test_a_wait_that_cannot_be_judged_gets_a_notice_and_goes_on(monkeypatch):
    noticed, notices = multiprocessing.get_context("spawn").Event(), []
    monkeypatch.setattr(hangs, "NOTICE_AFTER", 0.3)
    monkeypatch.setattr(hangs, "notice", lambda text: (notices.append(text), "barrier" in text and noticed.set()))

    def main():
        if dist.get_rank():
            noticed.wait(120)
        dist.barrier()

    assert outcome(main).findings == []
    assert "waits in barrier #1" in notices[-1] and "dist.barrier()" in notices[-1] and "noticed.wait(" in notices[-1]


def test_a_users_own_connection_error_is_not_taken_for_an_echo():
    raised = multiprocessing.get_context("spawn").Event()

    def main():
        if dist.get_rank():
            raised.wait()
            time.sleep(0.2)
            raise ValueError("a later error")
        raised.set()
        raise RuntimeError("my database: Connection refused")

    assert diagnose("error", main).summary == "Rank 0 raised RuntimeError: my database: Connection refused"
