"""Remember what every list, set, deque, dict and object in this interpreter holds, and put that back later.

Modules, classes and instances all keep their attributes in dicts, so this undoes an assignment to a module, a patch on
a class, a registered hook, a logger's level and an import alike, with no list of where such things are kept. What is
held in C, such as torch's default dtype, is beyond it: see `reuse`.
"""

import abc
import collections
import contextlib
import functools
import gc
import itertools
from typing import Any

_CACHE: Any = functools._lru_cache_wrapper
_COLLECTIONS: dict[Any, Any] = {list: list.extend, set: set.update, collections.deque: collections.deque.extend}


class Snapshot:
    def __init__(self) -> None:
        gc.unfreeze()
        gc.collect()
        objects = gc.get_objects()
        referents = gc.get_referents(*objects)  # a dict that holds only plain values is not among the objects
        dicts = _instances(dict, objects) + _instances(dict, referents)
        for thing in objects:
            if type(thing).__dictoffset__ and not issubclass(type(thing), type):
                with contextlib.suppress(AttributeError, TypeError):
                    dicts.append(object.__getattribute__(thing, "__dict__"))  # which makes it, if it had none yet

        # A class's dict must be changed through the class, and a cache's only by clearing the cache.
        self._classes = {id(*gc.get_referents(vars(kind))): kind for kind in _instances(type, objects)}
        caches = _instances(_CACHE, objects)
        self._empty_caches = [cache for cache in caches if not cache.cache_info().currsize]
        self._abstract = _instances(abc.ABCMeta, objects)
        self._unregistered = [kind for kind in self._abstract if not vars(abc)["_get_dump"](kind)[0]]
        by_id = dict(zip(map(id, dicts), dicts))
        for held in gc.get_referents(*caches):
            by_id.pop(id(held), None)

        self._saved: list[tuple[Any, list, list]] = []
        found: dict[type, list] = {kind: _instances(kind, objects) for kind in _COLLECTIONS}
        found[dict] = list(by_id.values())
        for kind, containers in found.items():
            self._saved.append((kind, containers, [_copy(kind, container) for container in containers]))

    def restore(self) -> None:
        replaced = []  # kept until the end, so that no destructor runs in an interpreter that is half restored
        for kind, containers, copies in self._saved:
            has_changed = map(kind.__ne__, containers, copies)
            for container, copy in list(itertools.compress(zip(containers, copies), has_changed)):
                replaced.append(_copy(kind, container))
                self._put_back(kind, container, copy)
        for cache in self._empty_caches:
            cache.cache_clear()
        # An abstract class makes its sets on first use, and dates its cached answers with a counter that is held in C.
        for abstract in self._unregistered:
            abstract._abc_registry_clear()
        for abstract in self._abstract:
            abstract._abc_caches_clear()

    def _put_back(self, kind: Any, container: Any, copy: Any) -> None:
        owner = self._classes.get(id(container))
        if kind is not dict:
            kind.clear(container)
            _COLLECTIONS[kind](container, copy)
        elif owner:
            for name in container.keys() - copy.keys():
                delattr(owner, name)
            for name, value in copy.items():
                if name not in container or container[name] is not value:
                    setattr(owner, name, value)
        else:
            base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
            for key in dict.keys(container) - copy.keys():
                base.__delitem__(container, key)
            for key, value in copy.items():
                base.__setitem__(container, key, value)


def _instances(base: type, objects: list) -> list:
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _copy(kind: Any, container: Any) -> Any:
    """A plain copy, made without running any method of a subclass."""
    return dict(dict.items(container)) if kind is dict else kind(kind.__iter__(container))
