"""What a script and its workers tell the supervisor, beyond what any rank does."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Wanted:
    """A worker is about to start. The answer has its descriptors, or none if it cannot be followed."""

    number: int | None  # the rank that it seems to have been given
    running: set[int]  # the pids of the workers that have not been waited for
    gpus: int  # that a rehearsal shows
    pipes: list[int]  # the inodes of the script's own stdout and stderr


@dataclass
class Launched:
    pid: int  # 0 if it could not be started


@dataclass
class Joined:
    """The sender is about to join a group as this rank."""

    rank: int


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


@dataclass
class StartsWorkers:
    """One of several copies of the script does, so the user probably wanted one copy."""
