"""Hear of calls to functions of torch or of the standard library."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from labkit.common import patches
from labkit.common.torch_internals import never_compiled, out_of_sight
from labkit.watch.recorder import current_recorder

Target = tuple[Any, str]  # a class or a module, and the name of one of its functions

# By target. A tap is never taken off, as the user may have patched the same function over it. It only falls idle.
_listeners: dict[Target, dict[str, list[Callable]]] = {}


def before(owner: Any, name: str) -> Callable:
    """Mark a method of a check, to be called with the same arguments before each call of this function."""
    return functools.partial(_mark, (owner, name), "before")


def after(owner: Any, name: str) -> Callable:
    """Mark one to be called after each call, with the result ahead of the arguments."""
    return functools.partial(_mark, (owner, name), "after")


def _mark(target: Target, moment: str, method: Callable) -> Callable:
    vars(method).setdefault("listens_to", []).append((target, moment))
    return method


def listen(target: Target, moment: str, listener: Callable) -> Callable[[], None]:
    """Call the listener "before" or "after" the target, whose owner may be a dotted name. Returns the way to stop."""
    if target not in _listeners:
        owner, name = target
        listeners: dict[str, list[Callable]] = {"before": [], "after": []}
        owner = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
        patches.replace(owner, name, lambda original: _tapped(original, **listeners))
        _listeners[target] = listeners
    listener = out_of_sight(listener)
    _listeners[target][moment].append(listener)
    return functools.partial(_listeners[target][moment].remove, listener)


def _tapped(original: Callable, before: list[Callable], after: list[Callable]) -> Callable:
    def tap(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (before or after) or current_recorder() is None:
            return original(*args, **kwargs)
        for listener in before:
            listener(*args, **kwargs)
        result = original(*args, **kwargs)
        for listener in after:
            listener(result, *args, **kwargs)
        return result

    return functools.wraps(original)(never_compiled(tap))
