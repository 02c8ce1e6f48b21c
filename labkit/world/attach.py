"""In a rank or a script's worker: connect to the supervisor, and answer its requests from then on.

work socket      the main thread's: Setup, Assignment and Rejoin come in; Started, Stopped and Finished go out
request socket   a thread of labkit's answers with `handlers`, even while the main thread is blocked
two pipes        stdout and stderr
a ring           the record of calls, in memory that the supervisor reads
"""

import contextlib
import faulthandler
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from labkit.common.files import anonymous_file, close_all
from labkit.watch import hooks, recorder
from labkit.watch.agreement import Agreement
from labkit.watch.recorder import current_recorder
from labkit.watch.ring import RING_BYTES, Ring
from labkit.watch.status import take_notes, take_status
from labkit.world import connections, exiting, outsiders, relay
from labkit.world.protocol import Hello, Setup, Stopped, Unwatched
from labkit.world.server import SOCKET, remove_openmp_marker
from labkit.world.wire import Wire

DUMP_STACK = signal.SIGURG  # ignored by default, so harmless before the handler is there


@dataclass
class Link:
    """A process's ties to its supervisor."""

    work: Wire
    requests: Wire
    setup: Setup
    ring: Ring
    agreement: Agreement
    fds: list[int]  # those that came with the setup


link: Link | None = None
_asking = threading.RLock()
handlers: dict[str, Callable] = {
    "status": lambda: take_status(0),  # the supervisor knows the rank
    "notes": take_notes,
    "check": lambda kind, question: (own := current_recorder()) and own.checks.answer(kind, question),
    "threads": lambda: outsiders.has_other_threads(threading.main_thread()),
    "disconnect": connections.disconnect_from,
    "tied to groups": connections.variables_tied_to_groups,
    "has handler": exiting.has_handler,
    "interrupt": exiting.interrupt,
    "abandon": exiting.abandon,
}


def attach(scratch: str, relayed: Collection[int] = (1, 2)) -> Link:
    """Become one of the processes of the launch that has this scratch folder. `relayed` lists the streams to send."""
    global link
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{scratch}/{SOCKET}")
    work = Wire(connection.detach())
    requests, far_end = Wire.pair()
    ring = anonymous_file(RING_BYTES)
    outputs = [_pipe_from(standard, standard in relayed) for standard in (1, 2)]
    handed_over = [far_end, ring, *outputs]
    work.send(Hello(os.getpid()), handed_over)
    setup, fds = work.receive()
    link = Link(work, requests, setup, Ring(ring), Agreement(fds[0]), fds)
    close_all(handed_over)  # not sooner: macOS may discard a socket that is closed while it is on its way

    stacks = open(f"{scratch}/stack-{os.getpid()}", "ab")  # noqa: SIM115 (faulthandler keeps it)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACK, stacks)
    exiting.allow_interrupts()
    remove_openmp_marker(os.getpid())  # now, in case that the server dies first
    relay.report_nested_bars()
    threading.Thread(target=_answer, args=(requests,), name="labkit", daemon=True).start()
    return link


def _pipe_from(standard: int, is_relayed: bool) -> int:
    reader, writer = os.pipe()
    if is_relayed:
        os.dup2(writer, standard)
    os.close(writer)
    return reader


def tell(message: object, *fds: int) -> None:
    if link:
        link.work.send(message, fds)


def ask(message: object) -> Any:
    """Send a message from within a piece of work, and wait for the answer. None if the launch is being stopped."""
    assert link
    with _asking, contextlib.suppress(EOFError):
        tell(message)
        return link.work.receive()[0]


def start_watching(link: Link) -> None:
    """Live ranks count their calls even when unwatched, so that none is left to pair with the next cell's."""
    options = link.setup.options
    if not options.watch and not link.setup.is_live:
        hooks.uninstall()
        return
    lacking = hooks.install()
    if lacking:
        tell(Unwatched(lacking))
        return
    recorder.start(
        link.setup.rank,
        link.ring,
        link.agreement if options.watch else None,
        lambda call: tell(Stopped(call)),
        checked=options.watch,
        ignore=options.ignore,
        drift_every_step=options.drift_every_step,
    )


def _answer(requests: Wire) -> None:
    """Also ends this process and its children if the caller has gone."""
    try:
        while True:
            (number, name, *arguments), fds = requests.receive()
            try:
                answer = handlers[name](*arguments)
            except Exception:  # the other threads are changing what is being read
                answer = None
            requests.send((number, answer))
            close_all(fds)
    except (EOFError, OSError):
        if link:
            os.killpg(0, signal.SIGKILL)


def detach() -> None:
    """A forked child does this at once. With its parent's sockets open, it would hide the parent's end."""
    global link
    if link:
        link.work.close()
        link.requests.close()
    link = None


os.register_at_fork(after_in_child=detach)
