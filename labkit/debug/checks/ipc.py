"""`deadlock`, where the waits are multiprocessing's own: on a queue, a lock or a join."""

import multiprocessing.queues
from typing import Any

from labkit.common.frames import Place, users_place
from labkit.debug.checks.check import Check, before


class Ipc(Check):
    kind = "deadlock"

    def on_begin(self) -> None:
        self._last_put: Place | None = None

    @before(multiprocessing.queues.Queue, "put")
    def _note_put(self, *args: Any, **kwargs: Any) -> None:
        self._last_put = users_place()

    def notes(self) -> Place | None:
        """A process that cannot end has left the user's code, so this is the line to show."""
        return self._last_put
