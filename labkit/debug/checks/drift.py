"""`drift`: replicas that should be equal, and are not. Ranks send checksums, and blocks that differ are fetched."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.common.frames import Place, users_place
from labkit.common.tensors import fingerprint, is_dense, is_shared, plain
from labkit.common.words import listed, name_ranks
from labkit.debug.checks.check import Check, Evidence, after, before, sighting
from labkit.debug.checks.models import HELD_BYTES, Wrapped, parameters_of
from labkit.watch.agreement import Terms, digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call

_BLOCK = 1 << 18  # elements per fingerprint
_MOST_BLOCKS = 4  # fetched per parameter; beyond that, the distance is a lower bound
_IN_THE_LOOP = 16  # backward passes: an edit that comes again within so many is part of training

_KINDS = {  # what differs, what was done at its line, and the fix
    "DDP": ("replicas of a DDP model", "wrapped the model", ""),
    "by hand": (
        "replicas of a model whose gradients are averaged by hand",
        "averaged its gradients",
        "Equal gradients keep a difference as it is. Broadcast rank 0's weights before the first step (or seed alike "
        "while building the model), and give every rank the same steps, edits and learning rate.",
    ),
    "sharded": (
        "replicated parts of a sharded model",
        "stepped them",
        "Nothing averages the gradients of what is not sharded. Build the model from one seed. Give the ranks of a "
        "tensor-parallel group the same batches and the same dropout; under FSDP, call fully_shard on the root too.",
    ),
}
_CAUSES = {
    "unfrozen": "DDP averages only the parameters that required a gradient when it wrapped the model, and {} did "
    "not. Wrap the model while they are trainable, or wrap it again after unfreezing them.",
    "replaced": "DDP averages only the Parameter objects that it wrapped, and {} came later. Edit weights in place "
    "(with torch.no_grad(): p.copy_(...)), or wrap the model after changing it.",
}
_USUAL_CAUSES = (
    "DDP averages gradients and never compares weights, so a difference stays. Likely causes: forward through "
    ".module instead of the wrapper, a step under no_sync(), .half() after wrapping, a parameter left out of the last "
    "backward, or a step, an edit or a learning rate that is not the same on every rank. Do the same to the weights "
    "everywhere, or broadcast them afterwards."
)


def replica_distance(module: nn.Module, group: dist.ProcessGroup | None = None) -> float:
    """The largest difference between two ranks' values of any parameter element. Every rank must call it."""
    if not dist.is_initialized():
        raise RuntimeError("replica_distance compares ranks: call it on every rank, inside labkit.run or %%ranks.")
    parts = [parameter.detach().reshape(-1).double() for parameter in module.parameters()]
    if not parts:
        return 0.0
    values = torch.cat(parts)
    missing = values.isnan().double()  # MAX does not carry a NaN reliably, and NaN on one rank only is a difference
    values = torch.cat([values.nan_to_num(), missing * torch.finfo(torch.float32).max])
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=group)
    distance = extremes.sum(dim=0).max().item()
    return float("inf") if distance >= torch.finfo(torch.float32).max else distance


@dataclass
class _Replica:
    """Parameters that are kept in step by something other than DDP."""

    how: str  # a key of _KINDS
    place: Place
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: list[int] = field(default_factory=list)  # fingerprints at the first steps, where those are the only sign


class Drift(Check):
    kind = "drift"

    def start(self) -> None:
        self._steps_since: dict[int, tuple[int, int]] = {}
        self._first_difference: dict[str, dict] = {}

    def on_begin(self) -> None:
        self._notes: dict[str, dict] = {}
        self._others: dict[str, _Replica] = {}
        self._held: set[int] = set()
        self._reduced: tuple[Call | None, int] = None, 0  # the user's last all_reduce, and the elements since a step
        self._as_trained: dict[str, tuple[int, dict]] = {}  # backward passes so far, and checksums
        self._edited_at: dict[str, float] = {}
        self._exchanges_tokens, self._bytes = False, 0
        self.insists = self.recorder.checks.drift_every_step

    @after(DistributedDataParallel, "register_comm_hook")
    def _note_hook(self, _: None, wrapper: DistributedDataParallel, state: Any, hook: Callable) -> None:
        if getattr(hook, "__name__", "") == "post_localSGD_hook":
            for model in self.models.wrapped.values():
                model.may_differ |= model.wrapper() is wrapper

    def _replicas(self) -> dict[str, Wrapped]:
        return {key: model for key, model in self.models.wrapped.items() if model.group.key and not model.may_differ}

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if not call.op.endswith("barrier"):
            self._as_trained.clear()
        self._exchanges_tokens |= call.op.startswith("all_to_all")
        if call.op == "all_reduce" and not call.origin and call.seq:
            self._reduced = call, self._reduced[1] + call.size
            for owner in self.models.owners:
                if (value := owner.parameter()) is not None and id(value) not in self._held:
                    key = f"{call.group.key} {owner.outline} {owner.identity[0]}"
                    self._hold(key, "by hand", call.place, {owner.name: value})

    def _hold(self, key: str, how: str, place: Place, values: dict[str, torch.Tensor]) -> None:
        """A function's locals are gone by the time that it has returned, so they are kept for the comparison."""
        for name, value in values.items():
            if id(value) not in self._held and not self.models.wrapped_at(value):
                self._held.add(id(value))
                self._others.setdefault(key, _Replica(how, place)).values[name] = value
                self._bytes += plain(value).nbytes
        while self._bytes > HELD_BYTES and len(self._others) > 1:
            oldest = self._others.pop(next(iter(self._others))).values.values()
            self._bytes -= sum(plain(value).nbytes for value in oldest)

    @before(nn.Module, "load_state_dict")
    @before(nn.Module, "half")
    @before(nn.Module, "bfloat16")
    @before(nn.Module, "to")
    def _note_last_edit(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Rank 0 alone may test its best weights, or convert them to export, if the ranks do no more together."""
        passes = self.models.backward_passes
        for key, model in self._replicas().items() if self.models.steps else ():
            if module in (model.module(), model.wrapper()):
                if passes - self._edited_at.get(key, -math.inf) >= _IN_THE_LOOP:
                    self._as_trained[key] = passes, self._checksums(key)
                self._edited_at[key] = passes

    @after(nn.Module, "load_state_dict")
    def _note_load(self, _: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """As when rank 0 alone goes back to its best weights. The next averaged gradient brings them in again."""
        loaded = set(map(id, module.parameters())) if self._others else set()
        for replica in self._others.values():
            replica.values = {name: value for name, value in replica.values.items() if id(value) not in loaded}
        self._held -= loaded

    def _note_other_replicas(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        stepped: list[Any] = [value for value in parameters_of(optimizer) if value.grad is not None]
        named, (call, elements) = self.models.named(afresh=step == 1 and not all(map(is_dense, stepped))), self._reduced
        values = {
            named[id(value)].name if id(value) in named else f"parameter {at}": value
            for at, value in enumerate(stepped)
        }
        key = digest(tuple((name, value.shape) for name, value in values.items()))
        meshes = {value.device_mesh for value in stepped if hasattr(value, "placements")}
        if not meshes and call and elements >= sum(value.numel() for value in stepped) > 0:
            # Perhaps in one bucket. It was, if the gradients turn out to be the same on every rank.
            self._hold(bucket := f"{call.group.key} bucket {key}", "by hand", call.place, values)
            if bucket in self._others:
                self._others[bucket].gradients.append(
                    hash(tuple(fingerprint(value.grad, exact=False) for value in stepped))
                )
        for name, value in values.items() if meshes and step == 1 else ():
            if hasattr(value, "placements"):
                ranks = _holders(value.device_mesh, [placement.is_replicate() for placement in value.placements])
            elif len(meshes) == 1 and not self._exchanges_tokens:  # each rank may have experts of its own
                ranks = next(iter(meshes)).mesh.flatten().tolist()
            else:
                continue
            if len(ranks) > 1:
                self._hold(f"{ranks} {key}", "sharded", users_place(), {name: value})

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (step := self.models.steps_of(optimizer)) <= 3:
            self._note_other_replicas(optimizer, step)
        self._reduced = None, 0
        if not (self.recorder.checks.drift_every_step and self.recorder.agreement):
            return
        stepped = set(map(id, parameters_of(optimizer)))
        for key, model in self._replicas().items():
            values = {name: value for name, value in model.parameters().items() if id(value) in stepped}
            if not values or key in self._first_difference:
                continue
            # Steps are paired by the calls before them: under Join, ranks take different numbers of steps.
            names, calls = digest((key, *values)), self.recorder.counts.get(model.group.key, 0)
            earlier_calls, steps = self._steps_since.get(names, (calls, 0))
            steps = steps + 1 if earlier_calls == calls else 1
            self._steps_since[names] = calls, steps
            checksums = tuple(fingerprint(block) for value in values.values() for block in _blocks(value))
            if self.recorder.agreement.post(
                self.recorder.rank, [(digest((names, calls)), steps, digest(checksums))], True
            ):
                self._first_difference[key] = sighting(f"optimizer step {step}", step=step)

    def on_end(self, returned: bool) -> None:
        if not returned:  # an error may come anywhere in a step
            return
        for key, model in self._replicas().items():
            unsynced = {name: change for name, change in model.changes().items() if change != "frozen"}
            self._notes[key] = {"how": "DDP", "place": model.place, "unsynced": unsynced, "gradients": []}
        for key, other in self._others.items():
            self._notes[key] = {"how": other.how, "place": other.place, "unsynced": {}, "gradients": other.gradients}
        for key, note in self._notes.items():
            passes, as_trained = self._as_trained.get(key, (None, {}))
            note["checksums"] = as_trained if passes == self.models.backward_passes else self._checksums(key)
            note["first"] = self._first_difference.get(key)

    def _checksums(self, key: str) -> dict[str, list[int]]:
        """Without what is shared, which another process may be writing to."""
        values = {name: value for name, value in self._values(key).items() if not is_shared(value)}
        return {name: list(map(fingerprint, _blocks(value))) for name, value in values.items()}

    def _values(self, key: str) -> dict[str, Any]:
        return self._others[key].values if key in self._others else self.models.wrapped[key].parameters()

    def notes(self) -> dict[str, dict]:
        return self._notes

    def answer(self, question: tuple[str, str, int]) -> np.ndarray:
        key, name, index = question
        values = _blocks(self._values(key)[name])[index]
        return values.to("cpu", torch.cdouble if values.is_complex() else torch.double, copy=True).numpy()

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        reported = set()  # a sharded model has replicas in several sets of ranks
        for key in dict.fromkeys(key for notes in evidence.notes.values() for key in notes):
            copies = {rank: notes[key] for rank, notes in evidence.notes.items() if key in notes}
            has_same_gradients = len({tuple(copy["gradients"]) for copy in copies.values()}) == 1
            if has_same_gradients and (finding := _compare(key, copies, evidence.ask)):
                if (subject := (finding.sites[0].location, *finding.parameters)) not in reported:
                    yield finding
                reported.add(subject)


def _holders(mesh: Any, is_replicated: list[bool]) -> list[int]:
    """The ranks whose part of a DTensor should be the same as this rank's."""
    coordinates = zip(mesh.get_coordinate(), is_replicated)
    return mesh.mesh[tuple(slice(None) if whole else at for at, whole in coordinates)].flatten().tolist()


def _blocks(parameter: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return plain(parameter).reshape(-1).split(_BLOCK) if parameter.numel() else ()


def _compare(key: str, copies: dict[int, dict], ask: Callable) -> Finding | None:
    first, *others = copies
    distances: dict[str, float] = {}  # NaN where the ranks have gone, and only the checksums are left
    model, doing, hint = _KINDS[copies[first]["how"]]
    sites, exact = [site_at(first, copies[first]["place"], doing)], True
    for rank in others:
        own: dict[str, float] = {}
        for name, checksums in copies[rank]["checksums"].items():
            reference = copies[first]["checksums"].get(name, checksums)
            differing = [index for index, pair in enumerate(zip(reference, checksums)) if pair[0] != pair[1]]
            exact &= len(differing) <= _MOST_BLOCKS
            blocks = [(key, name, index) for index in differing[:_MOST_BLOCKS]]
            if apart := max((_distance(ask(first, block), ask(rank, block)) for block in blocks), default=0.0):
                own[name], distances[name] = apart, max(apart, distances.get(name, 0.0))
        if own:
            far = max(own.values())
            doing = f"is apart from rank {first}" if math.isnan(far) else f"is {far:.2g} away from rank {first}"
            sites.append(site_at(rank, copies[rank]["place"], doing))

    steps = [(copy["first"]["step"], rank) for rank, copy in copies.items() if copy["first"]]
    if not distances and not steps:
        return None
    if distances:
        far = max(distances.values())
        by = "" if math.isnan(far) else f" by {'up to' if exact else 'at least'} {far:.2g}"
        summary = f"The {model} on {name_ranks(site.rank for site in sites)} differ{by}."
    else:
        summary = f"The {model} differed for a while, and agree at the end."
    if steps:
        step, rank = min(steps)
        summary += f" They first differed after optimizer step {step}."
        sites.append(site_at(rank, copies[rank]["first"]["place"], f"optimizer step {step}"))
    names = [name if math.isnan(far) else f"{name} ({far:.2g})" for name, far in distances.items()]
    details = f"Parameters: {listed(names)}." if names else ""
    hint = hint or _ddp_hint(copies, list(distances), bool(steps))
    return Finding("drift", summary, sites, hint, list(distances), details)


def _ddp_hint(copies: dict[int, dict], apart: list[str], has_step: bool) -> str:
    unsynced = {name: why for copy in copies.values() for name, why in copy["unsynced"].items() if name in apart}
    causes = [
        cause.format(listed(names))
        for why, cause in _CAUSES.items()
        if (names := [name for name in unsynced if unsynced[name] == why])
    ]
    if causes:
        return " ".join(causes)
    return _USUAL_CAUSES if has_step else f"{_USUAL_CAUSES} drift_every_step=True names the first step that differs."


def _distance(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    if ours is None or theirs is None:
        return math.nan
    if ours.shape != theirs.shape:
        return float("inf")
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return float(np.where(same, 0.0, apart).max())
