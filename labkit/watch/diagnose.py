"""Why ranks cannot go on: a pure function of their endings, statuses and record, wherever those came from."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from labkit.common.words import listed, name_ranks
from labkit.watch import deadlock, ipc
from labkit.watch.deadlock import Statuses
from labkit.watch.failures import Failure, error_finding
from labkit.watch.findings import Finding
from labkit.watch.mismatch import DIFFERENT_MODELS, different_models, mismatch_finding
from labkit.watch.record import Call, Record
from labkit.watch.registry import Notes, debugger
from labkit.watch.status import Ending

_UNPAIRED = (
    "Every member of a group must make every call. Otherwise this one pairs with whichever comes next, so make it on "
    "all of its ranks within the same script, function or cell."
)
_UNREACHED = (
    "On {}, the last backward pass gave no gradient to {}, so DDP sent nothing for them there. If they are used for "
    "some batches only, pass find_unused_parameters=True."
)


def first_errors(endings: dict[int, Ending], lost_peer: bool = False) -> dict[int, Failure]:
    """In order of time: the ranks' own errors, or else those that only tell of a lost peer."""
    in_order = sorted(endings.items(), key=lambda item: item[1].at)
    return {rank: end.failure for rank, end in in_order if end.failure and end.failure.lost_peer == lost_peer}


@dataclass
class Diagnosis:
    """What is known of a run at one moment, all by rank. Each method words one way for it to end."""

    record: Record
    endings: dict[int, Ending]
    statuses: Statuses = field(default_factory=Statuses)
    notes: dict[int, Notes] = field(default_factory=dict)  # of the ranks that have no ending
    idle: dict[int, str] = field(default_factory=dict)  # ranks that are not running for another reason, and why

    def warnings(self, ask: Callable[..., Any] = lambda *_: None) -> list[Finding]:
        """What the checks make of the notes."""
        return debugger.findings(self._all_notes(), self.record, ask)

    def error(self, failures: dict[int, Failure]) -> Finding:
        finding = error_finding(failures)
        first = next(iter(failures.values()))
        if any(words in first.headline for words in DIFFERENT_MODELS):
            sites = [dataclasses.replace(site, doing="wrapped the model") for site in finding.sites]
            hint = "Build the same model on every rank, in the same memory format, with the same parameters frozen."
            finding = different_models(self._notes_of("ddp"), sites) or dataclasses.replace(
                finding, kind="ddp", hint=hint
            )
        elif first.headline == "Empty":  # a get from a queue ran out of time
            finding = ipc.with_dropped_items(finding, self._notes_of("dropped"))
        return finding.with_values({rank: failure.stack for rank, failure in failures.items()})

    def mismatch(self, differing: Call) -> Finding:
        cause = self._cause([differing.rank, *differing.partners])
        finding = mismatch_finding(differing, self.statuses, self.record, self._notes_of("ddp"))
        return cause or self._with_values(self._with_unreached(finding))

    def deadlock(self, stuck: dict[int, Call]) -> Finding:
        """`stuck` is from `deadlock.find_stuck`."""
        involved = {*stuck, *(rank for call in stuck.values() for rank in self.statuses.missing(call))}
        cause = self._cause(list(involved))
        finding = deadlock.deadlock_finding(stuck, self.statuses, self._not_running())
        return cause or self._with_values(self._with_unreached(finding))

    def ipc_deadlock(self) -> Finding:
        """For when `deadlock.all_wait` holds."""
        idle = self._not_running()
        sites = deadlock.whereabouts(self.statuses, idle)
        finding = ipc.deadlock_finding(sites, self._notes_of("deadlock"), idle)
        finding = ipc.with_dropped_items(self._with_values(finding), self._notes_of("dropped"))
        return self._cause(list(self.statuses)) or finding

    def unpaired(self, only_on_gpu: bool = False) -> Finding | None:
        """Once every rank has returned. A call on a GPU returns at once, even if it has no partner."""
        calls = deadlock.unpaired(self.statuses)
        calls = {rank: call for rank, call in calls.items() if call.signature.device != "cpu" or not only_on_gpu}
        if not calls:
            return None
        summary = f"{name_ranks(calls).capitalize()} finished with a call that has no partner."
        return Finding("deadlock", summary, [call.site() for call in calls.values()], _UNPAIRED)

    def whereabouts(self, kind: str, summary: str, hint: str = "") -> Finding:
        """Where each rank is, when it cannot be said what is wrong."""
        others = self._not_running()
        finding = Finding(kind, summary, deadlock.whereabouts(self.statuses, others), hint, _others=others)
        return ipc.with_dropped_items(self._with_values(finding), self._notes_of("dropped"))

    def _with_values(self, finding: Finding) -> Finding:
        stacks = {rank: status.stack for rank, status in self.statuses.items() if rank not in self.idle}
        for rank, ending in self.endings.items():
            if ending.status:
                stacks[rank] = ending.status.stack
            elif not self.record.watched:  # its status has only labkit's own frames
                stacks.pop(rank, None)
        return finding.with_values(stacks)

    def _with_unreached(self, finding: Finding) -> Finding:
        """A rank whose backward pass left out a parameter goes on, while the others wait for its gradients."""
        unreached = self._notes_of("unreached")
        if not (unreached and any("DDP gradients" in site.doing for site in finding.sites)):
            return finding
        names = list(dict.fromkeys(name for own in unreached.values() for name in own))
        hint = _UNREACHED.format(name_ranks(unreached), listed(names))
        return dataclasses.replace(finding, hint=hint, parameters=names)

    def _cause(self, involved: list[int]) -> Finding | None:
        """An exception outranks the mismatch or the deadlock that it causes."""
        exits = {rank: ending.clean_exit for rank, ending in self.endings.items() if ending.clean_exit}
        unwinding = {rank: status.unwinding for rank, status in self.statuses.items() if status.unwinding}
        suspects = {rank: failure for rank, failure in (exits | unwinding).items() if rank in involved}
        failures = first_errors(self.endings) or {rank: one for rank, one in suspects.items() if not one.lost_peer}
        failures = failures or first_errors(self.endings, lost_peer=True)
        return self.error(failures) if failures else None

    def _not_running(self) -> dict[int, str]:
        words = dict(self.idle)
        for rank in self.endings:
            if last := next(self.record.calls(rank), None):
                words[rank] = f"returned after {last.name}"
            else:
                words[rank] = "returned, having made no call" if self.record.watched else "returned"
        return words

    def _all_notes(self) -> dict[int, Notes]:
        return self.notes | {rank: ending.notes for rank, ending in self.endings.items()}

    def _notes_of(self, kind: str) -> dict[int, Any]:
        return {rank: notes[kind] for rank, notes in sorted(self._all_notes().items()) if kind in notes}
