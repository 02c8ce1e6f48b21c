"""The server that never forks: each rank is an interpreter of its own.

A script's ranks are new interpreters, as under torchrun. Importing torch takes seconds, so other ranks are kept as
spares and used again, if they have managed to return to the state in which they began (`reuse`).
"""

import os
import select
import time

from labkit.common.files import anonymous_file
from labkit.world.server import Server, command, kill_and_wait
from labkit.world.wire import Wire

_MOST_SPARES = 8  # each takes about 300 MB
_SPARE_SECONDS = 300


class SpawningServer(Server):
    def __init__(self, control: str) -> None:
        super().__init__(control)
        self.spares: list[int] = []
        self._wires: dict[int, Wire] = {}  # by pid, to the interpreters that may be used again
        self._last_used = 0.0
        self._imports = anonymous_file()  # where the ranks list the modules that a spare should import

    def start_rank(self, scratch: str, environ: dict[str, str] | None) -> int:
        if environ is not None:
            return _spawn(environ | {"PYTHONPATH": os.environ["PYTHONPATH"]}, "labkit.world.rank", scratch)
        self._forget_the_dead()
        pid = self.spares.pop() if self.spares else self._new_interpreter()
        self._wires[pid].tell(scratch)
        return pid

    def _new_interpreter(self) -> int:
        wire, far_end = Wire.pair()
        try:
            os.set_inheritable(far_end, True)
            os.set_inheritable(self._imports, True)
            pid = _spawn(dict(os.environ), "labkit.world.reuse", far_end, self._imports)
        finally:
            os.close(far_end)
        self._wires[pid] = wire
        return pid

    def _forget_the_dead(self) -> None:
        """A spare says nothing, so its socket has something to read only if it has died."""
        dead = [pid for pid in self.spares if self._has_news(pid)]
        kill_and_wait(dead)
        self.spares = [pid for pid in self.spares if pid not in dead]
        alive = self.spares + [pid for launch in self.launches for pid in launch.running]
        for pid in self._wires.keys() - alive:
            self._wires.pop(pid).close()

    def _has_news(self, pid: int) -> bool:
        poll = select.poll()
        poll.register(self._wires[pid], select.POLLIN)
        return bool(poll.poll(0))

    def take_back(self, pid: int) -> bool:
        """A rank that is fit to be used again has said so."""
        self._last_used = time.monotonic()
        if pid in self._wires and len(self.spares) < _MOST_SPARES and self._has_news(pid):
            try:
                self._wires[pid].receive()
            except EOFError:
                return False
            self.spares.append(pid)
        return pid in self.spares

    def idle(self) -> None:
        if time.monotonic() - self._last_used > _SPARE_SECONDS:
            kill_and_wait(self.spares)
            self.spares.clear()


def _spawn(environ: dict[str, str], module: str, *arguments: object) -> int:
    words = command(module, *arguments)
    return os.posix_spawn(words[0], words, environ, setpgroup=0)


def main(control: str, parent: str) -> None:
    server = SpawningServer(control)
    try:
        server.serve(int(parent))
    finally:
        kill_and_wait(server.spares)
