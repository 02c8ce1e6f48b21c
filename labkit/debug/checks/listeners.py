"""Let the checks hear of calls to functions of torch."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from labkit.common import patches
from labkit.watch.recorder import current_recorder
from labkit.watch.torch_internals import Target, never_compiled

LISTENERS: dict[Target, tuple[list[Callable], list[Callable]]] = {}  # told before, and after, a target is called


def install(applied: list[patches.Patch]) -> None:
    for target, (before, after) in LISTENERS.items():
        applied.append(patches.replace(*target, functools.partial(_tapped, before, after)))


def _tapped(before: list[Callable], after: list[Callable], original: Callable) -> Callable:
    """Listeners only look on. Those that come after get the result ahead of the arguments."""

    def tap(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (before or after) or current_recorder() is None:
            return original(*args, **kwargs)
        for listener in tuple(before):
            listener(*args, **kwargs)
        result = original(*args, **kwargs)
        for listener in tuple(after):
            listener(result, *args, **kwargs)
        return result

    return functools.wraps(original)(never_compiled(tap))
