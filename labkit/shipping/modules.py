"""The user's modules. A rank imports them afresh, and then takes on the variables that differ in the caller.

Two kinds of difference are not the caller's doing: what a module computes from its rank, which is read off its
source, and whatever an edit of the file has changed since the caller imported it.
"""

import ast
import contextlib
import enum
import functools
import importlib
import importlib.util
import logging
import operator
import os
import pkgutil
import random
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from labkit.common.frames import is_users
from labkit.common.words import listed
from labkit.shipping.namespaces import Summary
from labkit.shipping.objects import is_importable, travels_whole, users_function
from labkit.shipping.storages import Rebuilt
from labkit.world import relay

Summarize = Callable[[Any], Summary | None]

# What a module computes from these at import is each process's own.
_OWN_ENVIRONMENT = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"}
_OWN_CALLS = {"get_rank", "get_world_size", "is_initialized", "getpid", "current_process", "current_device"}
_UNSEEDED = {"default_rng", "Random", "RandomState"}
_MISSING = object()
_applied: dict[Any, Any] = {}  # in a rank: the caller's last word, so that a live rank's own changes last


class _Source(NamedTuple):
    spec: Any  # a reload makes a new one
    stamp: tuple[int, int]  # of the file, as it was imported
    imports: set[str]
    own: set[str]  # the names whose values depend on the process


class _Entry(NamedTuple):
    path: str
    kind: str
    digest: bytes | None  # None if the value cannot travel
    identity: int
    value: Any
    is_own: bool
    is_shared: bool
    is_aliased: bool  # the function has it under another name too


_sources: weakref.WeakKeyDictionary[types.ModuleType, _Source] = weakref.WeakKeyDictionary()
_scanned: dict[int, tuple[list, list]] = {}  # by class: its attributes as last seen, and the user's among them


def _users_functions_on(cls: type) -> list[tuple[str, Any]]:
    """Tensor alone has hundreds of attributes, and they seldom change."""
    attributes, (before, found) = [cls, *vars(cls).values()], _scanned.get(id(cls), ([], []))
    if len(before) != len(attributes) or not all(map(operator.is_, before, attributes)):
        if not is_importable(cls):
            return []
        found = [(name, value) for name, value in list(vars(cls).items()) if users_function(value)]
        _scanned[id(cls)] = attributes, found
    return found


class Modules:
    """Decides, while one parcel is packed, how each module that it touches gets to the ranks."""

    def __init__(self) -> None:
        self.imported: dict[str, types.ModuleType] = {}  # the user's
        self.patches: dict[tuple[Any, str], Any] = {}  # the user's functions on a library's modules and classes
        self._seen: set[Any] = set()
        self._copied: list[types.ModuleType] = []

    def consider(self, name: Any) -> None:
        """Have a module of the user's travel whole if the ranks cannot import it."""
        if name not in self._seen:
            self._seen.add(name)
            if is_users_module(name) and not travels_whole(name) and not _can_be_imported(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._copied.append(sys.modules[name])

    def need(self, name: Any) -> None:
        """The ranks will import this module."""
        self.consider(name)
        if name not in self.imported and is_users_module(name) and not travels_whole(name):
            self.imported[name] = sys.modules[name]
            for other in _source(sys.modules[name]).imports:
                self.need(other)

    def reached(self, module: types.ModuleType, names: set[str]) -> Iterator[types.ModuleType]:
        """The submodules that code with these names may reach from here. Notes the patches on its way."""
        for name in sorted(names & vars(module).keys()):
            value = vars(module)[name]
            if not issubclass(type(value), types.ModuleType):  # isinstance would set off a deprecated object's warning
                self._note_patch(module, name, value)
                self.look_at_class(value)
            elif value.__name__ != module.__name__ and id(value) == id(sys.modules.get(f"{module.__name__}.{name}")):
                yield value
                yield from self.reached(value, names) if value.__name__.startswith(f"{module.__name__}.") else ()

    def look_at_class(self, cls: Any) -> None:
        for base in cls.__mro__ if issubclass(type(cls), type) else ():
            if id(base) not in self._seen:
                self._seen.add(id(base))
                for name, value in _users_functions_on(base):
                    self._note_patch(base, name, value)

    def _note_patch(self, owner: Any, name: str, value: Any) -> None:
        if function := users_function(value):
            home = function.__globals__.get("__name__")
            owners = owner.__module__ if isinstance(owner, type) else owner.__name__
            is_foreign = home == "__main__" or (is_users_module(home) and not is_users_module(owners))
            if is_foreign and not owners.startswith("labkit") and not travels_whole(owners):
                self.patches[owner, name] = value

    def state(self, name: str, summarize: Summarize, sent: set[int], summarize_there: Summarize) -> list[Rebuilt]:
        """Unpickling this gives a rank's module the caller's variables."""
        module, entries, cases = self.imported[name], [], []
        source = _source(module)
        for path, value in _variables(module):
            if isinstance(value, type | types.FunctionType) and path == value.__name__ and is_importable(value):
                summarize(value)  # only to learn what it needs
                if isinstance(registry := vars(value).get("registry"), types.MappingProxyType):
                    cases.append(Rebuilt(_register, value, dict(registry)))
                continue
            summary, is_own = summarize(value), path.partition(".")[0] in source.own
            is_shared = summary.is_shared if summary else type(value).__module__ == "multiprocessing.synchronize"
            is_aliased = bool(summary and id(value) in summary.parts and id(value) in sent)
            going = value if is_shared or (summary and not is_own) else None
            digest = summary.digest if summary else None
            entries.append(_Entry(path, type(value).__name__, digest, id(value), going, is_own, is_shared, is_aliased))
        was_edited = source.stamp != _stamp(module)
        return [Rebuilt(_adopt, name, source.stamp, was_edited, entries, summarize_there), *cases]

    def defaults(self) -> list[Rebuilt]:
        """In `def f(options=OPTIONS)`, the default must stay that very variable once the ranks have the caller's."""
        variables = {
            id(value): f"{name}:{path}"
            for name, module in self.imported.items()
            for path, value in _variables(module)
            if type(value).__dictoffset__ or type(value).__hash__ is None  # it can be changed in place
        }
        return [
            Rebuilt(_point_defaults, f"{name}:{path}", aliases)
            for name, module in self.imported.items()
            for path, function in _functions(module)
            if (aliases := {key: variables[id(own)] for key, own in _defaults(function) if id(own) in variables})
        ]

    @functools.cached_property
    def sentinels(self) -> dict[int, str]:
        """`MISSING = object()` in a module of the user's is only any use as itself."""
        return {
            id(value): f"{name}:{variable}"
            for name in filter(is_users_module, list(sys.modules))
            for variable, value in vars(sys.modules[name]).items()
            if type(value) is object and not travels_whole(name) and _can_be_imported(name)
        }

    def libraries(self) -> set[str]:
        """The packages that the parcel has touched so far."""
        return {name.partition(".")[0] for name in self._seen if isinstance(name, str)}

    def close(self) -> None:
        for module in self._copied:
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)


def is_users_module(name: Any) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return isinstance(file, str) and is_users(file) and name != "__main__" and not name.startswith("labkit.")


def _variables(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """With the plain attributes of its classes, as `Config.lr`."""
    for name, value in list(vars(module).items()):
        is_submodule = sys.modules.get(f"{module.__name__}.{name}", module) is value
        if name.isidentifier() and not name.startswith("__") and not is_submodule:
            yield name, value
            if isinstance(value, type) and value.__module__ == module.__name__ and not issubclass(value, enum.Enum):
                for attribute, part in list(vars(value).items()):
                    if not attribute.startswith(("__", "_abc_")) and not hasattr(type(part), "__get__"):
                        yield f"{name}.{attribute}", part


def _functions(module: types.ModuleType) -> Iterator[tuple[str, types.FunctionType]]:
    for name, value in list(vars(module).items()):
        is_own_class = issubclass(type(value), type) and value.__module__ == module.__name__
        methods = [(f"{name}.{key}", own) for key, own in vars(value).items()] if is_own_class else []
        for path, part in [(name, value), *methods]:
            if type(part) is types.FunctionType and part.__module__ == module.__name__:
                yield path, part


def _defaults(function: types.FunctionType) -> list[tuple[int | str, Any]]:
    return [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]


def _point_defaults(name: str, aliases: dict[int | str, str]) -> None:
    with contextlib.suppress(AttributeError, ValueError):  # the file has been edited, which is said elsewhere
        function = pkgutil.resolve_name(name)
        values = dict(_defaults(function))
        values |= {key: pkgutil.resolve_name(path) for key, path in aliases.items() if key in values}
        function.__defaults__ = tuple(value for key, value in values.items() if isinstance(key, int))
        function.__kwdefaults__ = {key: value for key, value in values.items() if isinstance(key, str)}


def _can_be_imported(name: str) -> bool:
    top = name.partition(".")[0]
    for finder in sys.meta_path:
        if spec := finder.find_spec(top, None):
            return spec.origin == getattr(sys.modules.get(top), "__file__", None)
    return False


def _stamp(module: Any) -> tuple[int, int]:
    """As in the header of a .pyc file."""
    with contextlib.suppress(OSError):  # it may be inside a zip file
        status = os.stat(module.__file__)
        return int(status.st_mtime) & 0xFFFFFFFF, status.st_size
    return 0, 0


def _source(module: Any) -> _Source:
    if module in _sources and _sources[module].spec is module.__spec__:
        return _sources[module]
    stamp = _stamp(module)
    with contextlib.suppress(OSError, TypeError, struct.error), open(vars(module).get("__cached__"), "rb") as compiled:
        is_hashed, *imported = struct.unpack("<4xIII", compiled.read(16))
        stamp = stamp if is_hashed else tuple(imported)
    source = _sources[module] = _Source(module.__spec__, stamp, set(), set())
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
        tree = ast.parse(Path(module.__file__).read_bytes())
        source.imports.update(_imports(tree, module.__package__))
        others = {
            name for other in source.imports if is_users_module(other) for name in _source(sys.modules[other]).own
        }
        for statement in tree.body:
            if any(_depends_on_process(node, source.own, others) for node in ast.walk(statement)):
                names = _changed_by(statement)
                source.own.update(name for name in names if not isinstance(vars(module).get(name), types.ModuleType))
    return source


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _depends_on_process(node: ast.AST, own: set[str], others: set[str]) -> bool:
    match node:
        case ast.Constant(value=str(text)):
            return text in _OWN_ENVIRONMENT
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[], keywords=[]) if name in _UNSEEDED:
            return True
        case ast.Attribute(attr=name):
            return name in _OWN_CALLS or name in others
        case ast.Name(id=name, ctx=ast.Load()):
            return name in _OWN_CALLS or name in own
        case ast.alias(name=name, asname=alias) if name in others or name == "*":
            own.update(others if name == "*" else [alias or name])
    return False


def _changed_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            yield name
        case (
            ast.Attribute(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _changed_by(child)


def _register(function: Any, cases: dict[type, Callable]) -> None:
    """For a function of functools.singledispatch."""
    for kind in cases.keys() - function.registry.keys():
        function.register(kind, cases[kind])


def _adopt(name: str, stamp: tuple, was_edited: bool, entries: list[_Entry], summarize: Summarize) -> None:
    module, ignored = sys.modules[name], []
    if _applied.setdefault(name, stamp) != stamp:
        relay.send_warning(f"{name} was reloaded, but live ranks keep its old code. Call world.restart().")
    for entry in entries:
        *classes, attribute = entry.path.split(".")
        owner = getattr(module, classes[0], None) if classes else module
        latest = entry.digest, entry.identity if entry.is_shared else None
        if owner is None or _applied.get((name, entry.path)) == latest:
            continue
        _applied[name, entry.path] = latest
        ours = vars(owner).get(attribute, _MISSING)
        is_same = type(ours).__name__ == entry.kind
        if is_same and entry.digest and not entry.is_shared:
            is_same = (summary := summarize(ours)) is not None and summary.digest == entry.digest
        if entry.is_own:
            is_an_object = isinstance(ours, dict | list) or hasattr(ours, "__dict__")
            if not is_same and is_an_object and not isinstance(ours, random.Random | logging.Logger):
                ignored.append(entry.path)
        elif entry.is_shared or (
            entry.digest and (entry.is_aliased if is_same else ours is _MISSING or not was_edited)
        ):
            setattr(owner, attribute, entry.value)
        elif not is_same:
            ignored.append(entry.path)
    if ignored:
        why = (
            "was edited after you imported it" if was_edited else "makes them for each rank, or they cannot be pickled"
        )
        fix = "Reload the module" if was_edited else "If you have changed them here, do so inside the function instead"
        names = listed(f"{name}.{path}" for path in ignored)
        relay.send_warning(f"The ranks have their own {names}, which differ from this process's: {name} {why}. {fix}.")
