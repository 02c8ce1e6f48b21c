"""`drift`: replicas that should be equal, and are not.

* At each step, a checksum of a sample of the weights goes into a History, which later says when they parted.
* At the end, exact checksums say whether they did.
* Outside the ranks, the blocks that differ are fetched, for the distance.
"""

import math
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from labkit.common.frames import Place
from labkit.common.tensors import plain
from labkit.common.words import counted, listed, name_ranks
from labkit.debug.checks import replicas
from labkit.debug.checks.check import Check, Evidence, note_of
from labkit.debug.checks.ledger import Step
from labkit.debug.checks.replicas import Replica, Wrapped
from labkit.debug.checks.samples import History, checksum
from labkit.watch.agreement import Terms, digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call

_MOST_BLOCKS = 4  # fetched per parameter; beyond that, the distance is a lower bound

_SUBJECTS = {
    "DDP": "replicas of a DDP model",
    "by hand": "replicas of a model whose gradients are averaged by hand",
    "sharded": "replicated parts of a sharded model",
}
_HINTS = {
    "unfrozen": "DDP averages only the parameters that required a gradient when it wrapped the model, and {} did "
    "not. Wrap the model while they are trainable, or wrap it again after unfreezing them.",
    "replaced": "DDP averages only the Parameter objects that it wrapped, and {} came later. Edit weights in place "
    "(with torch.no_grad(): p.copy_(...)), or wrap the model after changing it.",
    "start": "Equal gradients keep a difference as it is. Broadcast rank 0's weights before the first step, or build "
    "and load the model alike on every rank.",
    "later": "Averaging gradients never brings weights together again, so look for what the ranks did differently "
    "to the weights or to their gradients. `labkit verify` names the first write that differs.",
}


def replica_distance(module: nn.Module, group: dist.ProcessGroup | None = None) -> float:
    """The largest difference between two ranks' values of any parameter element. Every rank must call it."""
    if not dist.is_initialized():
        raise RuntimeError("replica_distance compares ranks: call it on every rank, inside labkit.run or %%ranks.")
    parts = [parameter.detach().reshape(-1).double() for parameter in module.parameters()]
    if not parts:
        return 0.0
    values, huge = torch.cat(parts), torch.finfo(torch.float32).max
    # MAX does not carry a NaN reliably, and NaN on one rank only is a difference.
    values = torch.cat([values.nan_to_num(), values.isnan().double() * huge])
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=group)
    distance = extremes.sum(dim=0).max().item()
    return math.inf if distance >= huge else distance


@dataclass
class _Progress:
    steps: int = 0
    latest: Step | None = None
    passes: int = -1  # of the process, before that
    history: History = field(default_factory=History)
    lines: dict[Place, int] = field(default_factory=dict)  # that step it, and the first step at each
    first: dict | None = None  # a note of the first step after which it differed, if every step is compared
    calls: int = 0  # made before the latest step
    steps_since_call: int = 0
    is_used: bool = False  # whether the ranks have combined results since an edit after its last step


class Drift(Check):
    kind = "drift"

    def on_begin(self) -> None:
        self._progress: weakref.WeakKeyDictionary[Replica, _Progress] = weakref.WeakKeyDictionary()
        self._notes: dict[str, dict] = {}
        self._has_joined = False

    def on_step(self, step: Step) -> None:
        for key, replica in self.ledger.replicas.items():
            if replica.may_differ or replica.entries.keys().isdisjoint(step.entries):
                continue
            own = self._progress.get(replica)
            if own is None:  # gradients that are averaged by hand may show that only after some steps
                own = self._progress[replica] = _Progress(0 if isinstance(replica, Wrapped) else step.number - 1)
            # Several optimizers after one backward pass take one step.
            own.steps += own.passes != self.ledger.passes or own.latest is step
            own.passes = self.ledger.passes
            own.latest = step
            own.is_used = False
            own.lines.setdefault(step.place, own.steps)
            if own.history.wants(own.steps):
                own.history.add(own.steps, _checksum(replica, step))
            if self.ledger.drift_every_step and isinstance(replica, Wrapped) and not (own.first or step.by_hand):
                self._compare_now(key, replica, own, step)

    def _compare_now(self, key: str, replica: Wrapped, own: _Progress, step: Step) -> None:
        """Steps are paired by the calls before them, since under Join the ranks take different numbers of steps."""
        calls = self.recorder.counts.get(replica.group, 0)
        own.steps_since_call = own.steps_since_call + 1 if calls == own.calls else 1
        own.calls = calls
        stepped = {name: entry.tensor() for entry, name in replica.entries.items() if entry in step.entries}
        values = zlib.crc32(repr(replicas.checksums(stepped)).encode())
        terms = digest((key, calls, *stepped)), own.steps_since_call, values
        if self.recorder.agreement and self.recorder.agreement.post(self.recorder.rank, [terms], True):
            own.first = note_of("", step=own.steps)

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        self._has_joined |= call.origin.endswith("Join")
        if not (call.origin or self.ledger.owners) and ("reduce" in call.op or "gather" in call.op):
            for replica, own in self._progress.items():
                own.is_used = bool(self._edited(replica))

    def _edited(self, replica: Replica) -> list[str]:
        """What has been written since its last step. A parameter that took no part in training counts too."""
        entries = {name: self.ledger.models.entry(tensor) for name, tensor in replica.parameters().items()}
        known = {entry for entry in entries.values() if entry in replica.entries or entry.gradients}
        return [name for name, entry in entries.items() if entry not in known or entry.is_edited(entry.tensor())]

    def on_end(self, returned: bool) -> None:
        for key, replica in self.ledger.replicas.items() if returned else ():  # an error may come in mid-step
            tensors, own = replica.parameters(), self._progress.get(replica, _Progress())
            if replica.may_differ or not tensors:
                continue
            history = dict(own.history)
            if own.steps:
                history[0] = hash(tuple(entry.first for entry in replica.entries))
            if own.steps and any(entry.trained[0] for entry in replica.entries):
                history.setdefault(own.steps, zlib.crc32(b"".join(entry.trained[0] for entry in replica.entries)))
            may_be_export = own.steps and not (own.is_used or self.ledger.is_resting)
            self._notes[key] = {
                "how": replica.how,
                "place": replica.place,
                "unsynced": replica.changes() if isinstance(replica, Wrapped) else {},
                "checksums": replicas.checksums(tensors),
                "first": own.first,
                "nan": [name for name, tensor in tensors.items() if plain(tensor).isnan().any()],
                "steps": 0 if self.ledger.is_resting else own.steps,  # it has counted only the first few
                "history": list(history.items()),
                "lines": list(own.lines.items()),
                "edited": self._edited(replica) if may_be_export else [],
                "has_joined": self._has_joined,
            }

    def notes(self) -> dict[str, dict]:
        return self._notes

    def answer(self, question: tuple[str, str, int]) -> np.ndarray:
        key, name, index = question
        values = replicas.blocks(self.ledger.replicas[key].parameters()[name])[index]
        return values.to("cpu", torch.cdouble if values.is_complex() else torch.double, copy=True).numpy()

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding | str]:
        results: dict[Any, Finding | str] = {}  # a sharded model has replicas in several sets of ranks
        for key in dict.fromkeys(key for notes in evidence.notes.values() for key in notes):
            copies = {rank: notes[key] for rank, notes in evidence.notes.items() if key in notes}
            if len(copies) > 1 and all(copy["checksums"] for copy in copies.values()):
                result = _compare(key, copies, evidence)
                subject = result if isinstance(result, str) else (result.sites[0].location, *result.parameters)
                results.setdefault(subject, result)
        # Beside a finding, a fact about another model's replicas would read as its denial.
        yield from [result for result in results.values() if isinstance(result, Finding)] or results.values()


def _checksum(replica: Replica, step: Step) -> int:
    total = 0
    for entry in replica.entries:
        values = entry in step.entries and entry.state[0]  # the ledger has only just taken its sample
        if values:
            total = zlib.crc32(values, total)
        elif entry.tensor() is not None:
            total ^= checksum(entry.tensor())
    return total


def _compare(key: str, copies: dict[int, dict], evidence: Evidence) -> Finding | str:
    notes = list(copies.values())
    subject = _SUBJECTS[notes[0]["how"]]
    agreed, parted = _parting([dict(note["history"]) for note in notes])
    exact = min((note["first"] for note in notes if note["first"]), key=lambda note: note["step"], default=None)

    # What differs only through an edit after the last step is no mistake, and NaN on every rank is no difference.
    was_in_step = parted is None and len({note["steps"] for note in notes}) == 1
    with_nan = [set(note["nan"]) for note in notes]
    edited = {name for note in notes for name in note["edited"] if was_in_step or note["has_joined"]}
    edited.difference_update(*with_nan)
    differing = replicas.differing({rank: note["checksums"] for rank, note in copies.items()})
    distances, bound = _measure(key, copies, differing, edited | set.intersection(*with_nan), evidence)
    if not (distances or exact):
        late = listed(sorted(edited & set().union(*differing.values())))
        how = f"were in step, until {late} changed after the last step" if late else "have equal weights at the end"
        return f"the {subject} on {evidence.who(copies)} {how}."

    ranks = [min(copies), *distances] if distances else list(copies)
    apart: dict[str, float] = {}
    for own in distances.values():
        apart |= {name: max(far, apart.get(name, 0.0)) for name, far in own.items()}
    if nan_ranks := [rank for rank in ranks if apart.keys() & copies[rank]["nan"]]:
        summary = f"The {subject} differ: weights are NaN on {name_ranks(nan_ranks)} that are numbers elsewhere."
    elif apart:
        by = _if_known(max(apart.values()), f" by {bound} {{}}")
        summary = f"The {subject} on {name_ranks(ranks)} differ{by}."
    else:
        summary = f"The {subject} differed for a while, and agree at the end."
    if exact:
        summary += f" They first differed after optimizer step {exact['step']}."
    elif parted == 0:
        summary += " They differed before the first step."
    elif parted:
        summary += f" Going by a sample of the weights, they parted between steps {agreed} and {parted}."

    sites = []
    for rank in ranks:
        steps = copies[rank]["steps"]
        doing = f"took {counted(steps, 'step')}" if steps else "holds a replica"
        if rank in distances:
            doing += f", and is {_if_known(max(distances[rank].values()), '{} ')}away from rank {ranks[0]}"
        sites.append(site_at(rank, exact["place"] if exact else _line_of_step(copies[rank], parted), doing))
    unsynced = {name: why for note in notes for name, why in note["unsynced"].items() if name in apart}
    causes = {why: [name for name in unsynced if unsynced[name] == why] for why in ("unfrozen", "replaced")}
    hint = " ".join(_HINTS[why].format(listed(names)) for why, names in causes.items() if names)
    names = listed(name + _if_known(far, " ({})") for name, far in apart.items())
    details = names and f"Parameters: {names}."
    return Finding("drift", summary, sites, hint or _HINTS["start" if parted == 0 else "later"], list(apart), details)


def _measure(key: str, copies: dict, differing: dict, excused: set[str], evidence: Evidence) -> tuple[dict, str]:
    """The distances from the lowest rank, by rank and name, and what bound they are. NaN if the ranks have gone."""
    distances: dict[int, dict[str, float]] = {}
    first = min(copies)
    bound = "up to"
    for rank, names in differing.items():
        for name in names:
            pairs = enumerate(zip(copies[first]["checksums"][name], copies[rank]["checksums"][name]))
            blocks = [(key, name, index) for index, (ours, theirs) in pairs if ours != theirs and name not in excused]
            if len(blocks) > _MOST_BLOCKS:
                bound = "at least"
                del blocks[_MOST_BLOCKS:]
            found = [_distance(evidence.ask(first, block), evidence.ask(rank, block)) for block in blocks]
            if any(found):
                distances.setdefault(rank, {})[name] = max(found)
    return distances, bound


def _line_of_step(note: dict, step: int | None) -> Place:
    """Without a step to blame, it is the line that made it a replica."""
    lines = [place for place, since in note["lines"] if since <= max(step or note["steps"], 1)]
    return lines[-1] if lines and (step != 0 or note["how"] != "by hand") else note["place"]


def _parting(histories: list[dict[int, int]]) -> tuple[int | None, int | None]:
    """The last step after which the samples agreed, and the next, from which on they differed."""
    parted = None
    for step in sorted(set(histories[0]).intersection(*histories), reverse=True):
        if len({history[step] for history in histories}) == 1:
            return step, parted
        parted = step
    return None, parted


def _if_known(distance: float, words: str) -> str:
    return words.format(f"{distance:.2g}") if math.isfinite(distance) else ""


def _distance(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.nan
    with np.errstate(invalid="ignore"):
        return float(np.abs(ours - theirs)[ours != theirs].max(initial=0))
