"""The variables that live ranks keep from one call to the next, so that what they change in place lasts.

    first call    the variable is pickled whole. The caller notes its digest, and each rank keeps the objects in it.
    later calls   same digest:    the pickle only refers to the rank's objects, whatever the rank has made of them
                  other digest:   it is pickled whole again, with a warning if the rank had changed its own too
                  rebound, gone:  both sides drop it

A reference can be to any object inside a variable. So a new optimizer, for instance, gets the parameters of the model
that the ranks have been training.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.common.tensors import is_dense
from labkit.shipping import namespaces
from labkit.shipping.pickler import ATOMS, Pickler, Variable, closure_of, summarize, summary_of
from labkit.shipping.rebuilding import Rebuilt
from labkit.shipping.storages import root_of
from labkit.world import relay

_serials = itertools.count()


class _Entry(NamedTuple):
    variable: Variable
    digest: bytes | None  # when it was sent
    parts: dict[int, Any]  # the objects in it that can change, by their ids in the caller


Entries = dict[int, _Entry]  # by serial number


class VariableCache:
    """In the caller: what the ranks of one live world hold."""

    def __init__(self) -> None:
        self.entries: dict[int, Entries] = {}  # by rank
        self.modules: dict[str, Any] = {}  # that earlier calls reached, as in Dependencies
        self.patches: dict[tuple, Any] = {}

    def groups(self, ranks: Iterable[int]) -> list[list[int]]:
        """The ranks that hold the same, and so can take one payload. They differ after a call on only some of them."""
        known = {serial: entry for entries in self.entries.values() for serial, entry in entries.items()}
        abandoned = [serial for serial, entry in known.items() if _is_abandoned(entry.variable, known.values())]
        for entries in self.entries.values():
            for serial in abandoned:
                entries.pop(serial, None)
        groups: dict[frozenset, list[int]] = {}
        for rank in ranks:
            groups.setdefault(frozenset(self.entries.setdefault(rank, {})), []).append(rank)
        return list(groups.values())


def _is_abandoned(variable: Variable, entries: Iterable[_Entry]) -> bool:
    if variable.namespace is not None:
        return variable.namespace.get(variable.name) is not variable.value
    # A closure's cell takes no weak reference, so see whether any reference to it is not the cache's.
    identity = id(variable.value)
    ours = sum((identity in entry.parts) + (id(entry.variable.value) == identity) for entry in entries)
    return sys.getrefcount(variable.value) - 1 <= ours


def take(variables: dict[str, Any], ranks: Iterable[int], cache: VariableCache) -> Any:
    """An argument that assigns these variables on live ranks as they are here, whatever the ranks have made of them."""
    parts = summary_of(variables).parts.keys() if variables else set()
    for rank in ranks:
        entries = cache.entries.get(rank, {})
        cache.entries[rank] = {serial: entry for serial, entry in entries.items() if parts.isdisjoint(entry.parts)}
    return Rebuilt(namespaces.assign, variables)


def _state_of(fn: Any, seen: tuple = ()) -> Iterator[Variable]:
    """The variables that a function to call has, other than its globals."""
    bound: Iterable = ()
    if isinstance(fn, MethodType):
        yield from _state_of(fn.__self__)
    elif isinstance(fn, functools.partial):
        yield from _state_of(fn.func)
        bound = *fn.args, *fn.keywords.values()
    elif isinstance(fn, FunctionType):
        bound = *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()
        values = closure_of(fn)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            value = values.get(name)
            if not isinstance(value, (type, FunctionType)):
                yield Variable(name, cell)
            elif value not in seen:
                yield from _state_of(value, (*seen, value))
    elif not isinstance(fn, BuiltinFunctionType):
        bound = [fn]
    for value in bound:
        if not issubclass(type(value), (type, FunctionType)):
            yield Variable(f"the function's {type(value).__name__}", value)


class CachingPickler(Pickler):
    """Pickles one call for live ranks that hold the same entries."""

    def start(self, fn: Any, cache: VariableCache, rank: int) -> None:
        for name in cache.modules:  # the ranks may go on using what earlier calls brought
            self.dependencies.add_module(name)
        for owner, name in cache.patches:
            self.dependencies.add_patch(owner, name)
        self.kept = dict(cache.entries[rank])
        self._state = {id(variable.value): variable for variable in _state_of(fn)}
        self._cached = set().union(*(entry.parts for entry in self.kept.values()))
        self._unchanged: dict[int, bool] = {}

    def persistent_id(self, value: Any) -> tuple | None:
        """A reference to the ranks' own copy, which `cached_object` follows."""
        if id(value) in self._cached:
            for serial, entry in self.kept.items():
                if id(value) in entry.parts and self._is_unchanged(serial):
                    return serial, id(value)
        return None

    def _is_unchanged(self, serial: int) -> bool:
        if serial not in self._unchanged:
            entry = self.kept[serial]
            now = summarize(entry.variable.value, self.dependencies)
            self._unchanged[serial] = now.digest == entry.digest and now.parts.keys() >= entry.parts.keys()
            if self._unchanged[serial]:
                self.functions += now.functions  # the ranks have these, but their globals may have changed
        return self._unchanged[serial]

    def finish(self, cache: VariableCache, ranks: list[int]) -> tuple[Entries, "Update"]:
        """Have the ranks hold what was pickled whole. Returns those new entries, and what becomes of the old ones."""
        pickled = self.pickled()
        serials = {_key(entry.variable): serial for serial, entry in self.kept.items()}
        new = {}
        overwritten = []
        for key, variable in (self._state | self.globals).items():
            if type(variable.value) in ATOMS:
                continue
            if key in serials:
                if self._is_unchanged(serials[key]):
                    continue
                overwritten.append(serials[key])
            summary = summary_of(variable.value)
            # Leave out the objects that pickling makes afresh each time.
            parts = {at: part for at, part in summary.parts.items() if at in pickled or self.persistent_id(part)}
            if parts:
                new[next(_serials)] = _Entry(variable, summary.digest, parts)
        self.dump(Rebuilt(_hold, [(serial, *entry.variable[:2], entry.parts) for serial, entry in new.items()]))
        for serial in overwritten:
            del self.kept[serial]
        cache.entries |= {rank: dict(self.kept) for rank in ranks}
        cache.modules = self.dependencies.modules
        cache.patches = self.dependencies.patches
        return new, Update(set(self.kept), overwritten, self._views(new, pickled))

    def _views(self, new: Entries, pickled: dict[int, Any]) -> dict[int, str]:
        """The kept entries that a new variable is a view of, with its name. On the ranks it will be a copy."""
        names = {_memory(pickled.get(at)): entry.variable.name for entry in new.values() for at in entry.parts}
        names.pop(None, None)
        if not names:
            return {}
        return {
            serial: names[memory]
            for serial, entry in self.kept.items()
            for memory in map(_memory, entry.parts.values())
            if memory and memory in names
        }


def _key(variable: Variable) -> Any:
    return id(variable.value) if variable.namespace is None else (id(variable.namespace), variable.name)


def _memory(value: Any) -> int | None:
    """The same number for all the views of a private tensor or array."""
    if type(value) is np.ndarray and type(root_of(value)) is np.ndarray:
        return id(root_of(value))
    is_private = type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value) and not value.is_shared()
    return value.untyped_storage().data_ptr() if is_private else None


# In a rank

_held: Entries = {}


class Update(NamedTuple):
    """What a call does to the entries that a rank holds already, by their serial numbers."""

    kept: set[int]
    overwritten: list[int]
    views: dict[int, str]  # with the name of a new variable that shares its memory in the caller

    def apply(self) -> None:
        for serial in *self.overwritten, *self.views:
            (name, value, _), digest, _ = _held[serial]
            if summary_of(value).digest == digest:
                continue
            if view := self.views.get(serial):
                relay.send_warning(
                    f"{view!r} shares its memory with {name!r} here, but the ranks have changed theirs, and get a "
                    f"copy with this process's values. Make {view!r} inside the function."
                )
            else:
                relay.send_warning(
                    f"{name!r} was changed both here and on the ranks. The ranks now have this process's, so their "
                    "changes to it may be lost. To keep them, make your change on the ranks, with world.run or %%ranks."
                )
        for serial in _held.keys() - self.kept:
            del _held[serial]


def _hold(entries: list) -> None:
    for serial, name, value, parts in entries:
        _held[serial] = _Entry(Variable(name, value), summary_of(value).digest, parts)


def cached_object(reference: tuple) -> Any:
    serial, identity = reference
    return _held[serial].parts[identity]
