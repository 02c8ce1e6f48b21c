"""The user's stack on a rank with the values in it, and the lines of a report that set the ranks' stacks side by side.

Only numbers, booleans and the shapes of tensors are kept, since anything else may be a secret. They are recognised by
their exact types, so none of the user's code runs to get them.
"""

import inspect
import linecache
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch

from labkit.common import torch_internals
from labkit.common.frames import label, walk
from labkit.common.words import name_ranks

Value = bool | int | float | tuple[int, ...]  # the last is a tensor's shape

_NUMPY_NUMBERS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
_MOST_VARIABLES = 200  # kept of each frame
_MOST_SHOWN = 10  # frames of a stack, values of a frame, and sets of ranks


@dataclass(frozen=True)
class Frame:
    """One of the user's frames. It has `variables` if the rank was still there when it was looked at."""

    filename: str
    lineno: int
    function: str
    source: str
    variables: dict[str, Value] = field(default_factory=dict)
    location: str = ""  # the file and the line, as the user knows them


Stack = list[Frame]  # outermost first


def snapshot(frames: Sequence[FrameType], linenos: Sequence[int] = ()) -> Stack:
    """The stack of these frames, which come innermost first. They are at their present lines, or at `linenos`."""
    stack: Stack = []
    for frame, lineno in zip(frames, linenos or [frame.f_lineno or 0 for frame in frames]):
        code = frame.f_code
        source = linecache.getline(code.co_filename, lineno).strip()[:500]
        stack.insert(0, Frame(code.co_filename, lineno, code.co_name, source, variables_of(frame)))
    return stack


def variables_of(frame: FrameType) -> dict[str, Value]:
    """A frame's own variables, and the attributes of its `self`."""
    code, namespace = frame.f_code, frame.f_locals
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    if not is_function and type(namespace) is not dict:
        return {}
    named = dict(namespace)
    attributes = inspect.getattr_static(named.get("self"), "__dict__", None)
    if inspect.isgetsetdescriptor(attributes):  # and not a property of the user's
        named |= {f"self.{name}": value for name, value in dict(attributes.__get__(named["self"])).items()}
    is_traced = any(caller.f_trace for caller in walk(frame))  # so Python writes `namespace` back to the variables
    if is_function and type(namespace) is dict and sys.getrefcount(namespace) <= 3 and not is_traced:
        # Before Python 3.13 this is a copy that the frame holds on to, and it would keep the user's tensors alive.
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            namespace.pop(name, None)
    values = ((name, _value(value)) for name, value in named.items() if type(name) is str)
    return dict([(name, value) for name, value in values if value is not None][:_MOST_VARIABLES])


def _value(value: Any) -> Value | None:
    kind = type(value)
    if type(kind) is type and kind in _NUMPY_NUMBERS:
        return _value(value.item())
    if kind is bool or kind is float or (kind is int and value.bit_length() < 64):
        return value
    if issubclass(kind, torch.Tensor):
        return torch_internals.shape_of(value)
    return None


def locate(filename: str, lineno: int) -> str:
    return f"{label(filename)}, line {lineno}"


def describe_callers(stacks: dict[int, Stack], should_meet: bool) -> list[str]:
    """How the ranks came to their lines. If they `should_meet`, it says in which function their stacks part."""
    if all(len(stack) <= 1 for stack in stacks.values()):
        return []
    alike = _group({rank: tuple(_lines(stack)) for rank, stack in stacks.items()})
    first = next(iter(stacks.values()))
    if len(alike) > 1 and should_meet:
        depth = next((depth for depth, level in enumerate(zip(*alike)) if len(set(level)) > 1), 0)
        title = f"The ranks' stacks part in {first[depth].function}. Outermost first:"
    else:
        title = "The stack, outermost first:"
    rows = []
    for lines, ranks in alike.items():
        if len(lines) > _MOST_SHOWN:
            lines = (*lines[: _MOST_SHOWN // 2], "...", *lines[-_MOST_SHOWN // 2 :])
        rows.append((ranks, lines))
    return [title, *_table(rows)]


def _lines(stack: Stack) -> list[str]:
    return [f"{frame.location}, in {frame.function}:  {frame.source}" for frame in stack]


def describe_values(stacks: dict[int, Stack]) -> list[str]:
    """For each function that several ranks are in, the values that differ between them."""
    functions: dict[tuple[str, str], dict[int, dict[str, Value]]] = {}
    for rank, stack in sorted(stacks.items()):
        for frame in stack:
            if frame.variables:
                functions.setdefault((frame.filename, frame.function), {})[rank] = frame.variables
    lines = []
    for (_, function), variables in functions.items():
        names = _differing(variables)
        if names:
            texts = {rank: ", ".join(_assignments(own, names)) for rank, own in variables.items()}
            lines.append(f"Values that differ in {function}:")
            lines += _table([(ranks, [text]) for text, ranks in _group(texts).items()])
    return lines


def _differing(variables: dict[int, dict[str, Value]]) -> list[str]:
    """Floats come last, since a loss differs in any run. A variable that only holds the rank is left out."""
    by_name: dict[str, dict[int, Value]] = {}
    for rank, own in variables.items():
        for name, value in own.items():
            by_name.setdefault(name, {})[rank] = value
    names = [
        name
        for name, values in by_name.items()
        if len(set(map(_shown, values.values()))) > 1
        and not ("rank" in name.lower() and all(value == rank for rank, value in values.items()))
    ]
    names.sort(key=lambda name: any(isinstance(value, float) for value in by_name[name].values()))
    return names[:_MOST_SHOWN]


def _assignments(variables: dict[str, Value], names: list[str]) -> Iterable[str]:
    for name in filter(variables.__contains__, names):
        value = variables[name]
        yield f"{name}.shape = {_shown(value)}" if isinstance(value, tuple) else f"{name} = {_shown(value)}"


def _shown(value: Value) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    return str(float(f"{value:.6g}") if isinstance(value, float) else value)


def _group(by_rank: dict[int, Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for rank, value in sorted(by_rank.items()):
        groups.setdefault(value, []).append(rank)
    return groups


def _table(rows: Sequence[tuple[list[int], Sequence[str]]]) -> list[str]:
    """Each set of ranks beside its lines."""
    shown = [(name_ranks(ranks), lines) for ranks, lines in rows[:_MOST_SHOWN]]
    width = max(len(who) for who, _ in shown)
    table = [f"  {'' if at else who:{width}}   {line}" for who, lines in shown for at, line in enumerate(lines)]
    left_out = [rank for ranks, _ in rows[_MOST_SHOWN:] for rank in ranks]
    return table + [f"  and others on {name_ranks(left_out)}"] * bool(left_out)
