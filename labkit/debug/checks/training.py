"""The facts of training: what the ledgers of all the processes say together. None of them need be a mistake."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace as Row

from labkit.common.words import PARENT, counted, listed
from labkit.debug.checks.check import Evidence, location
from labkit.debug.checks.entries import PILED_UP


def facts(evidence: Evidence) -> Iterator[str]:
    rows = _add_up(evidence)
    trained = {row.rank for row in rows if row.steps}
    # These may have stepped one tensor with another's gradient, as with master weights or in A3C.
    handed_over = {row.rank for row in rows if row.steps and (row.memory or not row.gradients)}
    has_server = trained - {row.rank for row in rows if row.gradients}  # which steps on the others' gradients
    cut_short = {rank for rank, notes in evidence.notes.items() if not notes["returned"]} - trained

    def state(sentence: str, holds: Callable[[Row], object]) -> Iterator[str]:
        """One sentence for the parameters of which it holds, with the first of their ranks' lines."""
        if found := list(filter(holds, rows)):
            yield sentence.format(
                who=evidence.who(row.rank for row in found),
                names=listed(dict.fromkeys(row.name for row in found)),
                backward=location(found[0].backward),
                step=location(found[0].step),
            )

    shared = [row for row in rows if row.memory and row.rank != PARENT]
    memories = {row.memory for row in shared}
    if len({(row.rank, row.memory) for row in shared}) > len(memories):
        who = counted(len({row.rank for row in shared}), evidence.noun)
        gradients = "shared too" if any(row.shares_gradient for row in shared) else "private"
        steps = _steps(evidence, [row for row in rows if row.memory], is_shared=True)
        yield f"{who} share {counted(len(memories), 'parameter')}. Their gradients are {gradients}: {steps}."
    elif trained:
        names = dict.fromkeys(row.name for row in rows if row.steps)
        yield f"{_steps(evidence, rows)}, and changed {counted(len(names), 'parameter')}: {listed(names, most=4)}."

    parents = {(row.name.partition(" (")[0], row.last) for row in rows if row.rank == PARENT or row.memory}
    yield from state(
        "{who} trained private copies of {names}, at {step}. The parent's own never changed meanwhile.",
        lambda row: (
            row.steps and not row.memory and row.rank != PARENT and (row.name.partition(" (")[0], row.first) in parents
        ),
    )
    unstepped = {row.memory for row in rows if row.memory} - {row.memory for row in rows if row.steps}
    stepped_unseen = {row.rank for row in rows if row.memory in unstepped and row.last != row.first}  # through .data
    yield from state(
        "in {who}, the gradients of {names} never reach a step that changes a weight. They come from {backward}.",
        lambda row: (
            row.gradients and not (row.steps or has_server or row.rank in handed_over | cut_short | stepped_unseen)
        ),
    )
    unmoved = handed_over - {row.rank for row in rows if row.gradients and (row.steps or row.last != row.first)}
    yield from state(
        "in {who}, the steps went to other tensors, and {names}, which got the gradients, never changed.",
        lambda row: row.gradients and row.rank in unmoved,
    )
    yield from state(
        "in {who}, the gradients of {names} pile up from step to step: nothing clears them before {backward}.",
        lambda row: (
            row.summed > PILED_UP >= row.applied and not row.has_optimizer and (row.steps or row.rank in handed_over)
        ),
    )
    yield from state(
        "in {who}, no gradient ever reached {names}, which could be trained and never changed.",
        lambda row: (
            (row.has_optimizer or row.is_beside_trained) and row.is_trainable and not (row.gradients or row.steps)
        ),
    )
    yield from state("in {who}, there is NaN in {names}.", lambda row: row.is_nan)

    copies: dict[tuple, list[Row]] = {}
    for row in rows:
        if row.steps and not (row.memory or row.is_sharded or row.is_replica):
            copies.setdefault((row.name, row.first), []).append(row)

    def have_parted(same: list[Row]) -> bool:
        """Not by an edit after the last step, and not only until a last average or broadcast."""
        return len({row.trained for row in same}) > 1 and len({row.last for row in same}) > 1

    yield from state(
        "{who} began with equal copies of {names}, which differed after the last step, at {step}.",
        lambda row: row.steps and have_parted(copies.get((row.name, row.first), [])) and PARENT not in evidence.notes,
    )


def _add_up(evidence: Evidence) -> list[Row]:
    """Put the rows in the record. A script's rounds of workers come one at a time, and are added up by number."""
    training = evidence.record.training
    rows = {(row["rank"], row["name"]): row for row in training.get("rows", ())}
    processes = training.setdefault("processes", [])
    for rank, notes in evidence.notes.items():
        for row in notes["rows"] if notes["process"] not in processes else ():
            earlier = rows.get((rank, row["name"]), {})
            counts = {"gradients": row["gradients"], "steps": row["steps"], "updates": notes.get("updates", 0)}
            totals = {name: count + earlier.get(name, 0) for name, count in counts.items()}
            rows[rank, row["name"]] = dict(row, rank=rank, **totals)
        processes.append(notes["process"])
    training["rows"] = list(rows.values())
    return [Row(**row) for row in rows.values()]


def _steps(evidence: Evidence, rows: Iterable[Row], is_shared: bool = False) -> str:
    steps: dict[int, int] = {}
    for row in rows:
        if row.steps:
            steps[row.rank] = max(row.steps, steps.get(row.rank, 0), 0 if is_shared else row.updates)
    if not steps:
        return "no step was seen on them"
    least, most = min(steps.values()), max(steps.values())
    times = counted(most, "time") if least == most else f"{least:,} to {most:,} times"
    if len(steps) > 1:
        return f"{evidence.who(steps)} stepped {times} each"
    return f"only {evidence.who(steps)} stepped, {times}" if is_shared else f"{evidence.who(steps)} stepped {times}"
