import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.workshop.values import difference, same

FORMS = [lambda x: x, torch.Tensor.numpy, torch.Tensor.tolist, list, tuple, lambda x: [row.numpy() for row in x]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.sampled_from(FORMS), st.sampled_from(FORMS))
def test_values_count_and_their_container_does_not(shape, ours, theirs):
    tensor = torch.arange(float(np.prod(shape))).view(shape)
    other = tensor.clone()
    other.view(-1)[-1] += 0.1
    assert same(ours(tensor * (1 + 1e-6)), theirs(tensor))
    assert not same(ours(other), theirs(tensor)) and not same(ours(tensor[1:]), theirs(tensor))
    assert "one process" in difference(ours(other), theirs(tensor))


@pytest.mark.parametrize(
    ("got", "expected", "are_same"),
    [
        (torch.tensor([2**53 + 1]).double(), torch.tensor([2**53 + 1]), False),
        (torch.ones(1, requires_grad=True, dtype=torch.bfloat16), 1.0, True),
        ([], torch.empty(0, 8), True),
        (torch.empty(0), torch.empty(0, 8), False),
        ({"a": np.ones(2), "b": "text"}, {"a": torch.ones(2), "b": "text"}, True),
        ({"a": 1, "b": 2}, {"a": 1}, False),
        (torch.zeros(2), None, False),
        (torch.tensor([5, torch.inf]).half(), torch.tensor([1, torch.inf]).half(), False),
        (None, 0.0, False),
        ("1", 1, False),
        (1, [1], False),
    ],
)
def test_edges(got, expected, are_same):
    assert same(got, expected) is are_same


@dataclasses.dataclass
class Box:
    values: torch.Tensor


def test_tiny_numbers_dataclasses_sparse_tensors_and_words():
    assert not same(2e-5, 1e-5) and not same(0.0, 5e-6) and same(1.00001e-5, 1e-5) and same(1e-6, 0.0)
    assert same(Box(torch.ones(2)), Box(torch.ones(2))) and not same(Box(torch.zeros(2)), Box(torch.ones(2)))
    assert same(torch.eye(2).to_sparse(), torch.eye(2).to_sparse())
    assert same(["a", "b"], np.array(["a", "b"])) and not same(["a", "c"], np.array(["a", "b"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_may_be_added_in_any_order(dtype):
    a, b, c = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert same(a + (b + c), a + b + c) and not same((a + b + c) * 1.05, a + b + c)
