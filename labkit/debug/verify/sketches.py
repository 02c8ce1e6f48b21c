"""Stand for a tensor of any size by a few numbers, so that a step's report stays small."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from labkit.common.tensors import plain
from labkit.common.torch_internals import without_subclasses

_LENGTH = 251  # a prime, so that it does not line up with the rows of a matrix


def whole(tensor: Any) -> torch.Tensor:
    """All the values of a tensor. For a DTensor, every rank must call this."""
    tensor = tensor.detach()
    return plain(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)


def sketch(tensor: torch.Tensor) -> np.ndarray:
    """Sums of the elements under fixed random signs. Distances and linear relations carry over to these sums."""
    values = whole(tensor)
    with without_subclasses():
        values = values.to_dense().reshape(-1)
        if values.is_complex():
            values = torch.cat([values.real, values.imag])
        generator = torch.Generator().manual_seed(0)
        total = np.zeros(_LENGTH)
        for block in values.split(512 * _LENGTH):
            rows = F.pad(block.to("cpu", torch.double), (0, -len(block) % _LENGTH)).view(-1, _LENGTH)
            noise = torch.randn(len(rows), generator=generator, dtype=torch.double, device="cpu")
            total += ((noise.sign() + noise / 16) @ rows).numpy()  # with signs alone, equal elements could cancel
        return total[: len(values)]


def totals(tensor: torch.Tensor) -> np.ndarray:
    """The count of a batch's elements and two sums of them, which add up over its shards in any order of the rows."""
    values = plain(tensor).real.to("cpu", torch.double).nan_to_num(0, 0, 0)
    if tensor.is_floating_point() and tensor.dim() > 1:  # or all one-hot rows would look alike
        values = values * torch.arange(values.shape[-1], device="cpu").cos()
    return np.array([values.numel(), values.relu().sum().item(), values.square().sum().item()])


def size(values: np.ndarray) -> float:
    """The length, or 0 if it is not finite."""
    length = float(np.linalg.norm(values))
    return length if math.isfinite(length) else 0.0


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """It is infinite if only one of them is finite, and 0 if neither is."""
    if np.isfinite(ours).all() != np.isfinite(theirs).all():
        return math.inf
    return size(ours - theirs)


def ratio(part: float, total: float) -> float:
    return part / max(total, 1e-30)


def mix(target: np.ndarray, parts: list[np.ndarray]) -> np.ndarray | None:
    """The factors by which the parts add up to the target, if there are such factors and no others."""
    matrix = np.transpose(parts)
    if len(target) <= len(parts) or not size(matrix) or not size(target):
        return None
    factors, _, independent, _ = np.linalg.lstsq(matrix, target, rcond=1e-4)
    fits = distance(matrix @ factors, target) < 1e-3 * size(target)
    return factors if fits and independent == len(parts) else None


def factor(target: np.ndarray, other: np.ndarray) -> float:
    """The number by which `other` becomes the target, or 0 if there is none."""
    factors = mix(np.append(target, 0), [np.append(other, 0)])
    return 0.0 if factors is None else float(factors[0])


def is_near(ours: Any, theirs: Any) -> bool:
    """For factors, which are known to three digits."""
    return bool(np.allclose(ours, theirs, rtol=5e-3))
