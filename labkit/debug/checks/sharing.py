"""`sharing`: memory that silently stops being shared, or that is shared where it must not be."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from labkit.common.frames import Role, is_users, role_of
from labkit.common.tensors import is_dense, is_shared, plain
from labkit.common.words import PARENT, listed
from labkit.debug.checks.check import ENOUGH, Check, Evidence, after, before, by_line, sighting
from labkit.debug.checks.models import parameters_of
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

    def on_begin(self) -> None:
        self._assignments = 0
        self._seen: dict[tuple, dict] = {}
        self._shared_state: list[tuple[torch.Tensor, str]] = []
        self._backward_passes = self.models.backward_passes

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if len(payload.outputs) > 1 and call.op in ("all_gather", "gather", "all_to_all"):
            starts = [output.data_ptr() for output in payload.outputs if output.numel() and is_dense(output)]
            if len(set(starts)) < len(starts):
                self._note("slots", call)

    @before(nn.Parameter, "__setattr__")
    def _note_assignment(self, parameter: nn.Parameter, name: str, new: Any) -> object:
        self._assignments += 1
        if self._assignments % 64 == 0 and not self._shares_a_model():
            return ENOUGH
        if name in ("grad", "_grad"):
            if is_shared(parameter.grad) and not is_shared(new):
                self._note("gradient", "cleared it" if new is None else "replaced it", parameter)
        elif name == "data":
            self._note_new_weight(parameter, new)
        return None

    def _shares_a_model(self) -> bool:
        parameters = [named.parameter() for named in self.models.named().values()] if self.models.steps else None
        return parameters is None or any(is_shared(own) or is_shared(getattr(own, "grad", None)) for own in parameters)

    @before(nn.Module, "register_parameter")
    def _note_replacement(self, module: nn.Module, name: str, param: Any) -> None:
        if param is not None and (old := vars(module).get("_parameters", {}).get(name)) is not None:
            self._note_new_weight(old, param)

    def _note_new_weight(self, old: torch.Tensor, new: Any) -> None:
        # A move to a GPU is a copy that everybody expects, and a plain clone is how one stops sharing on purpose.
        if is_shared(old) and isinstance(new, torch.Tensor) and new.is_cpu and is_dense(new) and not is_shared(new):
            is_converted = new.dtype != old.dtype or new.stride() != old.stride()
            if is_converted or not torch.equal(plain(old), plain(new)):
                self._note("weight", "converted it" if is_converted else "replaced it", old)

    @before(Optimizer, "load_state_dict")
    def _note_shared_state(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        states = optimizer.state.items()
        self._shared_state = [(own, name) for own, state in states for name in state if is_shared(state[name])]

    @after(Optimizer, "load_state_dict")
    def _note_private_state(self, _: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        for parameter, name in self._shared_state:
            if not is_shared(optimizer.state.get(parameter, {}).get(name)):
                self._note("state", f"replaced {name}", parameter)
        self._shared_state = []

    def before_step(self, optimizer: Optimizer) -> None:
        self._note_shared_state(optimizer)
        for parameter in parameters_of(optimizer):
            if is_shared(parameter) and self.models.is_averaged(parameter):
                wrapped_at = self.models.wrapped_at(parameter)
                self._note("replicas", "stepped", parameter, memory=_identity(parameter), wrapped_at=wrapped_at)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._shared_state:
            self._note_private_state(None, optimizer)

    def _note(self, mistake: str, what: Call | str, parameter: torch.Tensor | None = None, **more: Any) -> None:
        if _is_labkits_doing():
            return
        note = sighting(what, mistake=mistake, names=[], backward_passes=self.models.backward_passes, **more)
        if len(self._seen) < _MOST_NOTES:
            note = self._seen.setdefault((mistake, note["place"]), note)
            if parameter is not None and len(note["names"]) < _MOST_NOTES:
                note["names"] = list(dict.fromkeys([*note["names"], *self.models.names_of([parameter])]))

    def notes(self) -> dict[str, Any]:
        def matters(note: dict) -> bool:
            if note["mistake"] != "weight":
                return True
            # A replica is meant to be private, and an evaluator may convert its own view.
            trains_on = self.models.backward_passes > note["backward_passes"] or note["doing"] == "replaced it"
            return trains_on and not self.models.is_data_parallel and self.recorder.rank != PARENT

        has_gradients = self.models.backward_passes > self._backward_passes and self.recorder.rank != PARENT
        notes = {
            "seen": list(filter(matters, self._seen.values())),
            "hands_over": has_gradients and not self.models.steps,
        }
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


def _identity(tensor: torch.Tensor) -> str:
    """The same in every process that has this memory."""
    storage = tensor.untyped_storage()
    try:
        name = storage.filename or os.fstat(storage._get_shared_fd()).st_ino  # type: ignore[attr-defined]
    except (RuntimeError, OSError):  # shared by name, under torch's file_system strategy
        name = storage.data_ptr()
    return f"{os.uname().nodename} {name} {tensor.storage_offset()}"


def _is_labkits_doing() -> bool:
    frame: Any = sys._getframe()
    while frame and not is_users(name := frame.f_code.co_filename):
        if role_of(name) is Role.COPIER:
            return True
        frame = frame.f_back
    return False
