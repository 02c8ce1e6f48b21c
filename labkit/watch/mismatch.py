"""Word the finding for ranks that reached the same call on different terms."""

from collections.abc import Callable
from itertools import islice

from labkit.common.words import counted, listed, name_ranks
from labkit.watch.deadlock import Statuses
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
_HINTS = {
    "operation": "Calls pair up by their order alone, so a rank that skips or adds one meets the wrong partner. Look "
    "for a branch or a loop count that depends on the rank or its data.",
    "group membership": "Every rank must call new_group for every group, with the same ranks and in the same order, "
    "even for groups that it is not in.",
    "dtype": "Only bytes travel, and each rank would read them as its own type. Use one dtype on every rank.",
    "size": "Every rank must pass the same number of elements. If lengths really differ, exchange them first and pad, "
    "or use all_gather_object. If these are different tensors, a rank has skipped or added a call.",
    "root": "Every rank must name the same root: src and dst say who the root is, not who is calling.",
    "reduce op": "Pass the same op on every rank.",
    "splits": "What one rank sends to another must be what that rank expects from it. Exchange the counts first, with "
    "an all_to_all_single of their own.",
    "parameter": "The gradients of different parameters were about to be added together. Hooks fire in the order in "
    "which each rank used its layers, and a rank skips what it has no gradient for. Reduce after backward, in the "
    "order of model.parameters(), with zeros for a missing gradient; or use DDP.",
    "port": "Every rank must use the same MASTER_PORT. Choose it once, before the ranks start.",
    "ranks that they take": "Each process must pass its own rank to init_process_group.",
}
_SKIPPED = (
    "Calls pair up by their order alone, so every rank must make each one. Move it out of the branch or loop that "
    "depends on the rank or its data, and leave only what follows, such as printing or saving, to one rank."
)
_PERHAPS_SKIPPED = " If these lines were not meant to meet, one rank has made a call that another skipped."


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
    what, hint = f"{name_ranks(calls)} disagree on the {listed(aspects)}", _hint(aspects[0], list(calls.values()))
    if extra := _extra_call(calls):
        origins = {call.origin for call in calls.values()}
        skipped = f"{name_ranks(extra)} made a call that {name_ranks(calls.keys() - extra)} skipped"
        what = f"{skipped}, so {what}" if aspects == ["operation"] or len(aspects) == len(origins) == 1 else skipped
        hint = hint if origins == {"FSDP"} or any(origin.startswith("DDP") for origin in origins) else _SKIPPED
    elif aspects != ["operation"] and len({(call.place, call.origin) for call in calls.values()}) > 1:
        hint += _PERHAPS_SKIPPED if stopped.op not in POINT_TO_POINT + GROUP_MAKING else ""
    return Finding(
        "mismatch",
        f"Mismatch{after}: {what}.",
        sorted(sites, key=lambda site: site.rank),
        hint,
        _marked=frozenset((call.rank, call.index) for call in calls.values()),
    )


def _extra_call(calls: dict[int, Call]) -> set[int]:
    """The ranks that are in a branch, at a line that the others have already gone past."""
    places = {call.place for call in calls.values()}
    if len(places) != 2 or any(call.op in POINT_TO_POINT + GROUP_MAKING for call in calls.values()):
        return set()
    earlier, later = sorted(places)
    is_one_function = (earlier.filename, earlier.function) == (later.filename, later.function)
    is_in_a_branch = len(earlier.line) - len(earlier.line.lstrip()) > len(later.line) - len(later.line.lstrip())
    return {rank for rank, call in calls.items() if call.place == earlier and is_one_function and is_in_a_branch}


def _hint(aspect: str, calls: list[Call]) -> str:
    origins = {call.origin for call in calls}
    if origins == {"FSDP"}:
        return (
            "FSDP gathers each sharded module as it is called, so every rank must call the same modules in the same "
            "order. If a rank's batch has no use for one, call it on a dummy input and add its output times zero."
        )
    if "DDP buffers" in origins and len(origins) > 1:
        return (
            "A forward pass through the wrapper broadcasts the model's buffers, and not every rank made it. To "
            "evaluate on one rank, call model.module. In training, give every rank the same number of batches, or "
            "use model.join()."
        )
    if origins & {"DDP gradients", "DDP bucket order"}:
        return (
            "The ranks did not run the same backward passes. Give every rank the same number of batches (or use "
            "model.join()), and decide which model to update from a step count that all ranks share."
        )
    if "DDP set-up" in origins:
        return "DDP() is itself a collective: wrap the same model on every rank, at the same point."
    if calls[0].op == "init_process_group" and aspect == "group membership":
        return "Pass the same world_size on every rank."
    if calls[0].op in POINT_TO_POINT and aspect == "size":
        return "The receiver's buffer must be the size of the message. If that varies, send the size first."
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
