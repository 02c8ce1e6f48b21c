"""The checks, and how they are run: safely in each rank, and then over all the ranks' notes."""

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from labkit.debug.checks.check import ENOUGH, Check, Evidence
from labkit.debug.checks.data import Data
from labkit.debug.checks.ddp import Reducer
from labkit.debug.checks.drift import Drift
from labkit.debug.checks.gradient import Gradient
from labkit.debug.checks.ipc import Ipc
from labkit.debug.checks.listeners import LISTENERS
from labkit.debug.checks.models import Models
from labkit.debug.checks.race import Race
from labkit.debug.checks.sharing import Sharing
from labkit.debug.checks.strided import Strided
from labkit.debug.checks.unwaited import Unwaited
from labkit.watch.findings import FAILURES, Finding
from labkit.watch.record import Record
from labkit.watch.recorder import current_recorder
from labkit.watch.torch_internals import never_compiled, out_of_sight

if TYPE_CHECKING:
    from labkit.watch.recorder import Recorder

CHECKS: tuple[type[Check], ...] = (Reducer, Ipc, Unwaited, Strided, Race, Sharing, Data, Gradient, Drift)
WARNINGS = tuple(check.kind for check in CHECKS if check.kind not in FAILURES)

Notes = dict[str, Any]  # one rank's, by kind
_MOST_COUNTS = 100_000
_SWITCHED_OFF = "switched off"
_insists = operator.attrgetter("insists")


class Checks:
    """The checks at work in one rank."""

    def __init__(self, recorder: "Recorder") -> None:
        self.drift_every_step = self._is_resting = False
        self._recorder, self.models = recorder, Models(recorder)
        self._running: dict[str, Check] = {}
        self._failed: dict[str, str] = {}
        self._told: dict[str, list[Callable]] = {}  # by event: the methods that do anything with it
        self._asleep: list[tuple[list[Callable], Callable]] = []
        self._counts: dict[Hashable, int] = {}
        self._stepping: list[bool] = []  # one optimizer may step another inside it

    def start(self, ignore: Collection[str], drift_every_step: bool) -> None:
        self.drift_every_step = drift_every_step
        for before, after in LISTENERS.values():  # a forked worker has its parent's
            before[:] = after[:] = []
        for check in [self.models, *(make(self._recorder, self.models) for make in CHECKS if make.kind not in ignore)]:
            self._running[check.kind] = check
            for name, method in vars(type(check)).items():
                if inspect.isfunction(method):
                    guarded = functools.partial(self._guarded, check, method)
                    self._told.setdefault(name, []).append(guarded)
                    for listeners in getattr(method, "listens_in", ()):
                        self._asleep.append((listeners, self._listener(guarded, listeners)))
        register_optimizer_step_pre_hook(self._step_hook(self._before_step))
        register_optimizer_step_post_hook(self._step_hook(self._after_step))
        self.tell("start")

    def _listener(self, method: Callable, listeners: list[Callable]) -> Callable:
        @out_of_sight
        def listener(*args: Any, **kwargs: Any) -> None:
            if method(*args, **kwargs) is ENOUGH and listener in listeners:
                listeners.remove(listener)
                self._asleep.append((listeners, listener))

        return listener

    def wake(self) -> None:
        while self._asleep:
            listeners, listener = self._asleep.pop(0)
            listeners.append(listener)

    def examines(self, key: Hashable) -> bool:
        """Count one more of these calls or steps, and say whether it is in the sample."""
        if self._is_resting:
            return False
        if len(self._counts) > _MOST_COUNTS:
            self._counts.clear()
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return count <= 16 or count % 256 < 5 or any(map(_insists, self._running.values()))

    def begin(self) -> None:
        self._counts.clear()
        self.wake()
        self.tell("on_begin")

    def rest(self) -> None:
        self._is_resting = True
        for listeners in LISTENERS.values():
            for some in listeners:
                some.clear()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepping.append(self.examines(self.models.count_step(optimizer)))
        if self._stepping[-1]:
            self.tell("before_step", optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._stepping and self._stepping.pop():
            self.tell("after_step", optimizer)

    def _step_hook(self, hear: Callable) -> Callable:
        hear = out_of_sight(hear)

        def on_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling() and current_recorder() is self._recorder:
                hear(optimizer)

        return never_compiled(on_step)

    def tell(self, event: str, *args: Any) -> list[Any]:
        return [method(*args) for method in self._told.get(event, ())]

    def _guarded(self, check: Check, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if check.kind not in self._running:
            return None
        try:
            return method(check, *args, **kwargs)
        except Exception as error:
            # It is no fault of the check's if the stack is nearly full, or the main thread is changing the notes.
            is_aside = method.__name__ == "notes" and threading.current_thread() is not threading.main_thread()
            if is_aside or isinstance(error, RecursionError):
                return None
            self._running.pop(check.kind, None)
            if check.kind == Models.kind:  # the others rely on it
                self._running.clear()
            self._failed[check.kind] = f"{type(error).__name__}: {error}"
            return None

    def notes(self) -> Notes:
        notes = {kind: self._guarded(check, type(check).notes) for kind, check in list(self._running.items())}
        return {kind: own for kind, own in (notes | {_SWITCHED_OFF: self._failed}).items() if own}

    def answer(self, kind: str, question: Any) -> Any:
        return self._running[kind].answer(question)


def findings(notes: dict[int, Notes], record: Record, ask: Callable[..., Any] = lambda *_: None) -> list[Finding]:
    """`ask(kind, rank, question)` reaches that check in that rank, while there is one."""
    found: list[Finding] = []
    for check in CHECKS:
        failures = [
            own[_SWITCHED_OFF][check.kind] for own in notes.values() if check.kind in own.get(_SWITCHED_OFF, ())
        ]
        by_rank = {rank: own[check.kind] for rank, own in sorted(notes.items()) if check.kind in own}
        if by_rank and not failures:
            try:
                found += check.findings(Evidence(by_rank, record, functools.partial(ask, check.kind)))
            except Exception as error:
                failures.append(f"{type(error).__name__}: {error}")
        if failures:
            _say_switched_off(check.kind, failures[0])
    return found


@functools.cache
def _say_switched_off(kind: str, why: str) -> None:
    print(f"labkit: the {kind} check failed, and was switched off ({why}). Your run is not affected.", file=sys.stderr)
