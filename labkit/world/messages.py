"""What the notebook's process and the ranks say to each other."""

from dataclasses import dataclass, field

import torch

from labkit.watch.calls import Call
from labkit.watch.failures import Failure
from labkit.watch.replicas import Fingerprint, ModelKey
from labkit.world.options import Options


@dataclass
class Setup:
    """A rank's first message. It comes with the descriptor of the memory that watching uses."""

    rank: int
    options: Options
    scratch: str
    environ: dict[str, str]
    cwd: str
    path: list[str]
    default_dtype: torch.dtype
    authkey: bytes
    argv: list[str]
    is_live: bool


@dataclass
class Job:
    """Comes with the descriptors of a parcel that holds a function and its arguments."""

    is_last: bool


@dataclass
class Started:
    """Sent before the function is unpacked, which may hang, and again before it is called."""

    at: float


@dataclass
class Unwatched:
    """This torch lacks something that watching needs."""

    reason: str


@dataclass
class Stopped:
    """The rank found that its call differs from another rank's, and has not made it."""

    call: Call


@dataclass
class Finished:
    """Comes with the descriptors of a parcel that holds the value, unless there is a failure."""

    at: float
    failure: Failure | None = None
    clean_exit: Failure | None = None  # sys.exit(0), where that is a normal way to end
    unwaited: list[Call] = field(default_factory=list)
    models: dict[ModelKey, Fingerprint] = field(default_factory=dict)
    counts: dict[tuple, int] | None = None  # calls made so far, by channel; None if the rank takes no more jobs
