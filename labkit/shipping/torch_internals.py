"""The parts of shipping that need torch's private names: its tensors, models, optimizers, storages and hooks."""

import copyreg
import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from labkit.common.frames import LABKIT
from labkit.shipping.rebuilding import same, set_attributes

# Tensors, models and optimizers


def without_subclasses() -> Any:
    """A context in which a subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def reduce_tensor(tensor: Tensor, attachments: Any) -> tuple:
    """torch's own way drops .grad, hooks, and the class of a subclass of nn.Parameter."""
    kind = type(tensor)
    is_ordinary = (
        kind.__reduce_ex__ in (Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__)
        and kind.__setstate__ is Tensor.__setstate__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    reduced: Any = None if is_ordinary else tensor.__reduce_ex__(5)
    with without_subclasses():
        extras: dict = {}
        for name in "_backward_hooks", "_post_accumulate_grad_hooks":
            if hooks := getattr(tensor, name):
                extras[name] = _users_hooks(hooks)
        if not tensor.is_leaf:
            attachments.computed.append(tensor)
        elif tensor.grad is not None:
            extras["grad"] = tensor.grad
        if is_ordinary:
            reduced = _tensor, (kind, attachments.reduce_values(tensor.detach()), tensor.requires_grad)
            extras |= vars(tensor)
    return reduced if len(reduced) > 2 or not extras else (*reduced, extras, None, None, set_attributes)


def _tensor(kind: Any, values: Tensor, requires_grad: bool) -> Tensor:
    if kind is Tensor:
        return values.requires_grad_(requires_grad)
    return Tensor._make_subclass(kind, values, requires_grad)


def _users_hooks(hooks: dict) -> dict:
    """Without labkit's own. If there are none it is the same dict, since each hook's handle refers to it."""
    kept = {key: hook for key, hook in hooks.items() if not _is_labkits(hook)}
    return hooks if len(kept) == len(hooks) else type(hooks)(kept)


def _is_labkits(hook: Any) -> bool:
    code = getattr(getattr(hook, "func", hook), "__code__", None)  # of a function, a method or a partial
    return code is not None and code.co_filename.startswith(LABKIT)


def reduce_model(model: nn.Module, attachments: Any) -> Any:
    if isinstance(model, nn.parallel.DistributedDataParallel) and not attachments.to_ranks:
        return same, (model.module,)  # the wrapper means nothing without its process group
    if nn.utils.parametrize.is_parametrized(model) or vars(model).get("_compiled_call_impl"):
        return copyreg.__newobj__, (type(model),), vars(model)  # type: ignore[attr-defined]
    return NotImplemented


def registered_in(model: nn.Module) -> dict:
    """A model's own parameters, buffers and submodules, by name."""
    return {**model._parameters, **model._buffers, **model._modules}


def reduce_optimizer(optimizer: Any, _: Any) -> Any:
    """torch's own way keeps three attributes, and drops the hooks and what a subclass or a scheduler has added."""
    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return NotImplemented
    state = {name: _users_hooks(part) if name.endswith("_hooks") else part for name, part in vars(optimizer).items()}
    return _optimizer, (type(optimizer),), state


def _optimizer(kind: Any) -> Any:
    optimizer = kind.__new__(kind)
    optimizer._patch_step_function()  # before a scheduler's wrapper looks up `step`, or that would skip the hooks
    return optimizer


def reduce_compiled(function: Any) -> tuple | None:
    """A function that torch.compile has wrapped is wrapped again on arrival. None for any other function."""
    code = function.__code__
    if code.co_name != "compile_wrapper" or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    compiler = function.__closure__[code.co_freevars.index("self")].cell_contents
    return operator.call, (compiler, function._torchdynamo_orig_callable)


# Storages


def reduce_shared(storage: Any, attach: Callable) -> tuple:
    """A storage that share_memory_() made. `attach` sends a descriptor along with the pickle."""
    try:
        return _from_descriptor, (attach(storage._get_shared_fd()), storage.nbytes())
    except RuntimeError:  # it is shared under torch's file_system strategy
        return torch.UntypedStorage._new_shared_filename_cpu, storage._share_filename_cpu_()


def _from_descriptor(descriptor: Any, size: int) -> Any:
    return map_shared(descriptor.detach(), size)


def map_shared(fd: int, size: int) -> torch.UntypedStorage:
    """A shared storage over an open file. Closes the descriptor: torch keeps a duplicate."""
    try:
        return torch.UntypedStorage._new_shared_fd_cpu(fd, size)  # type: ignore[attr-defined]
    finally:
        os.close(fd)


def reduce_typed(storage: Any, _: Any) -> tuple:
    return _typed, (storage._untyped_storage, storage.dtype)


def _typed(storage: Any, dtype: Any) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Settings


def print_options() -> dict:
    return dict(vars(torch._tensor_str.PRINT_OPTS))


@functools.cache
def _global_hook_tables() -> dict[str, dict]:
    found = vars(nn.modules.module) | vars(sys.modules["torch.optim.optimizer"])
    return {name: table for name, table in found.items() if name.startswith("_global_") and isinstance(table, dict)}


def global_hooks() -> tuple:
    """The user's hooks on all modules and on all optimizers."""
    tables = {name: dict(_users_hooks(table)) for name, table in _global_hook_tables().items() if table}
    return tables, nn.modules.module._global_is_full_backward_hook


def set_global_hooks(hooks: tuple) -> None:
    """The caller's hooks get negative ids, which a rank's own never have."""
    tables, nn.modules.module._global_is_full_backward_hook = hooks
    for name, table in _global_hook_tables().items():
        for key in [key for key in table if key < 0]:
            del table[key]
        table.update({-1 - key: hook for key, hook in tables.get(name, {}).items()})
