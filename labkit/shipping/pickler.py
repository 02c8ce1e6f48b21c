"""The pickler: cloudpickle's, with functions that keep their source and their cells."""

import collections
import contextlib
import dis
import functools
import hashlib
import importlib
import inspect
import itertools
import linecache
import multiprocessing.context
import multiprocessing.reduction
import os
import pkgutil
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch

from labkit.common.frames import is_users
from labkit.shipping import namespaces, objects
from labkit.shipping.modules import Modules, is_users_module
from labkit.shipping.namespaces import Lending, Summary, Variable
from labkit.shipping.storages import Cargo, Rebuilt

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_FUNCTION_SLOTS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
)
ATOMS = (str, bytes, int, float, bool, type(None))
_UNCHANGING = (
    str,
    bytes,
    tuple,
    frozenset,
    types.CodeType,
    types.ModuleType,
    types.BuiltinFunctionType,
    torch.dtype,
    np.dtype,
)

class_tokens: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()  # of the caller's classes
sent_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()  # in the caller
live_classes: set[bytes] = set()  # in a rank: the tokens of those that the caller still has


class Packer(cloudpickle.Pickler):
    def __init__(self, file: Any, cargo: Cargo, modules: Modules, lending: Lending | None = None) -> None:
        super().__init__(file, protocol=5)
        self.cargo, self.modules, self.lending = cargo, modules, lending
        self._singletons = objects.singletons()
        self._reducers: dict[type, objects.Reducer | None] = {}
        self.sources: dict[str, list[str]] = {}
        self.classes: list[type] = []
        self._lists_subclasses = False
        self.computed: list[torch.Tensor] = []  # tensors whose graph stays behind

    def dump(self, value: Any) -> None:
        """multiprocessing's locks and queues let themselves be pickled only for a process that is starting."""
        outer = multiprocessing.context.get_spawning_popen()
        multiprocessing.context.set_spawning_popen(self.cargo)  # type: ignore[arg-type]
        try:
            super().dump(value)
        finally:
            multiprocessing.context.set_spawning_popen(outer)

    def reducer_override(self, value: Any) -> Any:
        kind, to_ranks = type(value), self.cargo.to_ranks
        if kind is Rebuilt:
            return NotImplemented
        if id(value) in self._singletons:
            return getattr, self._singletons[id(value)]
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is types.CodeType:
            return self._reduce_code(value)
        if to_ranks and issubclass(kind, types.ModuleType):
            self.modules.need(value.__name__)
        elif to_ranks and kind is functools._lru_cache_wrapper:
            self._is_imported(value)
        elif to_ranks and kind is object and (name := self.modules.sentinels.get(id(value))):
            return pkgutil.resolve_name, (name,)
        elif issubclass(kind, torch.Tensor) and not value.is_leaf:
            self.computed.append(value)
        if kind not in self._reducers:
            self._reducers[kind] = objects.reducer_for(kind)
        reducer = self._reducers[kind]
        return reducer(value, self.cargo) if reducer else NotImplemented

    def _is_imported(self, value: Any) -> bool:
        homes = getattr(value, "__module__", None), getattr(value, "__globals__", {}).get("__name__")
        for home in homes if self.cargo.to_ranks else ():
            self.modules.consider(home)
        if is_importable := objects.is_importable(value):
            for home in homes if self.cargo.to_ranks else ():
                self.modules.need(home)
        return is_importable

    def _reduce_class(self, cls: type) -> Any:
        if not self.cargo.to_ranks and class_tokens.get(cls) in live_classes:
            return _sent_class, (class_tokens[cls],)  # a copy would overwrite the original's methods
        if self._is_imported(cls) and self.cargo.to_ranks:
            self.modules.look_at_class(cls)
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        if self.cargo.to_ranks and cls not in class_tokens:
            class_tokens[cls] = token = os.urandom(8)
            sent_classes[token] = cls
        self.classes.append(cls)
        return objects.amend_class(cls, reduced)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if function is torch._utils._rebuild_tensor_v3:
            return objects.same, (objects.rebuild_from_untyped,)
        if self._is_imported(function):
            return NotImplemented
        if compiled := objects.reduce_compiled(function):
            return compiled
        attributes = {name: getattr(function, name) for name in _FUNCTION_SLOTS} | vars(function)
        arguments = function.__code__, self._namespace(function), None, None, function.__closure__
        return _function, arguments, (attributes, self.globals_of(function)), None, None, _fill_function

    def _namespace(self, function: types.FunctionType) -> Any:
        """A library's closure gets the library's real globals; the user's gets a namespace that lasts."""
        space = function.__globals__
        name = space.get("__name__")
        if id(space) not in self.globals_ref:
            found: Any = {key: space[key] for key in ("__name__", "__package__", "__file__") if key in space}
            if name == "__main__" or (name and getattr(sys.modules.get(name), "__dict__", None) is space):
                if not objects.travels_whole(name) and not is_users_module(name):
                    found = Rebuilt(vars, Rebuilt(importlib.import_module, name))
                elif self.cargo.to_ranks:
                    found = Rebuilt(namespaces.namespace, name)
            self.globals_ref[id(space)] = found
        return self.globals_ref[id(space)]

    def globals_of(self, function: types.FunctionType) -> Rebuilt | None:
        space, target = function.__globals__, self._namespace(function)
        if isinstance(target, Rebuilt) and target.__reduce__()[0] is vars:
            return None
        used, names, imports = _names(function.__code__)
        self._lists_subclasses |= "__subclasses__" in names and is_users(function.__code__.co_filename)
        variables = {name: space[name] for name in (*used, "__package__") if name in space}
        modules = [value for _, value in parts_of(function) if isinstance(value, types.ModuleType)]
        submodules = [reached for module in modules for reached in self.modules.reached(module, names)]
        for name in imports if self.cargo.to_ranks else ():
            self.modules.need(name)
        if isinstance(target, dict):
            return Rebuilt(_update, target, variables, submodules)
        if self.lending:
            lent = [Variable(name, value, space) for name, value in variables.items() if type(value) not in ATOMS]
            self.lending.used.update((variable.key, variable) for variable in lent)
        return Rebuilt(_bind, target, variables, submodules)

    def _reduce_code(self, code: types.CodeType) -> tuple:
        """cloudpickle forgets the file name, and with it the cell and its source text."""
        name = code.co_filename
        if self.cargo.to_ranks and name not in self.sources and is_users(name) and not os.path.exists(name):
            self.sources[name] = linecache.getlines(name)
        for imported in _names(code)[2] if self.cargo.to_ranks and code.co_name == "<module>" else ():
            self.modules.need(imported)
        return _named_code, (*self.dispatch_table[types.CodeType](code), name)

    def subclasses(self) -> list[type]:
        """Those that no variable leads to, for code that asks a class for them."""
        return list(itertools.chain(*map(type.__subclasses__, self.classes))) if self._lists_subclasses else []

    def sent(self) -> dict[int, Any]:
        return {identity: value for identity, (_, value) in self.memo.copy().items()}


class LendingPacker(Packer):
    """Apart, since pickle asks `persistent_id` about every number in a list."""

    def persistent_id(self, value: Any) -> Any:
        return self.lending and self.lending.persistent_id(value)


class _Summarizer(Packer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.functions: list[types.FunctionType] = []

    def globals_of(self, function: types.FunctionType) -> None:
        self.functions.append(function)


def summarize(value: Any, modules: Modules) -> Summary | None:
    """None if the value cannot be pickled."""
    digest = hashlib.sha1(usedforsecurity=False)
    file = types.SimpleNamespace(write=digest.update)
    with contextlib.closing(Cargo(to_ranks=True)) as cargo:
        packer = _Summarizer(file, cargo, modules)
        try:
            packer.dump(value)
        except Exception:
            return None
        cargo.write(file)
    parts = {identity: part for identity, part in packer.sent().items() if _may_change(part)}
    is_shared = bool(cargo.fds) or any(
        type(part).__module__ == "multiprocessing.synchronize" for part in parts.values()
    )
    return Summary(digest.digest(), parts, packer.functions, is_shared)


def _may_change(value: Any) -> bool:
    if issubclass(type(value), type | types.FunctionType):
        return not objects.is_importable(value) and value.__module__ != "builtins"
    return not issubclass(type(value), (*_UNCHANGING, Rebuilt, Cargo))


def summary_of(value: Any) -> Summary | None:
    with contextlib.closing(Modules()) as modules:
        return summarize(value, modules)


def digest_of(value: Any) -> bytes | None:
    return summary.digest if (summary := summary_of(value)) else None


def dump_for_worker(value: Any, file: Any, protocol: int | None = None) -> None:
    """In a rank, for a process that it spawns, as loaders do on macOS: that cannot import a cell's Dataset."""
    is_script = hasattr(sys.modules["__main__"], "__file__")
    (multiprocessing.reduction.ForkingPickler if is_script else _WorkerPickler)(file, protocol).dump(value)


class _WorkerPickler(cloudpickle.Pickler):
    dispatch_table = collections.ChainMap(
        multiprocessing.reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return _class_in_worker, reduced[:2], *reduced[2:]
        return reduced


def _class_in_worker(make: Callable, arguments: tuple) -> type:
    cls: type = make(*arguments)
    setattr(sys.modules["__main__"], cls.__name__, cls)  # where pickle looks when a batch goes back
    return cls


def _function(code: types.CodeType, space: dict[str, Any], *arguments: Any) -> types.FunctionType:
    space.setdefault("__builtins__", sys.modules["builtins"])
    return types.FunctionType(code, space, *arguments)


def _fill_function(function: types.FunctionType, state: tuple) -> None:
    objects.set_attributes(function, state[0])


def _update(space: dict[str, Any], variables: dict[str, Any], _submodules: list) -> None:
    space.update(variables)


def _bind(space: dict[str, Any], variables: dict[str, Any], _submodules: list) -> None:
    namespaces.bind(space, variables)


def _sent_class(token: bytes) -> type:
    return sent_classes[token]


def _named_code(rebuild: Any, arguments: tuple, filename: str) -> types.CodeType:
    return rebuild(*arguments).replace(co_filename=filename)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[list[str], set[str], set[str]]:
    """The globals that the code uses, all of its names, and the modules that it may import."""
    instructions = list(dis.get_instructions(code))
    used = [step.argval for step in instructions if step.opname in _GLOBAL_OPS]
    strings = " ".join(text for text in code.co_consts if isinstance(text, str))
    if {"globals", "eval", "exec"} & set(used):
        used += re.findall(r"\w+", strings)
    elif {"query", "eval"} & set(code.co_names):  # of a DataFrame
        used += re.findall(r"@(\w+)", strings)
    names, imports = set(code.co_names), {step.argval for step in instructions if step.opname == "IMPORT_NAME"}
    imports |= {
        f"{package}.{step.argval}" for package in imports for step in instructions if step.opname == "IMPORT_FROM"
    }
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _names(inner)
            used, names, imports = used + more[0], names | more[1], imports | more[2]
    return list(dict.fromkeys(used)), names, imports


def named_arguments(fn: Callable, args: tuple) -> dict[str, Any]:
    try:
        named = inspect.signature(fn).bind_partial(*args).arguments
    except (TypeError, ValueError):
        named = dict(enumerate(args))  # type: ignore[arg-type]
    return {f"argument {name!r}": value for name, value in named.items()}


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        yield from ((f"variable {name!r}", cell.cell_contents) for name, cell in cells if cell != types.CellType())
        used = [name for name in _names(value.__code__)[0] if name in value.__globals__]
        yield from ((f"global {name!r}", value.__globals__[name]) for name in used)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from (("a default argument", default) for default in defaults)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, functools.partial):
        keywords = {f"argument {name!r}": part for name, part in value.keywords.items()}
        yield from (named_arguments(value.func, value.args) | keywords | {"its function": value.func}).items()
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif not isinstance(value, types.ModuleType) and not type(value).__module__.startswith(("multiproc", "threading")):
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, torch.nn.Module):
            attributes = {**value._parameters, **value._buffers, **value._modules} | attributes
        yield from ((f".{name}", item) for name, item in attributes.items() if name not in ("__dict__", "__weakref__"))
        if not isinstance(value, type):
            yield f"class {type(value).__name__}", type(value)
