"""The memory of tensors and arrays: what stays together, what stays shared, and what it costs."""

import collections
import dataclasses
import enum
import mmap
import multiprocessing
import os
import sys

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import healthy, ship_by_value
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit import shipping
from labkit.shipping import payloads

ship_by_value(__name__)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and Linux's anonymous files")
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass(slots=True)
class Box:
    item: object


class Problem(Exception):
    def __init__(self, item, why):
        super().__init__(why)
        self.item = item


def closure_of(item):
    return lambda: item


def children(value):
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    if isinstance(value, Box | Problem):
        return [value.item]
    return [value()] if callable(value) else []


def described(value, seen):
    """Types and values, and which containers are one object."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), value.tolist(), getattr(value, "requires_grad", None)
    if not (parts := children(value)):
        return type(value).__name__, repr(value)
    number = None if isinstance(value, tuple) else seen.setdefault(id(value), len(seen))
    return type(value).__name__, number, [described(part, seen) for part in parts]


def change_in_place(value):
    """A view that has lost touch with its base then shows in the values."""
    if isinstance(value, torch.Tensor | np.ndarray):
        memory = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        memory += 1
    for part in children(value):
        change_in_place(part)
    return described(value, {})


@st.composite
def nested_values(draw):
    base = np.arange(24).reshape(4, 6).astype(draw(st.sampled_from(["float32", "int64", "complex64", "uint8"])))
    tensor, common = torch.from_numpy(base), [0]
    cuts = st.builds(slice, st.integers(0, 3), st.none() | st.integers(0, 6), st.integers(1, 3))
    leaves = st.one_of(
        st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from([*Colour, common]),
        st.tuples(cuts, cuts).map(lambda cut: base[cut]),
        st.tuples(cuts, cuts).map(lambda cut: tensor[cut].T),
        st.integers(0, 3).map(lambda row: base[row, ::-1]),
        st.integers(0, 3).map(lambda row: tensor[row, 1]),
        st.integers(0, 2).map(lambda size: nn.Parameter(torch.ones(size))),
    )

    def containers(inner):
        return st.one_of(
            st.lists(inner, max_size=4),
            st.lists(inner, max_size=3).map(collections.deque),
            st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=3).map(collections.OrderedDict),
            st.builds(Pair, inner, inner),
            st.builds(Problem, inner, st.just("why")),
            inner.map(Box),
            inner.map(closure_of),
        )

    return draw(st.lists(st.recursive(leaves, containers, max_leaves=8), min_size=2, max_size=4))


def test_a_rank_sees_what_the_caller_sees():
    with labkit.World(ranks=1) as world:

        @settings(max_examples=60, derandomize=True, deadline=None, database=None)
        @given(nested_values())
        def check(value):
            ((on_rank, back),) = world.run(lambda value: (change_in_place(value), value), value).values
            assert on_rank == change_in_place(value)
            assert change_in_place(back) == change_in_place(value)

        check()


@linux_only
def test_rows_cost_only_those_rows():
    table = labkit.shared_table(1_000_000, 64)
    table[5], table[-1] = 1, 2
    ((first, part, last),) = healthy(lambda: (table[5], table[5, :2].numpy(), table[-1]), ranks=1)
    assert [row.untyped_storage().nbytes() for row in (first, last)] == [256, 256]
    assert os.fstat(table.untyped_storage()._get_shared_fd()).st_blocks * 512 == 2 * mmap.PAGESIZE
    part += 5
    assert first[:3].tolist() == [6, 6, 1] and last.eq(2).all()


def test_a_column_comes_back_alone_and_goes_out_with_its_strides():
    table = torch.arange(100_000.0).view(-1, 100)
    ((stride, column, array),) = healthy(
        lambda column: (column.stride(), column, column.numpy()[::-1]), table[:, 3], ranks=1
    )
    assert stride == (100,) and column.untyped_storage().nbytes() == column.nbytes
    assert torch.equal(column, table[:, 3]) and array.tolist() == table[:, 3].tolist()[::-1]


@linux_only
@pytest.mark.parametrize("make", [torch.ones, np.ones, bytes], ids=["tensor", "array", "bytes"])
def test_a_large_value_is_never_in_the_payload_and_in_the_caller_at_once(monkeypatch, make):
    """With the rank's own, that makes two copies."""
    value = make(1 << 27 if make is bytes else 1 << 24)
    size, process, used = getattr(value, "nbytes", 1 << 27), psutil.Process(), []
    before, read = process.memory_info().rss, payloads._Reader.readinto
    payload = shipping.pack_value(value)

    def measured(reader, buffer):
        used.append(process.memory_info().rss - before + sum(os.fstat(fd).st_blocks * 512 for fd in payload))
        return read(reader, buffer)

    monkeypatch.setattr(payloads._Reader, "readinto", measured)
    (back,), _ = shipping.unpack_values({0: payload})
    assert len(back) == len(value) and back[-1] == value[-1]
    assert 0.9 * size < max(*used, process.memory_info().rss - before) < 1.2 * size


def test_writes_to_a_memmap_reach_the_disk(tmp_path):
    table = np.memmap(tmp_path / "table", "float32", "w+", offset=6, shape=(3, 2))
    private, fixed = (np.memmap(tmp_path / "table", "float32", mode, offset=6) for mode in "cr")

    def main(column):
        table[0, dist.get_rank()] = 1
        column[dist.get_rank()] = 2
        private[-1] = 9
        table.flush()
        dist.barrier()
        return type(table[0]), fixed.flags.writeable, fixed.tolist()

    assert healthy(main, np.asarray(table)[1:, 0]) == [(np.memmap, False, [1, 1, 2, 0, 2, 0])] * 2
    assert np.fromfile(tmp_path / "table", "float32", offset=6).tolist() == [1, 1, 2, 0, 2, 0]


@linux_only
def test_whatever_is_in_shared_memory_stays_shared(tmp_path):
    values = [
        torch.from_numpy(np.memmap(tmp_path / "table", "float32", "w+", offset=6, shape=4)[2:]),
        torch.zeros(3).share_memory_().numpy()[1:],
        np.frombuffer(multiprocessing.get_context("spawn").RawArray("d", 2)),
    ]
    healthy(lambda: [value.__setitem__(dist.get_rank(), 7) for value in values])
    assert [value.tolist() for value in values] == [[7, 7]] * 3


@linux_only
def test_memory_that_only_a_fork_could_share_is_named():
    counts = np.frombuffer(mmap.mmap(-1, 16))
    with pytest.warns(RuntimeWarning, match="a copy of .*'counts'"):
        labkit.run(lambda: counts.sum(), ranks=1)
