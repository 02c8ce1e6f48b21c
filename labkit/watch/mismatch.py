"""Word the finding for ranks that reached the same call on different terms."""

from collections.abc import Callable
from itertools import islice

from labkit.common.words import counted, listed, name_ranks
from labkit.watch.deadlock import DDP_BUFFERS, Statuses
from labkit.watch.findings import Finding, Site
from labkit.watch.operators import FAMILY
from labkit.watch.record import GROUP_MAKING, POINT_TO_POINT, Call, Record

DIFFERENT_MODELS = ("DDP expects same model across all ranks", "of the same param in process 0")
_LOOK_BACK = 1000
_ASPECTS: dict[str, Callable[[Call], object]] = {
    "operation": lambda call: FAMILY.get(call.op, call.op),
    "group membership": lambda call: call.group.members,
    "dtype": lambda call: call.signature.dtype,
    "size": lambda call: None if call.op.startswith("all_to_all") else call.size,
    "root": lambda call: None if call.op in POINT_TO_POINT else call.peer,
    "reduce op": lambda call: call.signature.reduce_op,
}
_BY_ORDER = (
    "Calls pair up by their order alone, so every rank must make the same ones in the same order. Where one rank "
    "makes a call that another does not, each meets the wrong partner."
)
_BY_ELEMENT = (
    "A reduction combines the tensors element by element, so each element must stand for the same thing on every rank, "
    "and padding would only combine unrelated ones. If each rank has its own set of rows or gradients, reduce the "
    "whole set with zeros for what is missing, use a sparse tensor (as nn.Embedding(sparse=True) gives), or exchange "
    "the ids first."
)
_HINTS = {
    "operation": _BY_ORDER,
    "group membership": "Every rank must call new_group for every group, with the same ranks and in the same order, "
    "even for groups that it is not in.",
    "dtype": "Only bytes travel, and each rank would read them as its own type. Use one dtype on every rank.",
    "size": "Every rank must pass the same number of elements. Exchange the lengths first, or send the values as "
    "objects, as all_gather_object and broadcast_object_list do.",
    "root": "Every rank must name the same root: src and dst say who the root is, not who is calling.",
    "reduce op": "Pass the same op on every rank.",
    "splits": "What one rank sends to another must be what that rank expects from it. Exchange the counts first, with "
    "an all_to_all_single of their own.",
    "parameter": "The gradients of different parameters were about to be added together. Reduce every parameter's "
    "gradient on every rank in one order, such as that of model.parameters(), with zeros for a missing one.",
    "port": "Every rank must use the same MASTER_PORT. Choose it once, before the ranks start.",
    "ranks that they take": "Each process must pass its own rank to init_process_group.",
}


def mismatch_finding(stopped: Call, statuses: Statuses, record: Record, outlines: dict[int, dict]) -> Finding:
    """`outlines` are of the models that DDP is busy wrapping."""
    # The record has the calls of ranks that do not answer, or have gone on; only a status has a call's detail.
    known = [call for rank in record.logs for call in islice(record.calls(rank), _LOOK_BACK)]
    known += [call for status in statuses.values() for call in status.latest + status.open]
    calls = {
        call.rank: call for call in [*known, stopped] if (call.channel, call.seq) == (stopped.channel, stopped.seq)
    }
    calls = dict(sorted(calls.items()))
    sites = [call.site() for call in calls.values()]
    if all(call.origin == "DDP set-up" for call in calls.values()) and (finding := different_models(outlines, sites)):
        return finding

    aspects = [name for name, read in _ASPECTS.items() if len({read(call) for call in calls.values()}) > 1]
    if "operation" in aspects:
        aspects = ["operation"]  # the other differences follow from it
    elif not aspects and stopped.op in GROUP_MAKING:
        ports = {call.detail.partition(",")[0] for call in calls.values()}
        aspects = ["port" if len(ports) > 1 else "ranks that they take"]
    elif not aspects and stopped.detail.startswith(("the gradient of", "for ")):
        aspects = ["parameter"]
    elif not aspects:
        aspects = ["splits" if stopped.detail else "size"]
    sites += [status.waits[0][0].site() for rank, status in statuses.items() if rank not in calls and status.waits]
    after = f" after {counted(stopped.seq - 1, 'matching call')}" if stopped.seq > 1 else ""
    what = f"{name_ranks(calls)} disagree on the {listed(aspects)}"
    hint = _hint(aspects[0], list(calls.values()))
    is_one_line = len({(call.place, call.origin) for call in calls.values()}) == 1
    is_about_the_call = hint in (_HINTS[aspects[0]], _BY_ELEMENT) and hint != _BY_ORDER
    if not is_one_line and is_about_the_call and stopped.op not in POINT_TO_POINT + GROUP_MAKING:
        what = f"calls from different lines meet, and {what}"
        hint = f"{_BY_ORDER}\nIf these lines are meant to meet: {hint[0].lower()}{hint[1:]}"
    return Finding(
        "mismatch",
        f"Mismatch{after}: {what}.",
        sorted(sites, key=lambda site: site.rank),
        hint,
        _marked=frozenset((call.rank, call.index) for call in calls.values()),
    )


def _hint(aspect: str, calls: list[Call]) -> str:
    origins = {call.origin for call in calls}
    if origins == {"FSDP"}:
        return (
            "FSDP gathers each sharded module as it is called, so every rank must call the same modules in the same "
            "order. If a rank's batch has no use for one, call it on a dummy input and add its output times zero."
        )
    if "DDP buffers" in origins and len(origins) > 1:
        return DDP_BUFFERS
    if origins & {"DDP gradients", "DDP bucket order"}:
        return (
            "Calls pair up by their order alone, and DDP makes its own in each backward pass and in the second forward "
            "pass. Every rank must run the same passes and make the same calls between them, so decide on those from "
            "what all ranks share, such as the step count."
        )
    if "DDP set-up" in origins:
        return "DDP() is itself a collective: wrap the same model on every rank, at the same point."
    if calls[0].op == "init_process_group" and aspect == "group membership":
        return "Pass the same world_size on every rank."
    if calls[0].op in POINT_TO_POINT and aspect == "size":
        return "The receiver's buffer must be the size of the message. If that varies, send the size first."
    if "reduce" in calls[0].op and aspect == "size":
        return _BY_ELEMENT
    return _HINTS[aspect]


def different_models(outlines: dict[int, dict[str, str]], sites: list[Site]) -> Finding | None:
    names = dict.fromkeys(name for outline in outlines.values() for name in outline)
    differing = [name for name in names if len({outline.get(name) for outline in outlines.values()}) > 1]
    if not differing:
        return None
    lines = [
        f"{name}: " + ", ".join(f"{outline.get(name, 'absent')} on rank {rank}" for rank, outline in outlines.items())
        for name in differing[:8]
    ]
    return Finding(
        "ddp",
        f"DDP was given different models on different ranks: they disagree on {listed(differing)}.",
        sites,
        "Build the same model on every rank, with the same parameters frozen. If a size comes from the data, such as "
        "a vocabulary, agree on it first: compute it from all the data, or broadcast it from rank 0.",
        differing,
        "\n".join(lines),
    )
