"""The pickler: cloudpickle's, with functions that keep their source, their cells and their globals.

    value --> Pickler --+--> the pickle
                        +--> Attachments: memory and descriptors
                        +--> Dependencies: modules and patches, on the way to the ranks only

`summarize` runs the same pickler into a hash, to tell later whether a value has changed.
"""

import hashlib
import importlib
import multiprocessing.context
import pickle
import sys
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from labkit.common.files import close_all
from labkit.shipping import classes, namespaces, objects
from labkit.shipping.dependencies import Dependencies, is_importable, is_users_own, names_in
from labkit.shipping.rebuilding import Rebuilt, same, set_attributes
from labkit.shipping.storages import Attachments
from labkit.shipping.torch_internals import reduce_compiled

ATOMS = str, bytes, int, float, bool, type(None)
_FUNCTION_SLOTS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
)
_UNCHANGING = str, bytes, tuple, frozenset, CodeType, ModuleType, BuiltinFunctionType, torch.dtype, np.dtype


class Variable(NamedTuple):
    name: str
    value: Any
    namespace: Any = None  # the globals that it is one of, if any


class Pickler(cloudpickle.Pickler):
    """With `dependencies` it pickles for the ranks, and with None for the way back."""

    def __init__(self, file: Any, dependencies: Any) -> None:
        super().__init__(file, 5)
        self.attachments = Attachments(to_ranks=bool(dependencies))
        self.dependencies = dependencies
        self.classes: dict[str, Any] = {}  # those that travel whole, by token
        self.globals: dict[Any, Variable] = {}  # that the copied functions use, by their namespace's id and their name
        self.attributes: set[str] = set()  # that they name
        self.functions: list = []  # whose globals have not been pickled
        self._singletons = objects.singletons()

    def dump(self, value: Any) -> None:
        """multiprocessing's locks and queues let themselves be pickled only for a process that is starting."""
        context: Any = multiprocessing.context
        outer = context.get_spawning_popen()
        context.set_spawning_popen(self.attachments)
        try:
            super().dump(value)
        finally:
            context.set_spawning_popen(outer)

    def pickled(self) -> dict[int, Any]:
        """The objects that have been pickled so far, by id."""
        return {identity: value for identity, (_, value) in self.memo.copy().items()}

    def left_to_pickle(self) -> list:
        """The globals of `functions`, and the subclasses that no variable leads to, for code that asks for them."""
        left = list(map(self.globals_of, self.functions))
        self.functions = []
        if "__subclasses__" in self.attributes:
            pickled = self.pickled()
            for cls in self.classes.values():
                subclasses: list = type.__subclasses__(cls)
                left += [each for each in subclasses if id(each) not in pickled]
        return left

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Rebuilt:
            return value.recipe
        if id(value) in self._singletons:
            return getattr, self._singletons[id(value)]
        if self.dependencies:
            self.dependencies.note(value)
            if kind is object and id(value) in self.dependencies.sentinels:
                return getattr, self.dependencies.sentinels[id(value)]
        if kind is FunctionType:
            return NotImplemented if is_importable(value) else reduce_compiled(value) or self._reduce_function(value)
        if kind is CodeType:  # cloudpickle forgets the file name, and with it the cell and its text
            return _code, (*self.dispatch_table[kind](value), value.co_filename)
        if issubclass(kind, type):
            return self._reduce_class(value)
        return objects.reduce.dispatch(kind)(value, self.attachments)

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:  # it is found by its name
            return reduced
        make, (*arguments, token, extra), state, _, _, fill = reduced
        if not self.dependencies and token in classes.callers_tokens:
            return classes.sent_class, (token,)  # a copy would overwrite the methods of the caller's class
        return classes.amend(cls, make, (*arguments, self.note_class(token, cls), extra), state, fill)

    def note_class(self, token: str, cls: type) -> str:
        self.classes[token] = cls
        return token

    def _reduce_function(self, function: Any) -> tuple:
        attributes = {name: getattr(function, name) for name in _FUNCTION_SLOTS} | vars(function)
        arguments = function.__code__, self._namespace(function.__globals__), function.__closure__
        state = Rebuilt(set_attributes, function, attributes), self.globals_of(function)
        return _function, arguments, state, None, None, same

    def _namespace(self, space: dict) -> Any:
        """What becomes a function's `__globals__` on arrival."""
        name = space.get("__name__")
        if _is_a_librarys(space):
            return Rebuilt(vars, Rebuilt(importlib.import_module, name))
        if self.dependencies and (name == "__main__" or _is_a_modules(space)):
            return Rebuilt(namespaces.namespace, name)
        fresh = {key: space[key] for key in ("__name__", "__package__", "__file__") if key in space}
        return self.globals_ref.setdefault(id(space), fresh)

    def globals_of(self, function: Any) -> Any:
        """What brings the globals that a function uses, unless they are in a module that is imported on arrival."""
        space = function.__globals__
        dependencies = self.dependencies
        if _is_a_librarys(space) or (dependencies and space.get("__name__") in dependencies.modules):
            return None
        names = names_in(function.__code__, space.get("__package__"))
        self.attributes |= names.attributes
        variables = {name: space[name] for name in (*names.globals, "__package__") if name in space}
        self.globals |= {(id(space), name): Variable(name, value, space) for name, value in variables.items()}
        submodules: list = []  # `import a.b` binds only `a`
        for value in *variables.values(), *closure_of(function).values():
            if issubclass(type(value), ModuleType):
                submodules += (dependencies or Dependencies()).follow(value, names.attributes)
        target = self._namespace(space)
        return Rebuilt(dict.update if type(target) is dict else namespaces.bind, target, variables), submodules


def _is_a_modules(space: dict) -> bool:
    return getattr(sys.modules.get(space.get("__name__", "")), "__dict__", None) is space


def _is_a_librarys(space: dict) -> bool:
    return _is_a_modules(space) and not is_users_own(space["__name__"])


def closure_of(function: Any) -> dict[str, Any]:
    """The variables of a closure that have been assigned, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _function(code: CodeType, space: dict, closure: Any) -> FunctionType:
    space.setdefault("__builtins__", sys.modules["builtins"])
    return FunctionType(code, space, closure=closure)


def _code(rebuild: Any, arguments: tuple, filename: str) -> CodeType:
    return rebuild(*arguments).replace(co_filename=filename)


class Summary(NamedTuple):
    """What pickling one value found. The globals of its functions are no part of it."""

    digest: bytes | None  # None if it cannot be pickled
    parts: dict[int, Any] = {}  # the objects in it that can change, by id
    functions: list = []
    is_shared: bool = False
    copied: set = set()  # the addresses of the tensors and arrays whose memory is private


class _Summarizer(Pickler):
    def globals_of(self, function: Any) -> None:
        self.functions.append(function)

    def note_class(self, token: str, cls: type) -> str:
        return ""  # a token differs from process to process


def summarize(value: Any, dependencies: Dependencies | None) -> Summary:
    if type(value) in ATOMS:
        return Summary(hashlib.sha1(pickle.dumps(value)).digest())
    digest = hashlib.sha1()
    file = SimpleNamespace(write=digest.update)
    pickler = _Summarizer(file, dependencies)
    attachments = pickler.attachments
    try:
        pickler.dump(value)
    except Exception:
        return Summary(None)
    finally:
        close_all(attachments.fds)
    attachments.write(file)
    parts = {identity: part for identity, part in pickler.pickled().items() if _can_change(part)}
    copied = {each.address for each in attachments.ranges}
    return Summary(digest.digest(), parts, pickler.functions, bool(attachments.fds), copied)


def summary_of(value: Any, to_ranks: bool = True) -> Summary:
    """For a value that is not part of a call."""
    with Dependencies() as dependencies:
        return summarize(value, dependencies if to_ranks else None)


def _can_change(value: Any) -> bool:
    if issubclass(type(value), (type, FunctionType)):
        return not is_importable(value) and value.__module__ != "builtins"
    return not issubclass(type(value), (*_UNCHANGING, Rebuilt, Attachments))
