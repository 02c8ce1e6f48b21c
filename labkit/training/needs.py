"""What a strategy says about itself, so that a run that cannot work is refused before it starts."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, TypeVar

from labkit.common.words import listed
from labkit.world.options import whole_number

Function = TypeVar("Function", bound=Callable)


@dataclass(frozen=True)
class Needs:
    """A decorator for a strategy. A strategy works without it, and what it needs is then found out in the ranks."""

    weights: Literal["replicas", "shards", "shared"] | None = None
    combines: Literal["gradients", "weights", "nothing"] | None = None  # what the ranks average
    one_rank: bool = False
    options: Mapping[str, Callable[[str, Any], object]] = field(default_factory=dict)  # a check for each
    submodules: str = ""  # the option whose keys name submodules of the model
    carries_over: str = ""  # the option with which it keeps something from one epoch for the next

    def __call__(self, strategy: Function) -> Function:
        vars(strategy)["needs"] = self
        return strategy


def unwrapped(strategy: Callable) -> Callable:
    return unwrapped(strategy.func) if isinstance(strategy, functools.partial) else strategy


def code_of(strategy: Callable) -> CodeType:
    """Of the function, or of an object's `__call__`. One that is written in C gets this function's."""
    function = inspect.unwrap(unwrapped(strategy))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", code_of.__code__)


def needs_of(strategy: Callable) -> Needs:
    needs = getattr(unwrapped(strategy), "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def name_of(strategy: Callable) -> str:
    return getattr(unwrapped(strategy), "__name__", type(unwrapped(strategy)).__name__)


def options_of(strategy: Callable) -> list[str]:
    return list(inspect.signature(strategy).parameters)[1:]


def one_of(*choices: str | None) -> Callable[[str, Any], None]:
    def check(name: str, value: Any) -> None:
        if value not in choices:
            raise ValueError(unknown(name, value, filter(None, choices)))

    return check


def steps_by_name(name: str, value: Any) -> None:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} maps submodules' names to numbers of steps, as in {{'policy': 3}}; got {value!r}.")
    for key, steps in (value or {}).items():
        whole_number(f"{name}[{key!r}]", steps)


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    known = list(known)
    close = difflib.get_close_matches(str(given).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Choose from {listed(known, most=30)}."
