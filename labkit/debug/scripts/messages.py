"""What a script and its workers tell the supervisor, beyond what any rank does."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Launched:
    """The script has started a worker, which will attach by itself."""

    pid: int
    number: int | None  # the rank that it seems to have been given
    running: set[int]  # the pids of the other workers that have not been waited for


@dataclass
class Joining:
    """The sender is about to join a group as this rank. It waits for an answer."""

    rank: int
    size: int


@dataclass
class Dismissed:
    """The script is about to signal this worker. It waits until the worker has sent Notes and closed the descriptor."""

    pid: int


@dataclass
class Notes:
    notes: dict[str, Any]


@dataclass
class Handled:
    """The script has seen that this worker failed."""

    pid: int


class StartsWorkers:
    """One of several copies of the script does, so the user probably wanted one copy."""


class WantsLine:
    """The sender is at a debugger's prompt. The answer is a line from the keyboard."""
