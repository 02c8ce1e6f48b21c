"""The objects that plain pickling would refuse, or would change without a word.

`reduce(value, attachments)` answers as `__reduce__` does, or with NotImplemented where plain pickling is right. To
add a kind of object, register a function for its class.
"""

import copyreg
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import os
import random
import sys
import tempfile
import weakref
from multiprocessing.reduction import ForkingPickler
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch

from labkit.shipping import torch_internals
from labkit.shipping.dependencies import is_importable, users_function
from labkit.shipping.rebuilding import Rebuilt, same, set_attributes
from labkit.shipping.storages import Attachments

open_files: weakref.WeakSet = weakref.WeakSet()  # in a rank, those that the caller opened


def singletons() -> dict[int, tuple]:
    """By id, the module and name of what each process has its own of. `randint`, for one, is a method of the first."""
    homes = [(random, "_inst"), (np.random.mtrand, "_rand"), (torch, "default_generator"), (dataclasses, "MISSING")]
    homes += [(os, "environ"), (sys, "__stdout__"), (sys, "__stderr__"), (sys, "stdout"), (sys, "stderr")]
    return {id(getattr(*home)): home for home in homes}


@functools.singledispatch
def reduce(value: Any, _: Any) -> Any:
    kind = type(value)
    if kind.__module__ in ("multiprocessing.connection", "multiprocessing.heap"):  # a pipe, or a Value's memory
        return _reduce_as_multiprocessing(value)
    pandas = sys.modules.get("pandas")
    if pandas and issubclass(kind, (pandas.DataFrame, pandas.Series)):
        # Frames share memory only until one is written to, which their copies would not know.
        is_shared = any(block.refs.has_reference() for block in value._mgr.blocks)
        return (value.copy() if is_shared else value).__reduce_ex__(5)
    if issubclass(kind, dict) and kind.__dictoffset__ and vars(value) is value:
        return _dict_of_attributes, (kind,), None, None, iter(value.items())
    if users_function(getattr(kind, "__getattr__", None)) and not hasattr(kind, "__setstate__"):
        # Pickle would ask the empty instance for __setstate__, which sends a wrapper's __getattr__ round in circles.
        reduced = value.__reduce_ex__(5)
        return (*reduced, _fill_instance) if len(reduced) == 5 else reduced
    return NotImplemented


reduce.register(torch.Tensor, torch_internals.reduce_tensor)
reduce.register(torch.TypedStorage, torch_internals.reduce_typed)
reduce.register(torch.UntypedStorage, lambda storage, attachments: attachments.reduce_storage(storage))
reduce.register(torch.nn.Module, torch_internals.reduce_model)
reduce.register(torch.optim.Optimizer, torch_internals.reduce_optimizer)


def _reduce_as_multiprocessing(value: Any) -> Any:
    reducer = ForkingPickler._extra_reducers.get(type(value))  # type: ignore[attr-defined]
    return reducer(value) if reducer else NotImplemented


def _dict_of_attributes(kind: Any) -> Any:
    """An empty dict whose keys are its attributes, as after `self.__dict__ = self`."""
    value = kind.__new__(kind)
    object.__setattr__(value, "__dict__", value)
    return value


def _fill_instance(value: Any, state: Any) -> None:
    for attributes in state if isinstance(state, tuple) else [state]:  # those of its __dict__, and of its slots
        for name, attribute in (attributes or {}).items():
            object.__setattr__(value, name, attribute)


@reduce.register
def _reduce_c_data(value: ctypes._SimpleCData | ctypes.Array | ctypes.Structure, _: Any) -> Any:
    """It is shared if it belongs to a Value or an Array of multiprocessing."""
    return _reduce_as_multiprocessing(value) if hasattr(value, "_wrapper") else NotImplemented


@reduce.register
def _reduce_array(array: np.ndarray, attachments: Attachments) -> Any:
    is_plain = type(array) in (np.ndarray, np.memmap) and array.nbytes and not array.dtype.hasobject
    return attachments.reduce_array(array) if is_plain else NotImplemented


@reduce.register
def _reduce_cell(cell: CellType, _: Any) -> tuple:
    """Closures that share a variable go on sharing it."""
    if cell == CellType():  # not assigned yet
        return CellType, ()
    return CellType, (), {"cell_contents": cell.cell_contents}, None, None, set_attributes


@reduce.register
def _reduce_cached(function: functools._lru_cache_wrapper, _: Any) -> Any:
    """The cache starts empty."""
    if is_importable(function):
        return NotImplemented
    return _cached, (function.__wrapped__, function.cache_parameters()), vars(function)


def _cached(function: Any, parameters: dict) -> Any:
    return functools.lru_cache(**parameters)(function)


@reduce.register
def _reduce_cached_property(value: functools.cached_property, _: Any) -> tuple:
    return type(value), (value.func,), {"attrname": value.attrname}


@reduce.register
def _reduce_member(member: enum.Enum, _: Any) -> Any:
    """By its name, since the copy of a value may not equal the original. A combination of flags has none."""
    return (getattr, (type(member), member._name_)) if member._name_ in type(member).__members__ else NotImplemented


@reduce.register
def _reduce_exception(error: BaseException, _: Any) -> Any:
    """Pickle would call the class with `error.args`, which few classes with an __init__ of their own take."""
    kind = type(error)
    if users_function(kind.__init__) and kind.__reduce__ is BaseException.__reduce__:
        return copyreg.__newobj__, (kind, *error.args), vars(error), None, None, _fill_instance  # type: ignore[attr-defined]
    return NotImplemented


@reduce.register
def _reduce_module(module: ModuleType, _: Any) -> Any:
    """cloudpickle knows only plain modules, and torch.backends, for one, is an instance of a subclass."""
    if type(module) is ModuleType or module.__name__ not in sys.modules:
        return NotImplemented
    return importlib.import_module, (module.__name__,)


@reduce.register
def _reduce_reference(reference: weakref.ref, _: Any) -> tuple:
    """A scheduler holds such a reference to its optimizer, and a hook's handle to its table."""
    target = reference()
    return weakref.ref, (Rebuilt(set) if target is None else target,)  # the set dies at once


@reduce.register
def _reduce_weak_dict(mapping: weakref.WeakKeyDictionary | weakref.WeakValueDictionary, _: Any) -> tuple:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@reduce.register
def _reduce_temporary_file(wrapper: tempfile._TemporaryFileWrapper, _: Any) -> tuple:
    """Only the caller deletes it."""
    return same, (wrapper.file,)


@reduce.register(io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.BufferedRandom | io.FileIO)
def _reduce_file(file: Any, attachments: Attachments) -> Any:
    """At the end of a file all write through one descriptor, so that none overwrites another."""
    binary = getattr(file, "buffer", file)
    if not attachments.to_ranks or type(getattr(binary, "raw", binary)) is not io.FileIO or file is sys.stdin:
        return NotImplemented
    file.flush()
    text = binary is not file and {"encoding": file.encoding, "errors": file.errors}
    position = None
    mode = binary.mode
    if file.seekable() and not (file.writable() and file.tell() >= os.fstat(file.fileno()).st_size):
        position = file.tell()
        mode = "rb+" if "w" in mode or "x" in mode else mode  # it is opened again, which must not empty it
    return _file, (attachments.attach(file.fileno()), file.name, mode, text, position)


def _file(descriptor: Any, name: Any, mode: str, text: Any, position: int | None) -> Any:
    fd = descriptor.detach()
    file: Any = open(fd, mode)  # noqa: SIM115
    if position is not None:  # open it again, for a position of its own
        with file:
            file = open(name if isinstance(name, str) and os.path.exists(name) else f"/dev/fd/{fd}", mode)  # noqa: SIM115
    file.raw.name = name
    if text:
        file = io.TextIOWrapper(file, line_buffering=True, **text)  # so that the ranks' lines stay whole
        file.mode = mode.replace("b", "")
    if position is not None:
        file.seek(position)
    open_files.add(file)
    return file
