"""In a rank: the globals of the functions that were copied to it. On a live rank they last from call to call."""

import sys
from typing import Any

from labkit.world import relay

_UNSET = object()
namespaces: dict[str, dict] = {}  # by module name; the real globals of a module that the rank has imported
_received: dict[tuple, Any] = {}  # the caller's latest value of each global, by the namespace's id and its name


def namespace(module: str) -> dict:
    fresh = vars(sys.modules[module]) if module == "__main__" else {"__name__": module}
    return namespaces.setdefault(module, fresh)


def bind(space: dict, variables: dict) -> None:
    """Take in the globals that a function brings, except those that this rank has assigned for itself."""
    for name, value in variables.items():
        key = id(space), name
        earlier = _received.get(key, _UNSET)
        if space.get(name, earlier) is earlier:
            space[name] = _received[key] = value
        elif earlier is not _UNSET:
            _received[key] = value
            if _differs(value, earlier):
                relay.send_warning(
                    f"{name!r} has a new value here, but the ranks have assigned their own and keep it. "
                    f"To replace theirs, use %%ranks --take {name}, or assign it in a function."
                )


def _differs(new: Any, old: Any) -> bool:
    """What can change in place is cached, and so arrives as the same object. The rest is sent each time."""
    if type(new) is type(old) and isinstance(new, tuple):
        return len(new) != len(old) or any(map(_differs, new, old))
    if isinstance(new, (int, float, complex, str, bytes, frozenset)):
        return repr(new) != repr(old)
    return new is not old


def assign(variables: dict) -> None:
    """Make these the rank's own globals, as if a cell had assigned them."""
    space = namespace("__main__")
    space.update(variables)
    for name in variables:
        _received.pop((id(space), name), None)


def look_up(name: str) -> tuple[bool, Any]:
    """Whether this rank has a global of that name, and its value."""
    for space in namespace("__main__"), *namespaces.values():
        if name in space:
            return True, space[name]
    return False, None
