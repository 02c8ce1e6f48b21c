"""What a call depends on outside its pickle: the user's modules, libraries, and the user's patches to libraries.

The pickler shows `Dependencies` each module, class, function and code object that it meets:

    a module of the user's that a rank can import    -> `modules`, with the user's modules that it imports in turn
    a module of the user's that a rank cannot import -> it travels whole, as the notebook's own code does
    a library's module or class                      -> `patches`, if a function of the user's has been put on it
    code that has no file, such as a cell's          -> `sources`, for tracebacks
"""

import contextlib
import dis
import functools
import linecache
import operator
import os
import re
import struct
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from labkit.common.frames import LABKIT, is_users

_USES_A_GLOBAL = "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
FUNCTIONS = FunctionType, functools._lru_cache_wrapper
DEFINITIONS = type, *FUNCTIONS  # what pickle may find by its name


def is_importable(value: Any) -> bool:
    """Whether another process finds this function or class by its name."""
    try:
        found = operator.attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except (AttributeError, KeyError):
        return False
    return found is value and not any(map(travels_whole, _homes(value)))


def _homes(definition: Any) -> dict:
    """The module that a definition names, and the one in which it was written. They differ for a wrapper."""
    named = definition.__module__
    return dict.fromkeys([named, getattr(definition, "__globals__", {}).get("__name__", named)])


def travels_whole(module: Any) -> bool:
    """Whether the functions and classes of the module with this name are copied, and not imported."""
    copied = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or (bool(copied) and any(f"{module}.".startswith(f"{name}.") for name in copied))


def is_users_module(name: Any) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_users(file) and not file.startswith(LABKIT)


def is_users_own(module: Any) -> bool:
    return is_users_module(module) or travels_whole(module)


def users_function(attribute: Any) -> FunctionType | None:
    """The function behind a method or a property, if the user wrote it."""
    if type(attribute) is property:
        attribute = attribute.fget
    if type(attribute) in (staticmethod, classmethod):
        attribute = attribute.__func__
    return attribute if type(attribute) is FunctionType and is_users(attribute.__code__.co_filename) else None


class Names(NamedTuple):
    globals: list[str]
    attributes: set[str]
    imports: list[str]


@functools.lru_cache(1024)
def names_in(code: CodeType, package: str | None = None) -> Names:
    """The names that this code uses, and the code nested in it. Relative imports start from `package`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    used = [step.argval for step in steps if step.opname in _USES_A_GLOBAL]
    strings = " ".join(text for text in code.co_consts if isinstance(text, str))
    if {"globals", "eval", "exec"} & set(used):
        used += re.findall(r"\w+", strings)
    elif {"query", "eval"} & set(code.co_names):  # of a DataFrame
        used += re.findall(r"@(\w+)", strings)

    imports = []
    for level, members, step in zip(steps, steps[1:], steps[2:]):  # an import's two operands come just before it
        if step.opname == "IMPORT_NAME":
            base = str(package).rsplit(".", level.argval - 1)[0] if level.argval else ""
            imports += [f"{base}.{step.argval}".strip(".") + f".{name}".rstrip(".") for name in members.argval or [""]]

    attributes = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more = names_in(inner, package)
            used += more.globals
            attributes |= more.attributes
            imports += more.imports
    return Names(used, attributes, imports)


class Source(NamedTuple):
    """A module's file, as it was when this process imported it."""

    spec: Any  # a reload makes a new one
    stamp: tuple
    imports: list[str]


_sources: dict[str, Source] = {}


def stamp_of(module: Any) -> tuple:
    """The time and size of the module's file now, as the header of a .pyc file has them."""
    with contextlib.suppress(OSError):  # it may be inside a zip file
        status = os.stat(module.__file__)
        return int(status.st_mtime), status.st_size
    return ()


def _source_of(name: str) -> Source:
    module: Any = sys.modules[name]
    if name not in _sources or _sources[name].spec is not module.__spec__:
        stamp = stamp_of(module)
        imports = []
        with contextlib.suppress(Exception):  # there may be no .pyc file
            is_hashed, *imported = struct.unpack_from("<4xIII", Path(module.__cached__).read_bytes())
            stamp = stamp if is_hashed else tuple(imported)
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # the ranks will report it, with its line
            imports = names_in(compile(Path(module.__file__).read_bytes(), name, "exec"), module.__package__).imports
        _sources[name] = Source(module.__spec__, stamp, imports)
    return _sources[name]


def _can_be_imported(name: str) -> bool:
    top = name.partition(".")[0]
    for finder in sys.meta_path:
        if spec := finder.find_spec(top, None):
            return spec.origin == getattr(sys.modules.get(top), "__file__", None)
    return False


@functools.lru_cache(1024)
def _users_functions(cls: type, _identities: tuple) -> list[str]:
    """Cached by the identities of the class's attributes: Tensor alone has hundreds, and they seldom change."""
    return [name for name, value in vars(cls).items() if users_function(value)]


class Dependencies(contextlib.ExitStack):
    """Those of one call. Pickle inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[str, Source] = {}  # the user's, in the order in which a rank imports them
        self.patches: dict[tuple, Any] = {}  # by owner and name
        self.sources: dict[str, list[str]] = {}
        self.seen: set = set()  # the names of all modules and packages, and the ids of classes
        self._added: set[str] = set()

    def note(self, value: Any) -> None:
        kind = type(value)  # isinstance would set off the warning of a deprecated object
        if issubclass(kind, ModuleType):
            self.add_module(value.__name__)
        elif issubclass(kind, DEFINITIONS):
            for home in _homes(value):
                self._copy_unless_importable(home)
            if is_importable(value):
                for home in _homes(value):
                    self.add_module(home)
                self.add_class(value)
        elif kind is CodeType:
            filename = value.co_filename
            if is_users(filename) and not os.path.exists(filename):
                self.sources[filename] = linecache.getlines(filename)
            for name in names_in(value).imports:
                self.add_module(name)

    def _copy_unless_importable(self, name: Any) -> None:
        if name not in self.seen:
            self.seen.add(name)
            if is_users_module(name) and not travels_whole(name) and not _can_be_imported(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])

    def add_module(self, name: str) -> None:
        """A rank will import this name, and so the packages that it is in."""
        if name in self._added:
            return
        self._added.add(name)
        if "." in name:
            self.add_module(name.rpartition(".")[0])
        self._copy_unless_importable(name)
        if is_users_module(name) and not travels_whole(name):
            self.modules[name] = source = _source_of(name)
            for other in source.imports:
                self.add_module(other)

    def add_class(self, cls: Any) -> None:
        """Look for patches on a class and its bases."""
        for base in cls.__mro__ if issubclass(type(cls), type) else ():
            if id(base) not in self.seen:
                self.seen.add(id(base))
                for name in _users_functions(base, tuple(map(id, vars(base).values()))) if is_importable(base) else ():
                    self.add_patch(base, name)

    def add_patch(self, owner: Any, name: str) -> None:
        """Keep this attribute of a module or a class, if it is the user's function on a library's."""
        value = vars(owner).get(name)
        if function := users_function(value):
            library = owner.__module__ if isinstance(owner, type) else owner.__name__
            author = function.__globals__.get("__name__")
            if is_users_own(author) and not is_users_own(library):
                self.patches[owner, name] = value

    def follow(self, module: ModuleType, attributes: set[str]) -> list[ModuleType]:
        """The submodules that code with these attributes may reach from a module. Looks for patches on the way."""
        reached = []
        for name in sorted(attributes & vars(module).keys()):
            value = vars(module)[name]
            if sys.modules.get(f"{module.__name__}.{name}", module) is not value:
                self.add_patch(module, name)
                self.add_class(value)
            elif getattr(value, "__name__", module.__name__) != module.__name__:
                reached.append(value)
                if value.__name__.startswith(module.__name__):
                    reached += self.follow(value, attributes)
        return reached

    @functools.cached_property
    def sentinels(self) -> dict[int, tuple]:
        """The module and name of each `MISSING = object()` of the user's, by id. A copy of one would be no use."""
        return {
            id(value): (module, variable)
            for name, module in reversed(sys.modules.copy().items())
            if is_users_module(name) and not travels_whole(name)
            for variable, value in vars(module).items()
            if type(value) is object and _can_be_imported(name)
        }
