"""`strided`: a tensor that is not contiguous, in a call where gloo takes its memory for one flat block."""

from collections.abc import Iterator

import torch

from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.watch.agreement import Terms
from labkit.watch.findings import Finding
from labkit.watch.operators import Payload
from labkit.watch.record import Call

GAPPED, MIXED = "gapped", "mixed"


class Strided(Check):
    kind = "strided"

    def on_begin(self) -> None:
        self._seen: dict[tuple, dict] = {}

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if not call.seq or payload.device != "cpu" or not payload.size or payload.dtype.startswith("sparse"):
            return
        if layout := _layout(call.op, payload.outputs, payload.inputs):
            key = call.place, call.channel, layout
            if key not in self._seen:
                self._seen[key] = note_of(call, op=call.op, layout=layout, members=call.group.members, seqs=[])
                self._seen[key]["channel"] = call.channel
            if len(self._seen[key]["seqs"]) < 100:
                self._seen[key]["seqs"].append(call.seq)

    def notes(self) -> list[dict]:
        return list(self._seen.values())

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        def is_misread(note: dict) -> bool:
            # A transposed tensor comes out right if it is transposed in the same way on every rank.
            return note["layout"] in (GAPPED, MIXED) or not all(
                any(_is_alike(note, other) for other in evidence.notes.get(rank, ())) for rank in note["members"]
            )

        for first, sites in by_line({rank: list(filter(is_misread, own)) for rank, own in evidence.notes.items()}):
            if first["layout"] == GAPPED:
                cause = "This view skips or repeats elements, so gloo reads and overwrites the wrong ones."
            else:
                cause = "The tensors in this call order their elements differently in memory, so gloo mixes them up."
            hint = f"{cause} Pass buffer = view.contiguous(), and copy the result back with view.copy_(buffer)."
            yield Finding("strided", f"{first['op']} was given a tensor that is not contiguous.", sites, hint)


def _is_alike(note: dict, other: dict) -> bool:
    return (note["channel"], note["layout"]) == (other["channel"], other["layout"]) and note["seqs"][0] in other["seqs"]


def _layout(op: str, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> str:
    """How the memory that gloo reads as one flat block is laid out. Other ops copy, or refuse, a strided tensor."""
    if op in ("all_reduce", "broadcast", "reduce"):
        return _order(inputs[0])
    if op == "scatter":
        orders = {_order(tensor) for tensor in outputs + inputs}
    elif op == "reduce_scatter":  # the inputs are cloned, which closes their gaps
        orders = {_order(outputs[0]), *(_order(tensor).replace(GAPPED, "") for tensor in inputs)}
    elif op == "reduce_scatter_tensor":
        orders = {_order(inputs[0]).replace(GAPPED, "")}
    elif op == "all_to_all_single" and inputs[0].is_contiguous():
        orders = {_order(outputs[0]), ""}
    else:
        return ""
    if GAPPED in orders:
        return GAPPED
    return orders.pop() if len(orders) == 1 else MIXED


def _order(tensor: torch.Tensor) -> str:
    if tensor.is_contiguous():
        return ""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return f"strides {tensor.stride()}" if tensor.permute(by_stride).is_contiguous() else GAPPED
