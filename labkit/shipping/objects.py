"""The functions, classes and objects that plain pickling would refuse, or would change without a word."""

import contextlib
import copyreg
import ctypes
import dataclasses
import enum
import functools
import gc
import importlib
import inspect
import io
import operator
import os
import pkgutil
import random
import sys
import tempfile
import types
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from labkit.common.frames import is_users
from labkit.shipping import storages
from labkit.shipping.storages import Cargo, Rebuilt

Reducer = Callable[[Any, Cargo], Any]

_BY_DESCRIPTOR = ("multiprocessing.connection", "multiprocessing.heap")  # pipes, and the memory behind a Value
_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
open_files: weakref.WeakSet[Any] = weakref.WeakSet()  # in a rank, those that the caller opened


def is_importable(value: Any) -> bool:
    """Whether another process finds this function or class by its name."""
    name = getattr(value, "__module__", None) or "__main__"
    home = getattr(value, "__globals__", {}).get("__name__") or name  # differs for a wrapper or a patch
    if travels_whole(name) or travels_whole(home):
        return False
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[name]) is value
    except (AttributeError, KeyError):
        return False


def travels_whole(module: str) -> bool:
    copied = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in copied)


def users_function(attribute: Any) -> types.FunctionType | None:
    """The function behind a method or a property, if the user wrote it."""
    function: Any = attribute.fget if type(attribute) is property else attribute
    function = function.__func__ if type(function) in (staticmethod, classmethod) else function
    return function if type(function) is types.FunctionType and is_users(function.__code__.co_filename) else None


def singletons() -> dict[int, tuple[types.ModuleType, str]]:
    """By id, where each process keeps its own of these. `randint`, for one, is a method of the first."""
    homes = [(random, "_inst"), (np.random.mtrand, "_rand"), (torch, "default_generator"), (dataclasses, "MISSING")]
    homes += [(os, "environ"), *((sys, name) for name in ("__stdout__", "__stderr__", "stdout", "stderr"))]
    return {id(getattr(*home)): home for home in homes}


def reducer_for(kind: type) -> Reducer | None:
    """None where plain pickling is right. Functions and classes are the pickler's."""
    if kind.__module__ in _BY_DESCRIPTOR or issubclass(kind, _C_DATA):
        return _reduce_for_child
    if (pandas := sys.modules.get("pandas")) and issubclass(kind, pandas.DataFrame | pandas.Series):
        return _reduce_frame
    if known := next((_REDUCERS[base] for base in kind.__mro__ if base in _REDUCERS), None):
        return known
    return _reduce_instance if issubclass(kind, dict) or users_function(getattr(kind, "__getattr__", None)) else None


def same(value: Any) -> Any:
    return value


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)


# Python


def _reduce_for_child(value: Any, _: Cargo) -> Any:
    reducer = ForkingPickler._extra_reducers.get(type(value))  # type: ignore[attr-defined]
    is_private = isinstance(value, _C_DATA) and not hasattr(value, "_wrapper")
    return reducer(value) if reducer and not is_private else NotImplemented


def _reduce_frame(frame: Any, _: Cargo) -> Any:
    """Frames share memory only until one is written to, which their copies would not know."""
    is_shared = any(block.refs.has_reference() for block in frame._mgr.blocks)
    return frame.copy().__reduce_ex__(5) if is_shared else NotImplemented


def _reduce_instance(value: Any, _: Cargo) -> Any:
    """Pickle asks an empty instance for __setstate__, which sends a wrapper's __getattr__ round in circles."""
    kind = type(value)
    if issubclass(kind, dict) and kind.__dictoffset__ and vars(value) is value:  # a dict whose keys are attributes
        return _own_attributes, (kind,), None, None, iter(list(value.items()))
    if users_function(getattr(kind, "__getattr__", None)) and not hasattr(kind, "__setstate__"):
        reduced = value.__reduce_ex__(5)
        if len(reduced) == 5:
            return *reduced, _fill_instance
    return NotImplemented


def _own_attributes(kind: Any) -> Any:
    value = kind.__new__(kind)
    object.__setattr__(value, "__dict__", value)
    return value


def _fill_instance(value: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    for name, attribute in slots.items():
        object.__setattr__(value, name, attribute)
    if attributes:
        vars(value).update(attributes)


def _reduce_view(view: Any, _: Cargo) -> tuple:
    """A dict's keys, values or items follow it as it changes."""
    (mapping,) = gc.get_referents(view)
    return operator.methodcaller(type(view).__name__.partition("_")[2]), (mapping,)


def amend_class(cls: type, reduced: tuple) -> tuple:
    """cloudpickle makes an empty class, and then fills it. That alone would lose slots, and an enum's members."""
    make, arguments, (attributes, slots), *_, fill = reduced
    attributes.pop("__slotnames__", None)  # a cache, which pickling an instance makes
    if issubclass(cls, enum.Enum):
        attributes = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
        return make, (*arguments[:3], {}, *arguments[4:]), attributes, None, None, _fill_enum
    if "__slots__" in attributes and not issubclass(cls, tuple):
        arguments[3]["__slots__"] = attributes["__slots__"]
    arguments[3]["__qualname__"] = cls.__qualname__
    order = {name: index for index, name in enumerate(vars(cls))}
    attributes = dict(sorted(attributes.items(), key=lambda item: order[item[0]]))
    # The user's own hooks have done their work already, and would find the class empty.
    hooks = [(base, "__init_subclass__") for base in cls.__mro__[1:]]
    hooks += [(meta, name) for meta in inspect.getmro(type(cls)) for name in ("__new__", "__init__")]
    hooks = [(owner, name) for owner, name in hooks if users_function(vars(owner).get(name))]
    # Its methods may use instances of it, which need these while they are unpickled.
    first = {name: attributes[name] for name in ("__hash__", "__eq__", "__setstate__") if name in attributes}
    state = [Rebuilt(set_attributes, cls, first), Rebuilt(fill, cls, (attributes, slots))]
    return _make_class, (make, arguments, hooks), state, None, None, _filled


def _filled(*_: object) -> None:
    """For a state that has done its work by being unpickled."""


def _make_class(make: Callable, arguments: tuple, hooks: list[tuple[type, str]]) -> type:
    with contextlib.ExitStack() as restore:
        for owner, name in hooks:
            if hook := vars(owner).get(name):
                restore.callback(setattr, owner, name, hook)
                delattr(owner, name)
        return make(*arguments)


def _fill_enum(cls: type, attributes: dict[str, Any]) -> None:
    attributes.pop("_abc_impl", None)
    for name, value in attributes.items():
        type.__setattr__(cls, name, value)


def _reduce_member(member: Any, _: Cargo) -> Any:
    kind = type(member)
    if is_importable(kind):
        return NotImplemented
    raw = getattr(kind._member_type_, "__getnewargs__", lambda _: ())(member)
    return _member, (kind, member._name_, member._value_, raw), vars(member), None, None, _fill_member


def _member(kind: Any, name: str, value: Any, raw: tuple) -> Any:
    if kind._member_map_:
        return kind[name] if name in kind._member_map_ else kind(value)
    member = next(base for base in kind.__mro__ if not issubclass(base, enum.Enum)).__new__(kind, *raw)
    vars(member).update(_name_=name, _value_=value)
    return member


def _fill_member(member: Any, attributes: dict[str, Any]) -> None:
    vars(member).update(attributes | vars(member))


def _reduce_cell(cell: types.CellType, _: Cargo) -> tuple:
    """Closures that share a variable must go on sharing it."""
    try:
        return types.CellType, (), {"cell_contents": cell.cell_contents}, None, None, set_attributes
    except ValueError:  # not assigned yet
        return types.CellType, ()


def _reduce_cached(function: Any, _: Cargo) -> Any:
    if is_importable(function):
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return _cached, (function.__wrapped__, function.cache_parameters()), attributes


def _cached(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(value: functools.cached_property, _: Cargo) -> tuple:
    return type(value), (value.func,), {"attrname": value.attrname}


def _reduce_exception(error: BaseException, _: Cargo) -> Any:
    """Pickle would call the class with `error.args`, which few classes with an __init__ of their own take."""
    if isinstance(type(error).__reduce__, types.FunctionType):
        return NotImplemented
    reduced: Any = error.__reduce__()
    arguments, *state = reduced[1:]
    attributes = {**(state[0] if state else {}), "args": error.args, "__cause__": error.__cause__}
    return _exception, (type(error), arguments), attributes, None, None, _fill_exception


def _exception(kind: type, arguments: tuple) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


def _fill_exception(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)  # a frozen dataclass refuses its own


def _reduce_module(module: types.ModuleType, _: Cargo) -> Any:
    """torch.backends and torch.ops are instances of subclasses."""
    if type(module) is types.ModuleType:
        return NotImplemented
    return importlib.import_module if module.__name__ in sys.modules else pkgutil.resolve_name, (module.__name__,)


def _reduce_file(file: Any, cargo: Cargo) -> Any:
    """At the end of a file all write through one descriptor, so that none overwrites another."""
    binary = getattr(file, "buffer", file)
    if not cargo.to_ranks or type(getattr(binary, "raw", binary)) is not io.FileIO or file is sys.stdin:
        return NotImplemented
    file.flush()
    text = {"encoding": file.encoding, "errors": file.errors} if binary is not file else {}
    if not file.seekable() or (file.writable() and file.tell() >= os.fstat(file.fileno()).st_size):
        return _file, (cargo.attach(file.fileno()), binary.mode, text, file.name, None)
    path = file.name if isinstance(file.name, str) and os.path.exists(file.name) else f"/dev/fd/{file.fileno()}"
    source = path if not path.startswith("/dev/fd/") else cargo.attach(file.fileno())
    mode = binary.mode if "a" in binary.mode else "rb+" if file.writable() else "rb"
    return _file, (source, mode, text, file.name, file.tell())


def _file(source: Any, mode: str, text: dict[str, Any], name: Any, position: int | None) -> Any:
    if position is None:
        file: Any = open(source.detach(), mode)  # noqa: SIM115
    else:  # opened afresh, for a position of its own
        file = open(source if isinstance(source, str) else f"/dev/fd/{source.cargo.fds[source.number]}", mode)  # noqa: SIM115
    file.raw.name = name
    if text:
        file = io.TextIOWrapper(file, line_buffering=True, **text)  # so that the ranks' lines stay whole
        file.mode = mode.replace("b", "")
    if position is not None:
        file.seek(position)
    open_files.add(file)
    return file


# torch


def _reduce_tensor(tensor: torch.Tensor, cargo: Cargo) -> tuple:
    """torch's own way drops .grad, hooks, and the class of a subclass of nn.Parameter."""
    kind = type(tensor)
    is_ordinary = (
        kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__)
        and kind.__setstate__ is torch.Tensor.__setstate__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not kind.__module__.startswith("labkit.")  # a check marks a tensor by its class
    )
    reduced = None if is_ordinary else tensor.__reduce_ex__(5)
    with torch._C.DisableTorchFunctionSubclass():
        extras: dict[str, Any] = {
            name: _without_ours(hooks) for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))
        }
        if tensor.is_leaf and tensor.grad is not None:
            extras["grad"] = tensor.grad
        if reduced is None:
            reduced = _tensor, (kind, cargo.reduce_tensor(tensor.detach()), tensor.requires_grad)
            extras |= vars(tensor)
    if len(reduced) > 2 or not extras:
        return tuple(reduced)
    return *reduced, extras, None, None, set_attributes


def _tensor(kind: type, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return values.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, values, requires_grad)  # type: ignore[type-var]


def _without_ours(hooks: dict[Any, Any]) -> dict[Any, Any]:
    """labkit's own hooks stay where they are. Otherwise the same dict, as a hook's handle refers to it."""
    kept = {
        key: hook
        for key, hook in hooks.items()
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("labkit.")
    }
    return hooks if len(kept) == len(hooks) else type(hooks)(kept)


def _reduce_array(array: np.ndarray, cargo: Cargo) -> Any:
    is_plain = type(array) in (np.ndarray, np.memmap) and array.nbytes and not array.dtype.hasobject
    return cargo.reduce_array(array) if is_plain else NotImplemented


def _reduce_model(model: nn.Module, cargo: Cargo) -> Any:
    if isinstance(model, DistributedDataParallel) and not cargo.to_ranks:
        return same, (model.module,)  # the wrapper means nothing without its process group
    if parametrize.is_parametrized(model) or vars(model).get("_compiled_call_impl"):
        return copyreg.__newobj__, (type(model),), vars(model)  # type: ignore[attr-defined]
    return NotImplemented


def _reduce_optimizer(optimizer: torch.optim.Optimizer, _: Cargo) -> Any:
    """torch's own way keeps three attributes, and drops the hooks and what a subclass or a scheduler has added."""
    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return NotImplemented
    state = {name: _without_ours(part) if name.endswith("_hooks") else part for name, part in vars(optimizer).items()}
    return _optimizer, (type(optimizer),), state


def _optimizer(kind: Any) -> torch.optim.Optimizer:
    optimizer = kind.__new__(kind)
    optimizer._patch_step_function()  # before a scheduler's wrapper looks up `step`, or that would skip the hooks
    return optimizer


def _reduce_script(script: Any, _: Cargo) -> tuple:
    """The tensors travel beside the archive, so that they stay shared, and stay those that an optimizer holds."""
    if isinstance(script, torch.jit.ScriptFunction):
        return _script, (script.save_to_buffer(), {})  # type: ignore[call-arg]
    torch.jit.save(script, archive := io.BytesIO())
    tensors = [*script.named_parameters(remove_duplicate=False), *script.named_buffers(remove_duplicate=False)]
    return _script, (archive.getvalue(), dict(tensors))


def _script(archive: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    script = torch.jit.load(io.BytesIO(archive), map_location="cpu")
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, script), name, tensor)
    return script


def reduce_compiled(function: Any) -> tuple | None:
    """A function that torch.compile has wrapped is wrapped again on arrival."""
    if not hasattr(function, "_torchdynamo_orig_callable") or function.__code__.co_name != "compile_wrapper":
        return None
    context = dict(zip(function.__code__.co_freevars, function.__closure__))["self"].cell_contents
    return operator.call, (context, function._torchdynamo_orig_callable)


def rebuild_from_untyped(storage: torch.UntypedStorage, *arguments: Any) -> torch.Tensor:
    """For newer dtypes, such as uint16 and float8, torch pickles an untyped storage and expects a typed one back."""
    return torch._utils._rebuild_tensor_v3(storages.typed(storage, torch.uint8), *arguments)


def _reduce_operator(op: Any, _: Cargo) -> tuple:
    return pkgutil.resolve_name, (f"torch:ops.{op}",)


def _reduce_weak_dict(mapping: Any, _: Cargo) -> tuple:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_reference(reference: weakref.ref, _: Cargo) -> tuple:
    target = reference()
    return (weakref.ref, (Rebuilt(set),)) if target is None else (type(reference), (target,))


_REDUCERS: dict[type, Reducer] = {
    enum.Enum: _reduce_member,
    **dict.fromkeys(map(type, [{}.keys(), {}.values(), {}.items()]), _reduce_view),
    types.CellType: _reduce_cell,
    types.ModuleType: _reduce_module,
    functools._lru_cache_wrapper: _reduce_cached,
    functools.cached_property: _reduce_cached_property,
    BaseException: _reduce_exception,
    weakref.ref: _reduce_reference,
    weakref.WeakKeyDictionary: _reduce_weak_dict,
    weakref.WeakValueDictionary: _reduce_weak_dict,
    **dict.fromkeys(_FILES, _reduce_file),
    tempfile._TemporaryFileWrapper: lambda wrapper, _: (same, (wrapper.file,)),  # only the caller deletes it
    np.ndarray: _reduce_array,
    torch.Tensor: _reduce_tensor,
    torch.TypedStorage: lambda storage, _: storages.reduce_typed(storage),
    torch.UntypedStorage: lambda storage, cargo: cargo.reduce_storage(storage),
    nn.Module: _reduce_model,
    torch.optim.Optimizer: _reduce_optimizer,
    torch.jit.ScriptModule: _reduce_script,
    torch.jit.ScriptFunction: _reduce_script,
    torch._ops.OpOverload: _reduce_operator,
    torch._ops.OpOverloadPacket: _reduce_operator,
}
