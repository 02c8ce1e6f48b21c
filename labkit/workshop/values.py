"""Judge what an answer returned by its values, whether it is a tensor, an array, a list or a number."""

import copy
import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from labkit.common import patches
from labkit.common.tensors import leaves


def copied(inputs: Sequence[tuple]) -> list[tuple]:
    """The inputs as a rank gets them, but with nothing shared: an oracle may work in place."""
    locks = {id(item): item for item in leaves(inputs) if type(item).__module__.startswith("multiprocessing")}
    with (
        patches.wrap(torch.Tensor, "__deepcopy__", _copy_tensor),
        patches.wrap(torch.nn.Parameter, "__deepcopy__", _copy_tensor),
    ):
        return copy.deepcopy(list(inputs), memo=locks)  # locks and queues cannot be copied


def _copy_tensor(copy_leaf: Callable, tensor: torch.Tensor, memo: dict) -> torch.Tensor:
    """torch refuses to copy what a forward pass made, and drops a parameter's gradient and attributes."""
    if tensor.is_leaf:
        twin = copy_leaf(tensor, memo)
    else:
        twin = copy.deepcopy(tensor.detach(), memo).requires_grad_()
    if tensor.is_leaf or tensor.retains_grad:
        twin.grad = copy.deepcopy(tensor.grad, memo)
    vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return twin


def as_array(value: Any) -> np.ndarray | None:
    """None if the value is not a block of numbers."""
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense()
            value = value.double() if value.is_floating_point() else value
        elif isinstance(value, list | tuple):
            value = [as_array(item) for item in value]
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biufc" else None


def same(got: Any, expected: Any) -> bool:
    """Equal up to rounding, and exactly where whole numbers are expected."""
    if isinstance(expected, torch.nn.Module):
        return isinstance(got, torch.nn.Module) and same(got.state_dict(), expected.state_dict())
    if dataclasses.is_dataclass(expected) and type(got).__name__ == type(expected).__name__:
        return all(same(getattr(got, own.name), getattr(expected, own.name)) for own in dataclasses.fields(expected))
    if isinstance(expected, Mapping):
        has_the_keys = isinstance(got, Mapping) and got.keys() == expected.keys()
        return has_the_keys and all(same(got[key], expected[key]) for key in expected)
    if isinstance(expected, list | tuple):
        items = got if isinstance(got, Sequence) else as_array(got)
        has_items = items is not None and getattr(items, "ndim", 1) > 0
        return has_items and len(items) == len(expected) and all(map(same, items, expected))  # type: ignore[arg-type]
    return _same_numbers(got, expected)


def _same_numbers(got: Any, expected: Any) -> bool:
    ours = as_array(got)
    theirs = as_array(expected)
    if theirs is None:
        return ours is None and np.array_equal(got, expected)
    if ours is None:
        return False
    if (ours.size == 1 and not theirs.ndim) or (isinstance(got, list | tuple) and not ours.size and not theirs.size):
        ours = ours.reshape(theirs.shape)
    if ours.shape != theirs.shape:
        return False
    if theirs.dtype.kind in "biu":
        return ours.tolist() == theirs.tolist()
    size = np.nan_to_num(np.abs(theirs), posinf=0).max(initial=0) or 1
    if getattr(expected, "dtype", None) in (torch.float16, torch.bfloat16):
        return np.allclose(ours, theirs, rtol=0, atol=2 * torch.finfo(expected.dtype).eps * size, equal_nan=True)
    return np.allclose(ours, theirs, rtol=1e-4, atol=np.clip(size / 100, 1e-7, 1e-5), equal_nan=True)


def difference(got: Any, expected: Any, at: str = "") -> str:
    """The first way in which they differ, as the end of "rank 0 ended with ..."."""
    if isinstance(got, torch.nn.Module) and isinstance(expected, torch.nn.Module):
        got, expected = got.state_dict(), expected.state_dict()
    keys: Any = ()
    if isinstance(got, Mapping) and isinstance(expected, Mapping) and got.keys() == expected.keys():
        keys = expected
    elif isinstance(got, list | tuple) and isinstance(expected, list | tuple) and len(got) == len(expected):
        keys = range(len(expected))
    for key in keys:
        if not same(got[key], expected[key]):
            return difference(got[key], expected[key], f"{at}[{key!r}]")
    ours = as_array(got)
    theirs = as_array(expected)
    where = f" at {at}" if at else ""
    if ours is None or theirs is None or ours.shape != theirs.shape or (ours.ndim < 2 and ours.size <= 12):
        return f"{shown(got)}{where}, and one process gets {shown(expected)}."
    factor = abs(ours).sum() / (abs(theirs).sum() or 1)
    if same(ours, factor * theirs):
        return f"values{where} that are {factor:.3g} times those of one process."
    return f"values{where} that differ from those of one process by up to {abs(1.0 * ours - theirs).max():.2g}."


def shown(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        is_flat = value.ndim < 2 and as_array(value) is not None
        return shown(value.tolist()) if is_flat else f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > 12 else ""
        return f"[{', '.join(map(shown, value[:12]))}{more}]"
    if isinstance(value, float):
        return f"{value:.1f}" if value.is_integer() and abs(value) < 1e6 else f"{value:.5g}"
    return reprlib.repr(value)
