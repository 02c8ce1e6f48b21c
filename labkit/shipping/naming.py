"""Name a value by the path to it from the user's variables, as in `argument 'config' > ['model'] > .stream`."""

import collections
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from labkit.shipping.pickler import Pickler, closure_of, summary_of
from labkit.shipping.torch_internals import registered_in


def cannot_send(error: Exception, roots: dict, to_ranks: bool) -> TypeError:
    """The error for the value, among `roots` or inside one of them, that could not be pickled."""
    what = _path(roots, lambda part: not summary_of(part, to_ranks).digest, {}) or "a value"
    problem = f"it cannot be pickled ({error})"
    fix = "Make it inside the function instead." if to_ranks else "Return plain data, tensors or models instead."
    if "fork context" in str(error):
        problem = "it was made for processes forked from this one"
        fix = (
            "Make locks, queues, barriers, events and values from the spawn context: "
            "context = multiprocessing.get_context('spawn'); lock = context.Lock()."
        )
    return TypeError(f"Cannot send {what} {'to' if to_ranks else 'back from'} the ranks: {problem}. {fix}")


def name_of(value: Any, roots: dict) -> str:
    return _path(roots, lambda part: id(value) in summary_of(part).parts, {}) or f"a {type(value).__name__}"


def _path(parts: dict, leads_there: Callable, seen: dict, depth: int = 12) -> str:
    """Go down into the first part that `leads_there`, for as long as there is one."""
    for name, part in parts.items() if depth else ():
        if id(part) not in seen:
            seen[id(part)] = part
            if leads_there(part):
                rest = _path(_parts(part), leads_there, seen, depth - 1)
                return f"{name} > {rest}" if rest else f"{name} ({type(part).__name__})"
    return ""


def parts_of_call(fn: Callable, args: tuple) -> dict:
    try:
        arguments: dict = inspect.signature(fn).bind_partial(*args).arguments
    except (TypeError, ValueError):
        arguments = dict(enumerate(args))
    return _labelled("argument {!r}", arguments) | {getattr(fn, "__name__", "fn"): fn}


def globals_used(pickler: Pickler) -> dict:
    return {f"global {name!r}": value for name, value, _ in pickler.globals.values()}


def _labelled(label: str, parts: Any) -> dict:
    return {label.format(key): part for key, part in dict(parts).items()}


def _parts(value: Any) -> dict:
    if isinstance(value, FunctionType):
        defaults = {"its defaults": value.__defaults__, "its keyword defaults": value.__kwdefaults__}
        return _labelled("variable {!r}", closure_of(value)) | defaults
    if isinstance(value, MethodType):
        return {"self": value.__self__, value.__name__: value.__func__}
    if isinstance(value, functools.partial):
        return _labelled("argument {!r}", value.keywords) | parts_of_call(value.func, value.args)
    if isinstance(value, dict):
        return _labelled("[{!r}]", value)
    if isinstance(value, (list, tuple, set, collections.deque)):
        return _labelled("[{}]", enumerate(value))
    if isinstance(value, ModuleType) or type(value).__module__.startswith(("multiprocessing", "threading")):
        return {}  # the user knows nothing of what is inside
    registered = registered_in(value) if isinstance(value, nn.Module) else {}
    return _labelled(".{}", registered | getattr(value, "__dict__", {})) | {"its class": type(value)}
