"""Join the `(output, y)` of many batches on the CPU, as if all the rows had gone through the model as one batch.

each batch --> its tensors --> copied into a corner of one large tensor each, which is widened when needed
at the end --> where batches differed in width, see how `collate` pads, and pad the narrow ones in that way
"""

import collections
import math
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.common.tensors import fingerprint, leaves, map_leaves, tensors_in
from labkit.training.task import CPU, moved

_MOST_IN_MEMORY = 256 << 20  # bytes of one output for all the rows; a larger one is kept in a file


class JoinedBatches:
    def __init__(self, rows: np.ndarray, fetch: Callable[[np.ndarray], tuple[Any, Any]]) -> None:
        self._rows = rows
        self._fetch = fetch
        self._can_join = True
        self._only_batch: Any = None
        self._outline: Any = None  # a batch's nested value, with True for each tensor
        self._tensors: dict[int, torch.Tensor] = {}  # by their order in a batch
        self._widths: list[tuple[slice, list[torch.Size]]] = []  # each batch's place, and its shapes without the rows

    def add(self, place: slice, pair: tuple[Any, Any]) -> None:
        if len(self._rows[place]) == len(self._rows):
            self._only_batch = moved(pair, CPU)
            return
        outline = map_leaves(torch.is_tensor, pair)
        self._outline = self._outline or outline
        rows = self._rows[place].shape
        self._can_join &= outline == self._outline
        self._can_join &= all(
            leaf is None or (torch.is_tensor(leaf) and leaf.shape[:1] == rows) for leaf in leaves(pair)
        )
        if not self._can_join:
            return
        parts = list(tensors_in(pair))
        self._widths.append((place, [part.shape[1:] for part in parts]))
        for index, part in enumerate(parts):
            earlier = self._tensors.get(index, part[:0])
            shape = len(self._rows), *map(max, part.shape[1:], earlier.shape[1:])
            if earlier.shape != shape:
                self._tensors[index] = _zeros(shape, part.dtype)
                self._tensors[index][tuple(map(slice, earlier.shape))] = earlier
            self._tensors[index][(place, *map(slice, part.shape[1:]))] = part

    def whole(self) -> tuple[Any, Any] | None:
        """None unless everything in a batch is a tensor with the rows first, padded in a way that can be copied."""
        if self._only_batch or not self._can_join:
            return self._only_batch
        for index, whole in self._tensors.items():
            if len({widths[index] for _, widths in self._widths}) > 1:
                padding = self._padding(index)
                if padding is None:
                    return None
                for place, widths in self._widths:
                    whole[place] = padding.widen(whole[(place, *map(slice, widths[index]))], whole.shape)
        tensors = iter(self._tensors.values())
        return map_leaves(lambda is_tensor: next(tensors) if is_tensor else None, self._outline)

    def _padding(self, index: int) -> "_Padding | None":
        """See what `collate` does to a narrow batch beside a wide one. Outputs get zeros, on the same side."""
        by_width = sorted(self._widths, key=lambda batch: math.prod(batch[1][index]))
        narrow = self._rows[by_width[0][0]]
        wide = self._rows[by_width[-1][0]]
        batches = map(self._fetch, (narrow, wide, np.concatenate([narrow, wide])))
        paddings = [_Padding.of(*alike) for alike in zip(*map(tensors_in, batches))]
        tensors_in_output = list(leaves(self._outline[0])).count(True)
        if index >= tensors_in_output:  # it is in y, which comes last both in (x, y) and in (output, y)
            from_the_end = len(self._tensors) - index
            return paddings[-from_the_end]
        sides = {padding.on_the_left for padding in paddings if padding}
        return _Padding(sides.pop(), 0) if len(sides) == 1 else None


class _Padding(NamedTuple):
    on_the_left: bool
    value: Any

    @classmethod
    def of(cls, narrow: torch.Tensor, wide: torch.Tensor, both: torch.Tensor) -> "_Padding | None":
        """The one that makes `both` of the others, in any order of the rows, since `collate` may sort them."""
        if not (both.dim() > 1 and both.numel() and narrow.shape[1:] != both.shape[1:]):
            return None
        wanted = sorted(map(fingerprint, both))
        rows = both.flatten(1)
        for on_the_left, edge in ((False, rows[:, -1]), (True, rows[:, 0])):
            for value, _ in collections.Counter(edge.tolist()).most_common(3):
                padding = cls(on_the_left, value)
                parts = [padding.widen(part, both.shape) for part in (narrow, wide)]
                if sorted(map(fingerprint, torch.cat(parts))) == wanted:
                    return padding
        return None

    def widen(self, part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        widened = part.new_full((len(part), *shape[1:]), self.value)
        sizes = zip(part.shape, widened.shape)
        widened[tuple(slice(full - own, None) if self.on_the_left else slice(own) for own, full in sizes)] = part
        return widened


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size <= _MOST_IN_MEMORY:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    with tempfile.TemporaryFile() as file:  # the system can drop a file's pages whenever it needs the memory
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(dtype).view(shape)
