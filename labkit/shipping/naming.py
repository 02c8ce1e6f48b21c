"""Name a value by the path to it from the user's variables, above all one that cannot travel."""

import collections
import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from labkit.shipping import objects
from labkit.shipping.modules import Modules
from labkit.shipping.pickler import ATOMS, Packer, parts_of
from labkit.shipping.storages import Cargo


def refusal(error: Exception, roots: dict[str, Any], to_ranks: bool) -> TypeError:
    path = _unpicklable(iter(roots.items()), to_ranks, {})
    what = " > ".join(name for name, _ in path) + f" ({type(path[-1][1]).__name__})" if path else "a value"
    problem = f"it cannot be pickled ({error})"
    if "fork context" in str(error):
        problem = "it was made for processes forked from this one"
        fix = (
            "Make locks, queues, barriers, events and values from the spawn context: "
            "context = multiprocessing.get_context('spawn'); lock = context.Lock()."
        )
    elif to_ranks:
        fix = "Make it inside the function instead."
    else:
        fix = "Return plain data, tensors or models instead."
    return TypeError(f"Cannot send {what} {'to' if to_ranks else 'back from'} the ranks: {problem}. {fix}")


def _unpicklable(parts: Iterator[tuple[str, Any]], to_ranks: bool, seen: dict, depth: int = 0) -> list[tuple[str, Any]]:
    for name, part in parts if depth < 12 else ():
        if type(part) in ATOMS or id(part) in seen:
            continue
        seen[id(part)] = part
        with contextlib.closing(Cargo(to_ranks)) as cargo, contextlib.closing(Modules()) as modules:
            try:
                Packer(types.SimpleNamespace(write=id), cargo, modules).dump(part)
            except Exception:
                return [(name, part), *_unpicklable(parts_of(part), to_ranks, seen, depth + 1)]
    return []


def find(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each by its shortest path."""
    queue, seen = collections.deque(roots.items()), {}
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if is_wanted(value):
                yield path, value
            elif not (isinstance(value, type | types.FunctionType) and objects.is_importable(value)):
                queue.extend((f"{path} > {name}", part) for name, part in parts_of(value) if type(part) not in ATOMS)


def names_of(values: list[Any], roots: dict[str, Any]) -> list[str]:
    wanted = set(map(id, values))
    names = {
        id(part): name for name, part in itertools.islice(find(roots, lambda part: id(part) in wanted), len(wanted))
    }
    return [names.get(id(value), f"a {type(value).__name__}") for value in values]
