"""The files of a recorded job. Each process has its own, named `rank-N.TIME-RESTARTS` and then:

    .ring               its latest calls, each written before it is made, so that it outlives SIGKILL
    .state              a State in MessagePack, replaced every second
    .SIGTERM, .SIGHUP   where it was when that signal came; empty if none did
    .stack              where it was when it crashed or was interrupted
    .stale              is there while the state cannot be replaced, as on a full disk

In version 1 they were named `rank-N`, a later job replaced them, and every signal wrote to `.stack`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from labkit.debug.recorded import old_notes
from labkit.watch.ring import CAPACITY
from labkit.watch.status import Ending, Status

VERSION = 2
BEAT = 1.0  # seconds between states
SIGNALS = "SIGTERM", "SIGHUP"
_ROWS = 500_000  # shared out among the ranks, so that a report on any number takes seconds
_FEWEST_ROWS = 256


class Launch(NamedTuple):
    """torchrun's variables for an attempt. The next job may have the very same."""

    run: str
    restarts: str  # as this machine's agent counts them
    ranks: str


@dataclass
class State:
    version: int
    rank: int
    ranks: int
    process: str  # as in its ring
    launch: Launch
    clock: float  # what to add to the rank's own times, which begin when its machine booted
    born: float
    status: Status
    job: str = ""  # a random name for the attempt, agreed on in init_process_group
    calls_made: int = 0
    notes: dict[str, Any] = field(default_factory=dict)  # of the checks, with the ledger of training
    ending: Ending | None = None


def capacity(ranks: int) -> int:
    """How many calls each rank's ring holds."""
    return min(CAPACITY, max(_FEWEST_ROWS, _ROWS // ranks))


def read_state(file: Path) -> State | None:
    """None if it is missing or cut off."""
    try:
        data = msgspec.msgpack.decode(file.read_bytes(), type=dict)
        if data.get("version", VERSION) > VERSION:
            raise ValueError(f"{file} has format {data['version']}, and this labkit reads {VERSION}. Upgrade it.")
        if data.get("version") == 1:
            old_notes.upgrade((data.get("ending") or data).get("notes", {}))
        return msgspec.convert(data, State)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
