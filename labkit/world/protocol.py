"""What a process and its supervisor say to each other, in the order in which they say it."""

from dataclasses import dataclass

from labkit.watch.record import Call
from labkit.watch.status import Ending
from labkit.world.options import Options


@dataclass
class Hello:
    """Comes with the descriptors of the process's socket for requests, its ring, its stdout and its stderr."""

    pid: int


@dataclass
class Surroundings:
    """What a rank takes over from the caller."""

    environ: dict[str, str]
    path: list[str]
    argv: list[str]
    umask: int
    tempdir: str | None
    authkey: bytes
    in_notebook: bool


@dataclass
class Setup:
    """Comes with the descriptors of the agreement, the working folder and, for a script, stdin."""

    rank: int
    options: Options
    scratch: str
    is_live: bool
    surroundings: Surroundings


@dataclass
class Unwatched:
    """This torch lacks something that watching needs."""

    reason: str


@dataclass
class Assignment:
    """Comes with the payload of a function and its arguments."""

    is_last: bool


@dataclass
class Started:
    """Sent before the function is unpacked, which may hang, and again before it is called."""

    at: float
    has_unpacked: bool = False


@dataclass
class Stopped:
    """The rank found that its call differs from another rank's, and has not made it."""

    call: Call


@dataclass
class Finished:
    """Comes with the payload of the value, unless there is a failure."""

    ending: Ending
    takes_more: bool = False


@dataclass
class Rejoin:
    """After a hang, live ranks leave their groups and meet again in this file. They answer with `Finished`."""

    store: str
