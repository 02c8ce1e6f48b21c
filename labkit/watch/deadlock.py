"""Decide from the ranks' statuses whether some of them will wait for ever.

A rank is stuck when it waits for a call whose missing members will never make it, because they have finished or are
stuck themselves. A rank may leave a gather or a broadcast before the others have come, so the stuck ranks must also
have stood still, using no CPU, for a moment.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Self

from labkit.common.words import PARENT, counted, name_ranks
from labkit.watch.findings import Finding, Site, site_at
from labkit.watch.record import GROUP_MAKING, NOBODY, POINT_TO_POINT, Call, message_channel
from labkit.watch.status import Ending, Status

STILL_SECONDS = 0.25
_IDLE_SHARE = 0.1  # of one core; gloo's threads poll a little even when nothing happens
DDP_BUFFERS = (
    "A forward pass through the wrapper broadcasts the model's buffers, so every rank must make it, and in training "
    "take as many batches. To use the model on one rank alone, as in an evaluation, call model.module."
)


class Statuses(dict[int, Status]):
    """Those of the ranks that answered, at one moment."""

    @classmethod
    def at_end(cls, endings: Mapping[int, Ending | None]) -> Self:
        return cls({rank: ending.status for rank, ending in endings.items() if ending and ending.status})

    @functools.cached_property
    def _behind(self) -> dict[tuple[str, int], list[int]]:
        return {}  # a thousand ranks may wait in one call

    def missing(self, call: Call) -> list[int]:
        """The ranks that have yet to make their side of the call."""
        if call.op == "recv" and call.peer == NOBODY:
            channels = {rank: message_channel(call.group, rank, call.rank, call.tag) for rank in call.partners}
            sent = any(self._count(rank, key) > self._count(call.rank, key) for rank, key in channels.items())
            return [] if sent else call.partners
        if call.op == "send" and call.peer in self:
            any_source = message_channel(call.group, NOBODY, call.peer, call.tag)
            if any(other.channel == any_source for other in self[call.peer].open):
                return []
        channel = call.channel
        if call.op in POINT_TO_POINT or (channel, call.seq) not in self._behind:
            self._behind[channel, call.seq] = [rank for rank in call.partners if self._count(rank, channel) < call.seq]
        return self._behind[channel, call.seq]

    def _count(self, rank: int, channel: str) -> int:
        return self[rank].counts.get(channel, 0) if rank in self else 0


def is_idle(samples: list[Status]) -> bool:
    first, last = samples[0], samples[-1]
    seconds = last.taken - first.taken
    if all(sample.spins and not sample.has_free_thread for sample in samples):  # so its CPU time is no sign of work
        return seconds >= STILL_SECONDS
    always_runnable = frozenset.intersection(*(sample.runnable for sample in samples))
    return seconds >= STILL_SECONDS and last.cpu - first.cpu <= _IDLE_SHARE * seconds and not always_runnable


def find_stuck(history: list[Statuses], finished: Collection[int]) -> dict[int, Call]:
    """`history` holds rounds of statuses from all the ranks, oldest first."""
    now, finished = history[-1], set(finished)
    if len(history) < 3 or not all(status.all_paired for status in now.values()):
        return {}

    def has_left(rank: int, call: Call) -> bool:
        return rank not in now or rank in finished or call.group.key in now[rank].left

    stuck, on_gpu = set(), {}
    for rank in now.keys() - finished:
        samples = [statuses[rank] for statuses in history]
        if any(sample.events != now[rank].events for sample in samples):
            continue
        if all(sample.waits and sample.main_is_blocked for sample in samples) and is_idle(samples):
            stuck.add(rank)
        for call in now[rank].on_gpu:  # a wait on a GPU is not seen, but this one can never end
            if (absent := now.missing(call)) and all(has_left(other, call) for other in absent):
                on_gpu[rank] = call

    def is_hopeless(call: Call) -> bool:
        absent = now.missing(call)
        return bool(absent) and all(
            has_left(rank, call) or (rank in stuck and not now[rank].has_free_thread) for rank in absent
        )

    def waits_in_vain(rank: int) -> bool:
        return bool(now[rank].waits) and all(is_hopeless(call) for wait in now[rank].waits for call in wait)

    while freed := {rank for rank in stuck if not waits_in_vain(rank)}:
        stuck -= freed
    # Once there is a deadlock, the report takes in the ranks that have only just joined it.
    while stuck and (late := set(filter(waits_in_vain, now.keys() - stuck - finished))):
        stuck |= late
    return on_gpu | {rank: now[rank].waits[0][0] for rank in sorted(stuck)}


def all_wait(history: list[Statuses], finished: Collection[int]) -> bool:
    """Whether every process that is left waits for another, one at least on a queue, a lock or a join.

    That is a deadlock only if these are all the processes that could end such a wait, which the caller must know.
    """
    now = history[-1]
    running = [[statuses.get(rank) for statuses in history] for rank in now.keys() - set(finished)]

    def is_blocked(samples: list) -> bool:
        return (
            all(one and one.all_wait and (one.ipc_wait or one.main_is_blocked) for one in samples)
            and len({(one.events, one.place, one.ipc_wait) for one in samples}) == 1
            and all(now.missing(call) for wait in samples[-1].waits for call in wait)
            and is_idle(samples)
        )

    return len(history) > 3 and any(last and last.ipc_wait for *_, last in running) and all(map(is_blocked, running))


def unpaired(statuses: Statuses) -> dict[int, Call]:
    """Of ranks that have all finished: a call that some of its members never made, even if it failed or was dropped."""
    return {
        rank: call
        for rank, status in statuses.items()
        for call in [*status.latest, *reversed(status.open)]
        if statuses.missing(call) or (call.op == "recv" and call.peer == NOBODY)
    }


def deadlock_finding(stuck: dict[int, Call], statuses: Statuses, finished: dict[int, str]) -> Finding:
    """`finished` says of each rank that is not running how it ended."""
    awaited = {other for call in stuck.values() for other in statuses.missing(call)}
    gone = sorted(awaited - stuck.keys())
    first = min(stuck.values(), key=lambda call: (not set(statuses.missing(call)) & set(gone), call.start))
    others = {
        rank: finished.get(rank, "destroyed the group" if rank in statuses else "was never started") for rank in gone
    }
    if gone:
        waiting = [rank for rank, call in stuck.items() if set(statuses.missing(call)) & set(gone)]
        never = "will never come" if any(rank not in statuses for rank in gone) else "finished without making this call"
        who = f"{name_ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'} for {name_ranks(gone)}, which {never}"
    else:
        who = f"{name_ranks(stuck)} wait for each other"
    after = f" after {counted(first.seq - 1, 'matching call')}" if first.seq > 1 else ""
    return Finding(
        "deadlock",
        f"Deadlock{after}: {who}.",
        [call.site() for call in stuck.values()],
        _hint(first, list(stuck.values()), gone, statuses),
        _others=others,
        _marked=frozenset((call.rank, call.index) for call in stuck.values()),
    )


def _hint(first: Call, calls: list[Call], gone: list[int], statuses: Statuses) -> str:
    """The rule that these calls break. Why the program broke it is for the stacks and values to show."""
    ops, origin = {call.op for call in calls}, first.origin
    if any(rank not in statuses for rank in gone):
        return f"Only {counted(len(statuses.keys() - {PARENT}), 'rank')} started. Pass that number as world_size."
    if "init_process_group" in ops:
        return "Every rank must call init_process_group, with the same world_size and port, and its own rank."
    if ops & set(GROUP_MAKING):
        return "Every rank must call new_group for every group, in the same order, even for groups that it is not in."
    if origin == "DDP set-up":
        return "DDP() is itself a collective: wrap the model on every rank, at the same point."
    if origin == "DDP buffers":
        return DDP_BUFFERS
    if origin.startswith("DDP") and gone:
        return (
            f"{name_ranks(gone).capitalize()} ran fewer backward passes through this wrapper. DDP needs the same "
            "number on every rank, so the ranks must take as many batches, and skip or stop together."
        )
    if ops == {"send"} and not gone:
        return "send blocks until the other side receives. Let one side receive first, or use batch_isend_irecv."
    if ops == {"recv"} and not gone:
        return "Every rank waits to receive before it sends. Let one side send first, or use batch_isend_irecv."
    if first.op in POINT_TO_POINT:
        return "Each send needs one recv on the other rank, with the same tag and group, before either waits elsewhere."
    if gone:
        return "Every member of the group must make every collective, so the ranks must skip it, or stop, together."
    return "The ranks reach their calls in different orders. Make calls that share ranks in one order everywhere."


def whereabouts(statuses: Statuses, finished: Collection[int]) -> list[Site]:
    """A site for each rank that is still running."""
    sites = []
    for rank, status in sorted(statuses.items()):
        if rank not in finished and status.place:
            calls = status.waits[0] if status.waits else status.open
            doing = f"{'waits in' if status.waits else 'has begun'} {calls[0]}" if calls else status.ipc_wait or "is at"
            sites.append(site_at(rank, status.place, doing))
    return sites
