"""`labkit.span`: a row of the record for a stretch that the user has named."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from labkit.common.frames import users_place
from labkit.watch.record import Call, Signature
from labkit.watch.recorder import current_recorder


@contextmanager
def span(name: str) -> Iterator[None]:
    """Label a stretch of this rank's timeline. Does nothing outside a watched rank."""
    recorder = current_recorder()
    if recorder is None:
        yield
        return
    signature = Signature(str(name)[:200], users_place(sys._getframe(2)), kind="span")
    row = Call(recorder.rank, signature)
    row.start, row.queued_start, row.cpu_start = recorder.clocks.read()
    recorder.ring.add(row)
    try:
        yield
    finally:
        row.end, row.queued_end, row.cpu_end = recorder.clocks.read()
        recorder.ring.update(row)
