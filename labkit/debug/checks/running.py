"""Run the checks: in each process, where no failure of theirs reaches the user's code, and then over all the notes."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any

from labkit.common import steps
from labkit.common.notices import notice
from labkit.common.torch_internals import without_subclasses
from labkit.debug.checks import training
from labkit.debug.checks.check import Check, Evidence
from labkit.debug.checks.ledger import Ledger
from labkit.debug.checks.listeners import listen
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.watch.recorder import Recorder
from labkit.watch.registry import Notes

_MOST_COUNTS = 100_000
_FAILED = "switched off"  # in the notes: why, by kind
_listening = contextlib.ExitStack()  # of the process, so that a forked worker can stop its parent's listeners


class Checks:
    """The ledger and the checks at work in one process."""

    def __init__(self, recorder: Recorder) -> None:
        self.ledger = Ledger(recorder, self.tell)
        self._recorder = recorder
        self._running: dict[str, Any] = {}  # by kind
        self._failed: dict[str, str] = {}
        self._handlers: dict[str, list[tuple[Any, Callable]]] = collections.defaultdict(list)  # by event
        self._not_listening: dict[str, Any] = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def start(self, ignore: Collection[str], drift_every_step: bool) -> None:
        self.ledger.drift_every_step = drift_every_step
        checks = [make(self._recorder, self.ledger) for make in Check.__subclasses__() if make.kind not in ignore]
        everything: list[Any] = [self.ledger, *checks]
        for check in everything:
            self._running[check.kind] = check
            for name, method in vars(type(check)).items():
                if inspect.isfunction(method):
                    self._handlers[name].append((check, method))
        self.rest()

    def begin(self) -> None:
        self._counts.clear()
        if self.ledger.is_resting:
            self.ledger.is_resting = False
            self._not_listening = dict(self._running)
            before = self._guarded(self.ledger, Ledger.before_step)
            after = self._guarded(self.ledger, Ledger.after_step)
            _listening.enter_context(steps.subscribe(before, after))
        self.tell("on_begin")

    def rest(self) -> None:
        self.ledger.is_resting = True
        self._not_listening = {}
        _listening.close()

    def examines(self, key: Hashable) -> bool:
        if self.ledger.is_resting or not self._running:
            return False
        if len(self._counts) > _MOST_COUNTS:
            self._counts.clear()
        count = self._counts[key] = self._counts[key] + 1
        return count <= 16 or count % 256 < 5 or self.ledger.has_lookalikes

    def tell(self, event: str, *args: Any) -> list[Any]:
        if event in ("on_begin", "on_shared"):
            for kind, check in list(self._not_listening.items()):
                if check.listens_from == event:
                    self._guarded(self._not_listening.pop(kind), self._listen)()
        results = []
        with without_subclasses():
            for check, method in self._handlers[event]:
                try:
                    results.append(method(check, *args))
                except Exception as error:
                    self._switch_off(check, error)
        return results

    def _listen(self, check: Any) -> None:
        for method in vars(type(check)).values():
            for target, moment in getattr(method, "listens_to", ()):
                _listening.callback(listen(target, moment, self._guarded(check, method)))

    def _guarded(self, check: Any, method: Callable) -> Callable:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                with without_subclasses():
                    return None if check.kind in self._failed else method(check, *args, **kwargs)
            except Exception as error:
                # The main thread may be changing the notes.
                if method.__name__ != "notes" or threading.current_thread() is threading.main_thread():
                    self._switch_off(check, error)
                return None

        return guarded

    def _switch_off(self, check: Any, error: Exception) -> None:
        if not isinstance(error, RecursionError):  # it is no fault of the check's if the stack is nearly full
            self._failed[check.kind] = f"{type(error).__name__}: {error}"
            for event, handlers in list(self._handlers.items()):
                self._handlers[event] = [handler for handler in handlers if handler[0] is not check]

    def notes(self) -> Notes:
        notes = {kind: self._guarded(check, type(check).notes)() for kind, check in self._running.items()}
        return {kind: own for kind, own in (notes | {_FAILED: self._failed}).items() if own}

    def answer(self, kind: str, question: Any) -> Any:
        return self._running[kind].answer(question)


def findings(notes: dict[int, Notes], record: Record, ask: Callable[..., Any] = lambda *_: None) -> list[Finding]:
    """Also fills in `record.training`. `ask(kind, rank, question)` reaches that check in that rank, while it lives."""
    found: list[Finding] = []
    facts = record.training.setdefault("facts", {})
    failed = record.training.setdefault("failed", {})
    for own in notes.values():
        failed.update(own.get(_FAILED, {}))
    readers = {Ledger.kind: training.facts} | {check.kind: check.findings for check in Check.__subclasses__()}
    for kind, read in readers.items():
        by_rank = {rank: own[kind] for rank, own in sorted(notes.items()) if kind in own}
        if by_rank and kind not in failed:
            try:
                results = list(read(Evidence(by_rank, record, functools.partial(ask, kind))))
                found += [result for result in results if isinstance(result, Finding)]
                facts[kind] = [result for result in results if isinstance(result, str)]
            except Exception as error:
                failed[kind] = f"{type(error).__name__}: {error}"
    for kind, why in failed.items():
        _notice_once(f"the {kind} check failed, and was switched off ({why}). Your run is not affected.")
    return found


_notice_once = functools.cache(notice)
