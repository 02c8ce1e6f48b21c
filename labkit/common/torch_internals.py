"""The private names of torch with which labkit looks at tensors, and keeps torch.compile out of its hooks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from labkit.common.frames import Role, declare

declare(__file__, Role.HOOK)


def without_subclasses() -> contextlib.AbstractContextManager:
    return torch._C.DisableTorchFunction()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `values()`, this takes a tensor that has not been coalesced."""
    return tensor._values()


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Read in C++, so that no method of a subclass runs. A nested tensor has none."""
    base: Any = torch._C.TensorBase
    with without_subclasses():
        return None if base.is_nested.__get__(tensor) else tuple(map(int, base.size(tensor)))


def never_compiled(function: Callable) -> Callable:
    """torch.compile passes over this one function, and treats what it calls as it would without labkit."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def out_of_sight(function: Callable) -> Callable:
    """torch.compile touches neither this function nor what it calls. Much cheaper than torch.compiler.disable."""
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    vars(uncompiled)["_torchdynamo_disable"] = True
    return never_compiled(uncompiled)
