"""Note where this process puts things on queues, since two kinds of hang show only after it has left that line.

multiprocessing pickles each item later, in a feeder thread. If that fails the item is dropped, and its reader waits for
ever. And a process cannot end until its feeder has written everything.
"""

import collections
import multiprocessing.queues
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.queues import Queue
from typing import Any

from labkit.common import patches
from labkit.common.frames import Place
from labkit.watch.origins import identify

_puts: collections.deque[tuple[int, Place]] = collections.deque(maxlen=256)  # each item's id, and where it was put
_dropped: list[tuple[Place, str]] = []  # the first item that was lost, and the error


def install() -> list[patches.Patch]:
    return [
        patches.wrap(Queue, "put", _put),
        patches.replace(Queue, "_on_queue_feeder_error", lambda show: staticmethod(_noting(show))),
        patches.wrap(multiprocessing.queues, "info", _on_error_at_exit),
    ]


def _put(put: Callable, queue: Queue, obj: Any, *args: Any, **kwargs: Any) -> None:
    caller, _ = identify(sys._getframe())
    _puts.append((id(obj), caller.place))
    put(queue, obj, *args, **kwargs)


def _noting(show: Callable) -> Callable:
    def on_error(error: BaseException, item: Any) -> None:
        _note_dropped(error, item)
        show(error, item)

    return on_error


def _on_error_at_exit(log: Callable, message: str, error: BaseException) -> None:
    """Once its process is ending, a feeder only logs its error."""
    _note_dropped(error, None)
    log(message, error)


def _note_dropped(error: BaseException, item: Any) -> None:
    puts = list(_puts)
    if puts and not _dropped:
        place = dict(puts).get(id(item), puts[-1][1])
        _dropped.append((place, traceback.format_exception_only(error)[-1].strip()[:500]))


def notes() -> dict[str, Any]:
    """To go with the checks' notes: the place of the last put, and what was dropped."""
    return ({"deadlock": _puts[-1][1]} if _puts else {}) | ({"dropped": _dropped[0]} if _dropped else {})


def forget() -> None:
    _puts.clear()
    _dropped.clear()


os.register_at_fork(after_in_child=forget)
