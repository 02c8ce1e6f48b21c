"""The replay against closed forms, on records that are written by hand, and then on real ranks."""

import itertools
import math
import os
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import labkit
from labkit.network.replay import LINKS, Network
from labkit.watch.record import NOBODY, ROW_TYPE, Group, Log, Record, Signature

quick = settings(max_examples=40, deadline=None, derandomize=True)
networks = st.builds(Network, st.floats(0.01, 1000), st.floats(0, 0.01))
sizes, durations = st.integers(0, 10**8), st.floats(0.001, 1)


class Script:
    """Writes one rank's rows. Its waits, and its time in line for a core, are long, and must leave no trace."""

    def __init__(self, rank, ranks):
        self.rank, self.world, self.rows, self.signatures, self.counts = rank, tuple(range(ranks)), [], {}, {}
        self.began = self.now = 100.0 + rank
        self.queued = self.cpu = 0.0

    def compute(self, seconds):
        self.now, self.queued, self.cpu = self.now + 3 * seconds, self.queued + 2 * seconds, self.cpu + seconds

    def sleep(self, seconds):
        self.now += seconds

    def start(self, op, nbytes=0, peer=NOBODY, members=None, dtype="float32", device="cpu"):
        group = Group("0", members or self.world, str(members))
        channel = (op, peer) if op in ("send", "recv") else group
        self.counts[channel] = self.counts.get(channel, 0) + 1
        number = self.signatures.setdefault(
            Signature(op, group=group, dtype=dtype, device=device), len(self.signatures)
        )
        row = np.zeros((), ROW_TYPE)
        row[["signature", "peer", "nbytes", "seq"]] = number, peer, nbytes, self.counts[channel]
        row[["start", "queued_start", "cpu_start"]] = self.now, self.queued, self.cpu
        row[["blocked", "end"]] = math.nan, math.nan
        self.rows.append(row)
        return row

    def wait(self, *rows):
        for row in rows:
            row[["blocked", "queued_blocked", "cpu_blocked"]] = self.now, self.queued, self.cpu
            self.now, self.queued, self.cpu = self.now + 0.7, self.queued + 0.2, self.cpu + 0.1
            row[["end", "queued_end", "cpu_end"]] = self.now, self.queued, self.cpu

    def call(self, *args, **kwargs):
        self.wait(self.start(*args, **kwargs))


def record_of(program, ranks):
    record = Record()
    for rank in range(ranks):
        program(script := Script(rank, ranks))
        rows = np.array(script.rows, ROW_TYPE)
        record.logs[rank] = Log("", rank, list(script.signatures), 0, len(rows), (0.0, script.queued), rows)
        record.lifetimes[rank] = script.began, script.now
    return record


def ends(record):
    return [end - record.origin for _, end in record.lifetimes.values()]


def close(expected):
    return pytest.approx(expected, abs=1e-9)


def wire(network, nbytes):
    return nbytes * 8 / (network.gbits * 1e9)


def ring(network, nbytes, ranks):
    return 2 * (ranks - 1) * (network.latency + wire(network, nbytes / ranks))


@pytest.mark.parametrize(
    ("op", "dtype", "latencies", "megabytes"),
    [
        ("all_reduce", "float32", 14, 14),
        ("all_reduce", "sparse float32", 7, 56),
        ("reduce_scatter_tensor", "float32", 7, 7),
        ("all_gather_into_tensor", "float32", 7, 56),
        ("broadcast", "float32", 3, 24),
        ("gather", "float32", 1, 56),
        ("all_to_all_single", "float32", 1, 7),
        ("barrier", "", 3, 0),
    ],
)
def test_each_call_of_8_megabytes_on_8_ranks_costs_what_its_algorithm_does(op, dtype, latencies, megabytes):
    record = record_of(lambda script: script.call(op, 8_000_000, dtype=dtype), 8)
    assert ends(Network(gbits=0.008, latency=0.01).replay(record)) == close([0.01 * latencies + megabytes] * 8)


@quick
@given(networks, st.data(), st.integers(1, 6))
def test_each_synchronous_step_takes_the_slowest_rank_and_one_ring(network, data, ranks):
    steps = data.draw(st.lists(st.tuples(st.lists(durations, min_size=ranks, max_size=ranks), sizes), max_size=5))

    def program(script):
        for seconds, nbytes in steps:
            script.compute(seconds[script.rank])
            script.call("all_reduce", nbytes)

    expected = sum(max(seconds) + ring(network, nbytes, ranks) for seconds, nbytes in steps)
    assert ends(network.replay(record_of(program, ranks))) == close([expected] * ranks)


@quick
@given(networks, st.lists(st.tuples(durations, sizes), min_size=1, max_size=8), st.integers(2, 5))
def test_buckets_overlap_backward_and_share_the_link(network, buckets, ranks):
    def program(script):
        handles = []
        for seconds, nbytes in buckets:
            script.compute(seconds)
            handles.append(script.start("all_reduce", nbytes))
        script.wait(*handles)

    full_at = itertools.accumulate(seconds for seconds, _ in buckets)
    costs = [ring(network, nbytes, ranks) for _, nbytes in buckets]
    expected = max(when + sum(costs[index:]) for index, when in enumerate(full_at))
    assert ends(network.replay(record_of(program, ranks))) == close([expected] * ranks)


@quick
@given(networks, durations, sizes, st.integers(2, 5), st.integers(1, 8))
def test_a_pipeline_fills_and_then_runs_at_the_pace_of_its_stages_or_its_links(network, seconds, nbytes, stages, count):
    def program(script):
        first, last = script.rank == 0, script.rank == stages - 1
        inputs, sent = [] if first else [script.start("recv", nbytes, script.rank - 1) for _ in range(count)], []
        for index in range(count):
            script.wait(*inputs[index : index + 1])
            script.compute(seconds)
            sent += [] if last else [script.start("send", nbytes, script.rank + 1)]
        script.wait(*sent)

    fill = stages * seconds + (stages - 1) * (network.latency + wire(network, nbytes))
    expected = fill + (count - 1) * max(seconds, wire(network, nbytes))
    assert ends(network.replay(record_of(program, stages)))[-1] == close(expected)


@quick
@given(networks, sizes, st.integers(2, 6))
def test_messages_between_all_pairs_share_each_direction_of_each_link(network, nbytes, ranks):
    def program(script):
        others = [other for other in range(ranks) if other != script.rank]
        script.wait(*[script.start(op, nbytes, other) for op in ("send", "recv") for other in others])

    expected = network.latency + (ranks - 1) * wire(network, nbytes)
    assert max(ends(network.replay(record_of(program, ranks)))) == close(expected)


@pytest.mark.parametrize(("groups", "seconds"), [([(0, 1), (2, 3)], [1, 1, 1, 1]), ([(0, 1), (1, 2)], [1, 2, 2, 0])])
def test_groups_hold_each_other_up_only_where_they_share_a_rank(groups, seconds):
    def program(script):
        script.wait(*[script.start("all_reduce", 10**6, members=group) for group in groups if script.rank in group])

    assert ends(Network(0.008, 0).replay(record_of(program, 4))) == close(seconds)


@pytest.mark.parametrize("compute", [0, 1])
@pytest.mark.parametrize("sleeps", [[0.5] * 6, [0, 0, 0.5, 0, 0, 0], [0, 5, 0, 0, 0.1, 0]])
def test_a_stall_is_kept_however_long_the_rank_has_queued_for_a_core(compute, sleeps):
    def program(script):
        for seconds in sleeps:
            script.compute(compute)
            script.sleep(seconds)
            script.call("barrier")

    assert ends(Network(latency=0).replay(record_of(program, 2))) == close([6 * compute + sum(sleeps)] * 2)


def two_steps(script):
    for _ in range(2):
        script.compute(1 + script.rank)
        script.call("all_reduce", 10**6)


def test_the_clock_maps_any_measured_time_and_the_record_is_left_as_it_was():
    record = record_of(two_steps, 2)
    before = record.logs[0].rows.tobytes()
    replayed, clock = Network(0.008, 0).replay_with_clock(record)
    assert clock(0, np.array([99, 100, 101.5, 103, 103.7, 107.4, 108.4])) == close([99, 100, 100.5, 101, 103, 106, 107])
    assert clock(1, 101.0) == close(100)
    assert replayed.table.query("rank == 0")["waited"].tolist() == close([1, 1])
    assert (record.network, replayed.network) == ("", "0.008 Gbit/s, 0 µs")
    assert record.logs[0].rows.tobytes() == before


@quick
@given(networks, networks)
def test_a_replay_of_a_replay_is_a_replay_of_the_run(one, other):
    record = record_of(two_steps, 3)
    assert ends(other.replay(one.replay(record))) == close(ends(other.replay(record)))


def ahead_of_a_gather(script):
    """gloo lets rank 1 out of the gather before rank 2 has come."""
    if script.rank == 2:
        script.call("recv", 4, 1)
    script.call("gather", 4, 0)
    if script.rank == 1:
        script.call("send", 4, 2)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda script: script.start("all_reduce"), "never seen to end"),
        (lambda script: script.call("all_reduce", device="cuda"), "on a GPU"),
        (lambda script: script.rank or script.call("send", 4, 1), "send #1 to rank 1 .* cannot be paired"),
        (lambda script: script.call("all_shuffle"), "does not know what all_shuffle costs"),
        (ahead_of_a_gather, "that is a deadlock"),
    ],
)
def test_what_cannot_be_modelled_is_refused(program, reason):
    with pytest.raises(ValueError, match=reason):
        Network().replay(record_of(program, 3))


def test_an_unwatched_or_cut_record_is_refused():
    record = record_of(two_steps, 2)
    with pytest.raises(ValueError, match="watch=True"):
        Network().replay(replace(record, watched=False))
    record.logs[1] = replace(record.logs[1], rows=record.logs[1].rows[1:], first_index=1)
    with pytest.raises(ValueError, match="cut from the record"):
        Network().replay(record)


@pytest.mark.parametrize(
    "bad", [{"gbits": 0}, {"gbits": math.nan}, {"gbits": "home"}, {"latency": -1}, {"latency": None}]
)
def test_a_bad_figure_is_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        Network(**bad)


def test_links_by_name():
    assert str(Network.named("home")) == "home (0.84 Gbit/s, 102 µs)"
    with pytest.raises(ValueError, match=", ".join(LINKS)):
        Network.named("wifi")


SLOW = Network(gbits=8e-9, latency=0)  # a byte a second, beside which the ranks' real compute is nothing


@pytest.mark.parametrize(("hook", "bytes_each"), [(None, 4), (fp16_compress_hook, 2)])
def test_real_ddp_waits_for_every_bucket_before_its_next_step(hook, bytes_each):
    def steps():
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(100, 100) for _ in range(3))), bucket_cap_mb=0.01)
        if hook:
            model.register_comm_hook(None, hook)
        for _ in range(3):
            loss = model(torch.ones(1, 100)).sum()
            with labkit.span("backward"):
                loss.backward()

    spans = SLOW.replay(labkit.run(steps)._record).table.query("kind == 'span'")
    assert (spans["end"] - spans["start"]).tolist() == pytest.approx([3 * 10_100 * bytes_each] * 6, rel=1e-3)


def test_a_wait_counts_even_if_the_real_call_had_already_ended():
    def late_wait():
        handle = dist.all_reduce(torch.ones(10_000), async_op=True)
        time.sleep(0.1)
        with labkit.span("wait"):
            handle.wait()

    spans = SLOW.replay(labkit.run(late_wait)._record).table.query("kind == 'span'")
    assert (spans["end"] - spans["start"]).tolist() == pytest.approx([40_000] * 2, rel=1e-3)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux counts the wait for a core")
def test_real_ranks_keep_their_compute_and_their_sleep_but_not_their_wait_for_a_core():
    def crowded(core):
        os.sched_setaffinity(0, {core})
        dist.barrier()
        with labkit.span("work"):
            until = time.thread_time() + 0.1
            while time.thread_time() < until:
                pass
            time.sleep(0.05)

    record = labkit.run(crowded, min(os.sched_getaffinity(0)), ranks=4)._record
    measured, modelled = (
        each.table.query("kind == 'span'").eval("end - start") for each in (record, SLOW.replay(record))
    )
    assert modelled.min() > 0.145
    assert modelled.sum() < measured.sum() - 0.3  # three of the four stand in line at any time


def test_real_calls_from_a_thread_are_refused():
    def threaded():
        thread = threading.Thread(target=dist.barrier)
        thread.start()
        thread.join()

    with pytest.raises(ValueError, match="barrier #1 .* another thread"):
        SLOW.replay(labkit.run(threaded)._record)
