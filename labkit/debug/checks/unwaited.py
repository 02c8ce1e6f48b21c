"""`unwaited`: an asynchronous call that nobody waited for."""

from collections.abc import Iterator

from labkit.common.frames import Place
from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.watch.findings import Finding
from labkit.watch.record import Call

_HINT = (
    "Until its handle's wait() returns, the tensor may hold the old values or part of the new ones, and plain torch "
    "may never deliver a message whose handle was dropped. Keep the handle, and call .wait() on it before using or "
    "changing the tensor."
)


class Unwaited(Check):
    kind = "unwaited"

    def on_begin(self) -> None:
        self._first_at: dict[Place, dict] = {}

    def on_unwaited(self, call: Call) -> None:
        if call.place not in self._first_at:
            self._first_at[call.place] = note_of(call, op=call.op)

    def notes(self) -> list[dict]:
        return list(self._first_at.values())

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        for first, sites in by_line(evidence.notes):
            yield Finding("unwaited", f"Nobody waited for an asynchronous {first['op']}.", sites, _HINT)
