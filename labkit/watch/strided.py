"""Non-contiguous tensors that gloo treats as one flat block of memory."""

from labkit.watch.arguments import GAPPED, MIXED
from labkit.watch.calls import Call
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.watch.sites import Place


def strided_findings(record: Record) -> list[Finding]:
    if not any(note.layout for pages in record.pages.values() for note in pages.notes):
        return []
    calls = [call for rank in record.pages for call in record.calls(rank)]
    layouts: dict[tuple, set[str]] = {}
    for call in calls:
        layouts.setdefault((call.channel, call.seq), set()).add(call.note.layout)

    # A transposed tensor comes out right if it is transposed in the same way on every rank.
    by_line: dict[Place, dict[int, Call]] = {}
    for call in calls:
        layout = call.note.layout
        if call.seq and layout and (layout in (GAPPED, MIXED) or len(layouts[call.channel, call.seq]) > 1):
            by_line.setdefault(call.note.place, {})[call.rank] = call
    return [_finding(list(by_rank.values())) for by_rank in by_line.values()]


def _finding(calls: list[Call]) -> Finding:
    if calls[0].note.layout == GAPPED:
        cause = "This view skips or repeats elements, so gloo reads and overwrites the wrong ones."
    else:
        cause = "The tensors in this call order their elements differently in memory, so gloo mixes them up."
    return Finding(
        "strided",
        f"{calls[0].note.op} was given a tensor that is not contiguous.",
        [call.site() for call in calls],
        f"{cause} Pass buffer = view.contiguous(), and copy the result back with view.copy_(buffer).",
        _marked=frozenset((call.rank, call.index) for call in calls),
    )
