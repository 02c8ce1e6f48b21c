"""What the user has set on their modules. A rank imports them afresh, and then takes on those variables alone.

Which variables they are is measured. One more process imports the modules outside any world, once for each edit:

    the caller's module --+
                          +-- differs: the user has set it --> Override --> replaces the rank's own
    the baseline import --+-- the same: it stays as the rank's import made it, from its rank or not

A dict, a list or an object may hold both sorts, so a rank merges those three ways, part by part. The attributes of a
module's classes count as its variables, and so do the defaults, attributes and closures of its functions.
"""

import enum
import importlib
import inspect
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.common.words import listed
from labkit.shipping.dependencies import (
    DEFINITIONS,
    FUNCTIONS,
    Dependencies,
    is_importable,
    is_users_module,
    stamp_of,
    users_function,
)
from labkit.shipping.namespaces import namespaces
from labkit.shipping.pickler import ATOMS, Pickler, Summary, closure_of, summarize, summary_of
from labkit.shipping.rebuilding import Rebuilt, same
from labkit.world import relay

_MISSING = object()
_AS_WRITTEN = Summary(b"a function, as its file has it")
_MOST_PARTS = 2000  # of one variable that a baseline tells apart
_EDITED = "the file was edited after you imported it. Reload the module"
_UNPICKLABLE = "what is here cannot be pickled. Make it inside the function instead"
_WRAPPED = "a function that was decorated after its import travels by name, without the decorator. Give it a new name"
_NO_BASELINE = (
    "the module cannot be imported outside a world, so labkit cannot tell what you have set. Set it inside the function"
)


class _Baseline(NamedTuple):
    """One value, as an import outside any world makes it."""

    kind: str = ""
    digest: bytes | None = b""
    parts: dict = {}  # a _Baseline for each, by key or attribute
    seed: Any = None  # of a random generator
    text: str = ""  # of a name or a path


class Override(NamedTuple):
    """A value that a rank is to put in the place of its own."""

    path: tuple  # a module or a class, and then the keys that lead from it to the variable
    value: Any
    version: Any  # changes when the value does
    baseline: _Baseline = _Baseline()
    is_changed: bool = True  # if not, it is sent only to stay shared, or to stay one object under all its names
    obstacle: str = ""  # why the rank must keep its own all the same
    pid: int = 0  # the caller's

    @property
    def name(self) -> str:
        return ".".join([self.path[0].__name__, *map(str, self.path[1:])])


def _parts(value: Any) -> dict:
    """What a value holds, by key, index or attribute."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, FunctionType):
        defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        return vars(value) | defaults | closure_of(value)
    slots = [name for name in getattr(type(value), "__slots__", ()) if name[:2] != "__" and hasattr(value, name)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _put(owner: Any, key: Any, value: Any) -> None:
    """Set or delete one of an object's `_parts`."""
    if isinstance(owner, FunctionType) and key in owner.__code__.co_freevars:
        owner = owner.__closure__[owner.__code__.co_freevars.index(key)]  # type: ignore[index]
        key = "cell_contents"
    if isinstance(owner, (dict, list)):
        owner[key] = value
        if value is _MISSING:
            del owner[key]
    elif value is _MISSING:
        delattr(owner, key)
    elif isinstance(owner, type):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)  # it may be frozen


def _undecorated(value: Any) -> Any:
    """The function behind a method or a decorator. One of `singledispatch` keeps its cases itself."""
    value = users_function(value) or value
    is_function = issubclass(type(value), FUNCTIONS) and not hasattr(value, "registry")
    return inspect.unwrap(value) if is_function else value


def _kind(value: Any) -> str:
    """The name of its class, or of a function's code, which gives a decorator away."""
    return value.__code__.co_name if type(value) is FunctionType else type(value).__name__


def _seed(value: Any) -> Any:
    """The seed of a random generator, or "unknown" if the system chose it or it is not kept. None for other values."""
    if type(value) is torch.Generator:
        return value.initial_seed()
    if type(value) is np.random.Generator:
        seed = str(getattr(value.bit_generator.seed_seq, "entropy", ""))
        return seed if len(seed) < 30 else "unknown"  # the system's have 128 bits
    return "unknown" if type(value) in (random.Random, np.random.RandomState) else None


def _variables(owner: Any, path: tuple, dependencies: Dependencies) -> Iterator[tuple[tuple, Any, Summary]]:
    """Each variable of a module, by its path from the module's name."""
    for key, value in list(_parts(owner).items()):
        name = f"{'.'.join(path)}.{key}"
        inner = _undecorated(value)
        is_pythons_own = str(key).startswith("__") and "defaults" not in key and not users_function(inner)
        if type(key) is not str or is_pythons_own or sys.modules.get(name, _MISSING) is value:
            continue
        is_defined_here = issubclass(type(inner), DEFINITIONS) and name == f"{inner.__module__}.{inner.__qualname__}"
        is_as_written = is_defined_here and users_function(value) is inner
        summary = _AS_WRITTEN if is_as_written else summarize(value, dependencies)
        yield (*path, key), value, summary
        # Of a value that cannot be pickled as a whole, the other parts can still travel.
        kind = type(value)
        is_in_parts = not summary.digest and len(path) < 4 and (kind is dict or is_users_module(kind.__module__))
        if is_in_parts or (is_defined_here and not isinstance(inner, enum.EnumType)):
            yield from _variables(inner, (*path, key), dependencies)


# Outside any world


def _measure(names: tuple, environ: dict) -> dict[tuple, _Baseline]:
    os.environ.clear()
    os.environ.update(environ, MPLBACKEND="agg")  # so that no window opens
    for stream in 1, 2:  # the user has seen what the import prints
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    modules = {name: importlib.import_module(name) for name in names}
    return {
        path: _baseline(value, _MOST_PARTS)._replace(digest=summary.digest)
        for name, module in modules.items()
        for path, value, summary in _variables(module, (name,), Dependencies())
    }


def _baseline(value: Any, most_parts: int) -> _Baseline:
    summary = summary_of(value)
    parts = _parts(value) if summary.digest and not issubclass(type(value), (*DEFINITIONS, ModuleType)) else {}
    share = most_parts // (len(parts) + 1)
    inner = {key: _baseline(part, share) for key, part in parts.items() if share and type(key) in (str, int)}
    text = str(value)[:1000] if isinstance(value, (str, Path)) else ""
    return _Baseline(_kind(value), summary.digest, inner, _seed(value), text)


# In the caller

_baselines: dict[tuple, Any] = {}  # by the modules, their files and the surroundings of the import


class OverrideFinder:
    """Finds the overrides of one call. Pickling one may lead to more modules, so ask until there is no new one."""

    def __init__(self, dependencies: Dependencies, run_alone: Callable | None) -> None:
        self.found: dict[tuple, Override] = {}
        self._dependencies = dependencies
        self._run_alone = run_alone
        self._variables: dict[str, list] = {}  # by module
        self._baselines: dict | None = None

    def find_more(self, pickler: Pickler) -> list[Override]:
        known = len(self.found)
        dependencies = self._dependencies
        for path, patch in dependencies.patches.copy().items():
            if path not in self.found:
                self.found[path] = Override(path, patch, summarize(patch, dependencies).digest)
        if len(self._variables) < len(dependencies.modules):
            self._look_at_modules()
        pickled = pickler.pickled().keys() if self._variables else set()
        for name, variables in self._variables.items():
            was_edited = dependencies.modules[name].stamp != stamp_of(sys.modules[name])
            for path, value, summary in variables:
                if path not in self.found and (override := self._compare(path, value, summary, pickled, was_edited)):
                    self.found[path] = override
        return list(self.found.values())[known:]

    def _look_at_modules(self) -> None:
        modules = self._dependencies.modules
        while len(self._variables) < len(modules):  # a variable may lead to another module
            name = list(modules)[len(self._variables)]
            self._variables[name] = list(_variables(sys.modules[name], (name,), self._dependencies))
        key = *modules, *(stamp_of(sys.modules[name]) for name in modules), *os.environ.items(), os.stat(".").st_ino
        if not _baselines.get(key) and self._run_alone:
            if len(_baselines) > 32:
                _baselines.clear()
            # It runs as it is unpickled, and so before the caller's settings are in force, as a rank's imports do.
            _baselines[key] = self._run_alone(same, (Rebuilt(_measure, tuple(modules), dict(os.environ)),))
        self._baselines = _baselines.get(key)

    def _compare(self, path: tuple, value: Any, summary: Summary, pickled: Any, was_edited: bool) -> Override | None:
        baseline = (self._baselines or {}).get(path, _Baseline())
        is_changed = (_kind(value), summary.digest) != (baseline.kind, baseline.digest)
        is_shared = summary.is_shared or type(value).__module__ == "multiprocessing.synchronize"
        if not (is_changed or is_shared or not pickled.isdisjoint(summary.parts)):
            return None
        obstacle = ""
        if is_changed and not is_shared:
            home = is_importable(value) and f"{value.__module__}.{value.__qualname__}"
            if summary is _AS_WRITTEN or home == ".".join(path):  # it travels by this very name
                if was_edited or not baseline.kind:
                    return None
                obstacle = _WRAPPED
            elif summary.digest is None:
                obstacle = _UNPICKLABLE
                value = None
            elif self._baselines is None:
                obstacle = _NO_BASELINE
            elif was_edited and baseline.kind:
                obstacle = _EDITED
        version = summary.digest, is_shared and id(value)
        return Override((sys.modules[path[0]], *path[1:]), value, version, baseline, is_changed, obstacle, os.getpid())


# In a rank

_stamps: dict[str, tuple] = {}
_applied: dict[tuple, tuple] = {}  # by path: the latest override, and the owner and the rank's own value before it


def import_modules(stamps: dict[str, tuple]) -> None:
    for name, stamp in stamps.items():
        namespaces[name] = vars(importlib.import_module(name))
        if _stamps.get(name, stamp) != stamp:
            relay.send_warning(f"{name} was reloaded, but live ranks keep its old code. Call world.restart().")
        _stamps[name] = stamp


def apply(overrides: list[Override]) -> None:
    """On a live rank an override is applied once, so that the rank's later changes last, and undone when it is gone."""
    paths = {override.path for override in overrides}
    for path, (old, owner, own) in list(_applied.items()):
        if path not in paths and old.is_changed:
            del _applied[path]
            if not old.obstacle:
                _put(owner, path[-1], own)
    refused: dict[str, list] = {}
    for override in overrides:
        owner, *keys, key = path = override.path
        for step in keys:
            owner = _undecorated(_parts(owner).get(step))
        old, _, own = _applied.get(path, (None, None, _parts(owner).get(key, _MISSING)))
        if type(owner) in ATOMS or (old and (old.version, old.obstacle) == (override.version, override.obstacle)):
            continue
        _applied[path] = override, owner, own
        value = _merge(override.value, own, override.baseline, override.pid)
        if not override.obstacle:
            _put(owner, key, value)
        elif override.obstacle in (_UNPICKLABLE, _WRAPPED) or summary_of(value).digest != summary_of(own).digest:
            refused.setdefault(override.obstacle, []).append(override.name)
    for obstacle, names in refused.items():
        relay.send_warning(f"The ranks have their own {listed(names)}, and not this process's: {obstacle}.")


def _merge(callers: Any, own: Any, baseline: _Baseline, callers_pid: int) -> Any:
    """The caller's value, but for the parts that the caller has left alone and this rank's import made differently."""
    if not baseline.kind or own is _MISSING or summary_of(own).digest == baseline.digest:
        return callers
    if summary_of(callers).digest == baseline.digest or (baseline.seed is not None and baseline.seed == _seed(callers)):
        return own  # drawing from a generator is not setting it
    if _kind(callers) != _kind(own):
        return callers
    if isinstance(own, (int, str, Path)):
        is_named_by_pid = str(callers).replace(str(callers_pid), str(os.getpid())) == str(own)
        return own if is_named_by_pid else _with_own_rank(callers, own, baseline.text)
    if not baseline.parts:
        return callers
    parts = dict(_parts(callers))
    for key, part in _parts(own).items():
        if key in parts:
            parts[key] = _merge(parts[key], part, baseline.parts.get(key, _Baseline()), callers_pid)
        elif key not in baseline.parts and type(key) is str:  # only this rank's import made it
            parts[key] = part
    if isinstance(callers, tuple):
        return getattr(callers, "_make", type(callers))(parts.values())
    for key, part in parts.items():
        _put(callers, key, part)
    return callers


def _with_own_rank(callers: Any, own: Any, outside: str) -> Any:
    """A name made from the time and the rank differs at every import, so it looks set. Its rank stays this rank's."""
    pieces = [re.split(r"(\d+)", str(text)) for text in (callers, own, outside)]
    if len({tuple(each[::2]) for each in pieces}) > 1:  # more than their numbers differ
        return callers
    rank = os.environ["RANK"]
    text = "".join(ours if ours == rank and theirs == fresh else theirs for theirs, ours, fresh in zip(*pieces))
    return callers if text == str(callers) else type(callers)(text)
