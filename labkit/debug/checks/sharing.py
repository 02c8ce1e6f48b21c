"""`sharing`: memory that silently stops being shared, or that is shared where it must not be."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from labkit.common.frames import Role, is_users, role_of, walk
from labkit.common.tensors import is_dense, is_shared, plain
from labkit.common.words import PARENT, listed
from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.debug.checks.ledger import Step
from labkit.debug.checks.listeners import after, before
from labkit.debug.checks.torch_internals import own_parameters
from labkit.watch.agreement import Terms
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call

_MOST_NOTES = 100
_WORDS = {
    "slots": (
        "A gather's outputs share their memory, so each rank's part overwrites another's.",
        "[tensor] * n is one tensor n times. Make one for each rank: [torch.empty_like(tensor) for _ in range(n)].",
    ),
    "replicas": (
        "Several ranks average their gradients, and then each steps the same shared memory: {}.",
        "Every update lands once for each rank. A CPU model becomes shared when it is passed to mp.spawn. Build the "
        "model in each rank, or give each rank copy.deepcopy(model).",
    ),
    "weight": (
        "A parameter was shared between the processes, and now this one has its own: {}.",
        "The others will not see what it learns from here on. Assigning to .data or to the attribute, and converting "
        "the model, all make new tensors. Edit in place (with torch.no_grad(): p.copy_(...)), and convert the model "
        "before share_memory().",
    ),
    "gradient": (
        "A gradient was shared between the processes, and now this one has its own: {}.",
        "The process that steps no longer sees the others' gradients. Assigning to .grad makes it private, and so does "
        "zero_grad(), which assigns None. Use p.grad.add_(...), and zero_grad(set_to_none=False).",
    ),
    "state": (
        "An optimizer's state was shared between the processes, and now this one has its own: {}.",
        "Each worker goes on with statistics of its own. Update the state in place, and load a checkpoint before "
        "sharing it.",
    ),
}


class Sharing(Check):
    kind = "sharing"
    listens_from = "on_shared"

    def on_begin(self) -> None:
        self._seen: dict[tuple, dict] = {}
        self._shared_state: list[tuple[Any, torch.Tensor, str]] = []

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if call.op in ("all_gather", "gather", "all_to_all"):
            starts = [output.data_ptr() for output in payload.outputs if output.numel() and is_dense(output)]
            if len(set(starts)) < len(starts):
                self._note("slots", call)

    @before(nn.Parameter, "__setattr__")
    def _note_assignment(self, parameter: nn.Parameter, name: str, new: Any) -> None:
        if name in ("grad", "_grad") and is_shared(parameter.grad) and not is_shared(new):
            self._note("gradient", "cleared it" if new is None else "replaced it", parameter)
        elif name == "data":
            self._note_new_weight(parameter, new)

    @before(nn.Module, "register_parameter")
    def _note_replacement(self, module: nn.Module, name: str, param: Any) -> None:
        if name in own_parameters(module):
            self._note_new_weight(own_parameters(module)[name], param)

    def _note_new_weight(self, old: torch.Tensor, new: Any) -> None:
        # A move to a GPU is a copy that everybody expects, and a plain clone is how one stops sharing on purpose.
        if is_shared(old) and isinstance(new, torch.Tensor) and new.is_cpu and is_dense(new) and not is_shared(new):
            is_converted = new.dtype != old.dtype or new.stride() != old.stride()
            if is_converted or not torch.equal(plain(old), plain(new)):
                self._note("weight", "converted it" if is_converted else "replaced it", old)

    @before(Optimizer, "load_state_dict")
    def _note_shared_state(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        states = optimizer.state.items()
        self._shared_state = [
            (optimizer, own, name) for own, state in states for name in state if is_shared(state[name])
        ]

    @after(Optimizer, "load_state_dict")
    def _note_private_state(self, *args: Any, **kwargs: Any) -> None:
        while self._shared_state:
            optimizer, parameter, name = self._shared_state.pop()
            if not is_shared(optimizer.state.get(parameter, {}).get(name)):
                self._note("state", f"replaced {name}", parameter)

    def before_examined_step(self, optimizer: Optimizer, step: Step) -> None:
        self._note_shared_state(optimizer)

    def after_examined_step(self, step: Step) -> None:
        self._note_private_state()
        for entry in step.entries:
            if entry.memory and (replica := self.ledger.replica_of(entry)):
                wrapped_at = replica.place if replica.how == "DDP" else None
                self._note("replicas", "stepped", entry.tensor(), memory=entry.memory, wrapped_at=wrapped_at)

    def _note(self, mistake: str, what: Call | str, parameter: torch.Tensor | None = None, **more: Any) -> None:
        if len(self._seen) < _MOST_NOTES and not _is_labkits_doing():
            note = note_of(what, mistake=mistake, names=[], passes=self.ledger.passes, **more)
            names = self._seen.setdefault((mistake, note["place"]), note)["names"]
            self.ledger.scan()
            if parameter is not None and self.ledger.models.entry(parameter).name not in names:
                names.append(self.ledger.models.entry(parameter).name)

    def notes(self) -> dict[str, Any]:
        is_worker = self.recorder.rank != PARENT

        def matters(note: dict) -> bool:
            # A replica is meant to be private, and an evaluator may convert its own view.
            trains_on = self.ledger.passes > note["passes"] or note["doing"] == "replaced it"
            return note["mistake"] != "weight" or (trains_on and is_worker and not self.ledger.replicas)

        hands_over = is_worker and self.ledger.passes > 0 and not self.ledger.steps
        notes = {"seen": list(filter(matters, self._seen.values())), "hands_over": hands_over}
        return notes if any(notes.values()) else {}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        seen = {rank: notes["seen"] for rank, notes in evidence.notes.items()}
        memories = [memory for own in seen.values() for memory in {note.get("memory") for note in own}]

        def matters(note: dict) -> bool:
            if note["mistake"] == "gradient":  # it does no harm where every worker steps with its own
                return any(notes["hands_over"] for notes in evidence.notes.values())
            return note["mistake"] != "replicas" or memories.count(note["memory"]) > 1

        for first, sites in by_line({rank: list(filter(matters, own)) for rank, own in seen.items()}):
            summary, hint = _WORDS[first["mistake"]]
            if place := first.get("wrapped_at"):
                sites += [site_at(site.rank, place, "wrapped the shared model") for site in sites]
            yield Finding("sharing", summary.format(listed(first["names"])), sites, hint, first["names"])


def _is_labkits_doing() -> bool:
    for frame in walk(sys._getframe()):
        if is_users(frame.f_code.co_filename) or role_of(frame.f_code.co_filename) is Role.COPIER:
            return not is_users(frame.f_code.co_filename)
    return False
