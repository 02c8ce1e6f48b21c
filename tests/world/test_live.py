import gc
import itertools
import os
import signal
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import alive, diagnose, eventually, healthy, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit
from labkit.world import recovery

ship_by_value(__name__)


def remember(value):
    global kept
    kept = value + dist.get_rank()


def total(value):
    dist.all_reduce(tensor := torch.tensor([value]))
    return tensor.item()


def exchange(value):
    message = torch.tensor([value])
    dist.recv(message.zero_(), 0) if dist.get_rank() else dist.send(message, 1)
    return message.item()


@pytest.fixture
def world():
    with labkit.World(timeout=60) as live:
        live.run(remember, 10)
        yield live


@pytest.fixture(params=[True, False], ids=["watched", "unwatched"])
def any_world(request):
    with labkit.World(timeout=60, watch=request.param) as live:
        live.run(remember, 10)
        yield live


def test_the_same_ranks_keep_their_variables(world):
    assert world.run(os.getpid).values == world.run(os.getpid).values
    assert world.run(lambda: kept * 2).values == [20, 22]
    world.run(remember, 50, on=1)
    assert world["kept"] == [10, 51]
    with pytest.raises(KeyError, match="No rank has a variable 'absent'"):
        world["absent"]


def test_each_result_holds_only_its_own_calls(world):
    world.run(total, 1.0)
    calls = world.run(exchange, 1.0).calls
    assert sorted(calls["op"]) == ["recv", "send"]


@pytest.mark.parametrize("failing", [[0, 1], [1]])
def test_an_error_with_no_call_in_flight_keeps_the_variables(any_world, failing):
    finding = diagnose("error", lambda: total(1.0) / (dist.get_rank() not in failing), launch=any_world.run)
    assert [site.rank for site in finding.sites] == failing and "kept their variables" in finding.hint
    assert any_world["kept"] == [10, 11] and any_world.run(total, 1.0).values == [2.0, 2.0]


def test_a_value_that_cannot_travel_keeps_the_variables(world):
    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(TypeError, match="Cannot send"):
        world.run(id, threading.Lock())
    diagnose("error", threading.Lock, launch=world.run)
    diagnose("error", id, Unreadable(), launch=world.run)
    assert world["kept"] == [10, 11]


def assert_usable(world):
    assert healthy(total, 1.0, launch=world.run) == [2.0, 2.0]
    assert healthy(exchange, 1.0, launch=world.run) == [1.0, 1.0]


def assert_restarted(world, finding):
    assert "variables are gone" in finding.hint
    with pytest.raises(KeyError):
        world["kept"]
    assert_usable(world)


def assert_freed(world, finding):
    assert "kept their variables" in finding.hint and "must be made again" in finding.hint
    assert world["kept"] == [10, 11]
    assert_usable(world)


def skip_a_backward_pass():
    model = DDP(nn.Linear(1, 1))
    loss = model(torch.ones(1))
    dist.get_rank() or loss.backward()


@pytest.mark.parametrize(
    "kind, fn",
    [
        ("mismatch", lambda: dist.all_reduce(torch.ones(1 + dist.get_rank()))),
        ("deadlock", lambda: dist.get_rank() or total(100.0)),
        ("deadlock", lambda: dist.recv(torch.ones(1), 1 - dist.get_rank())),
        ("deadlock", lambda: dist.get_rank() or dist.new_group()),
        ("deadlock", skip_a_backward_pass),
    ],
    ids=["mismatch", "all_reduce", "recv", "new_group", "backward"],
)
def test_stuck_ranks_are_freed_and_watched_as_before(world, kind, fn):
    for _ in range(2):
        assert_freed(world, diagnose(kind, fn, launch=world.run))


def test_a_death_restarts_the_world(world):
    assert_restarted(world, diagnose("crash", lambda: os._exit(1) if dist.get_rank() else total(1.0), launch=world.run))


def test_an_error_that_leaves_a_peer_waiting(any_world):
    finding = diagnose("error", lambda: total(100.0 / dist.get_rank()), launch=any_world.run, timeout=20)
    assert_freed(any_world, finding)


def test_what_belongs_to_the_old_groups_is_named_and_other_connections_are_left(world):
    def cell(source):
        return world.run(lambda: exec(source, vars(sys.modules["__main__"])))

    cell(
        "import socket, torch, torch.distributed as dist\n"
        "from torch.nn.parallel import DistributedDataParallel as DDP\n"
        "server = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(server.getsockname())\n"
        "other_end, _ = server.accept(); pair = dist.new_group(); model = DDP(torch.nn.Linear(1, 1))"
    )
    with pytest.raises(labkit.WorldError, match="made again: model and pair"):
        cell("dist.get_rank() or dist.barrier(pair)")
    with pytest.raises(labkit.WorldError, match="made again: model and pair"):
        cell("model(torch.ones(1)).backward()")
    cell("client.send(b'x'); assert other_end.recv(1) == b'x'")
    cell("model = DDP(model.module); model.zero_grad(); model(torch.ones(1) * dist.get_rank()).backward()")
    assert [model.weight.grad.item() for model in world["model"]] == [0.5, 0.5]


def test_an_interrupt_keeps_the_variables(world, capsys):
    def main(caller):
        dist.barrier()
        if dist.get_rank():
            os.kill(caller, signal.SIGUSR1)
            threading.Event().wait()
        dist.barrier()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        world.run(main, os.getpid())
    signal.signal(signal.SIGUSR1, before)
    assert "kept their variables" in capsys.readouterr().err and world["kept"] == [10, 11]
    assert_usable(world)


def test_an_interrupt_leaves_no_value_behind(world):
    def interrupt_once_rank_0_has_returned():
        if world._launch.ranks[0].ending:
            raise KeyboardInterrupt

    def main():
        return dist.get_rank() and threading.Event().wait()

    before = psutil.Process().num_fds()
    with pytest.raises(KeyboardInterrupt):
        world._perform(main, (), None, None, interrupt_once_rank_0_has_returned)
    assert psutil.Process().num_fds() == before


def test_a_rank_that_cannot_be_freed_restarts_the_world(world, monkeypatch):
    monkeypatch.setattr(recovery, "_PATIENCE", 0.2)
    assert_restarted(world, diagnose("timeout", lambda: sum(itertools.count()), launch=world.run, timeout=0.1))


def leave(call):
    global handle
    handle = call()


@pytest.mark.parametrize(
    "rank, call",
    [
        (0, lambda: dist.all_reduce(torch.tensor([100.0]), async_op=True)),
        (0, lambda: dist.isend(torch.tensor([100.0]), 1)),
        (1, lambda: dist.irecv(torch.ones(1), 0)),
        (1, lambda: dist.irecv(torch.ones(1))),
    ],
    ids=["all_reduce", "isend", "irecv", "irecv from any"],
)
def test_a_call_left_in_flight_never_pairs_with_a_later_one(any_world, rank, call):
    result = pytest.raises(labkit.WorldError, any_world.run, leave, call, on=rank).value.result
    assert result.findings[0].kind == "deadlock" and [site.rank for site in result.findings[0].sites] == [rank]
    assert_freed(any_world, result.findings[0])


def test_the_same_error_everywhere_may_still_leave_a_call(any_world):
    def main():
        dist.get_rank() or leave(lambda: dist.all_reduce(torch.tensor([100.0]), async_op=True))
        raise KeyError

    assert_freed(any_world, diagnose("error", main, launch=any_world.run))


def test_an_unwatched_world_neither_records_nor_compares():
    with labkit.World(watch=False) as world:
        result = world.run(lambda: dist.broadcast(torch.ones(2 + 2 * dist.get_rank())[::2], 0))
        assert result.findings == [] and result.calls.empty


def test_a_matched_call_may_be_waited_for_later(world):
    healthy(leave, lambda: dist.all_reduce(torch.ones(1), async_op=True), launch=world.run)
    assert healthy(lambda: handle.wait(), launch=world.run) == [True, True]


def test_a_collective_on_some_ranks_only(world):
    assert "was not asked to run this\n" in str(diagnose("deadlock", total, 1.0, on=[1], launch=world.run))


def test_a_timeout_keeps_the_variables(world):
    assert_freed(world, diagnose("timeout", lambda: threading.Event().wait(), launch=world.run, timeout=0.1))


def test_a_rank_that_died_between_calls(world):
    pid = world.run(os.getpid).values[1]
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not alive([pid]))
    assert_restarted(world, diagnose("crash", int, launch=world.run))


def test_drift_is_reported_once(world):
    def wrap():
        global model
        model = DDP(nn.Linear(1, 1))

    healthy(wrap, launch=world.run)
    diagnose("drift", lambda: model.module.bias.data.add_(dist.get_rank()), launch=world.run)
    healthy(int, launch=world.run)


def test_closing_restarting_and_forgetting():
    world = labkit.World(ranks=3)
    first = world.run(os.getpid).values
    world.close()
    assert not alive(first) and "closed" in repr(world)
    with pytest.raises(RuntimeError, match="closed"):
        world.run(int)
    world.restart()
    second = world.run(os.getpid).values
    assert alive(second) == second
    del world
    gc.collect()
    assert not alive(second)


@pytest.mark.parametrize("on", [2, -1, [], [0, 5], "0"])
def test_bad_ranks_to_address(on):
    with labkit.World(ranks=2) as world, pytest.raises((ValueError, TypeError), match="rank"):
        world.run(int, on=on)
