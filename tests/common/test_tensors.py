import collections
import dataclasses

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.common.tensors import fingerprint, leaves, map_leaves

Pair = collections.namedtuple("Pair", "x y")
Box = dataclasses.make_dataclass("Box", ["inside"], frozen=True)
nested = st.recursive(
    st.integers(),
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.tuples(parts, parts),
        st.builds(Pair, parts, parts),
        st.builds(Box, parts),
        st.dictionaries(st.text(max_size=2), parts, max_size=3).map(collections.UserDict),
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(nested)
def test_mapping_keeps_the_shape_and_the_classes_and_leaves_the_original_alone(value):
    text, numbers = repr(value), list(leaves(value))
    raised = map_leaves(lambda leaf: leaf + 1, value)
    assert list(leaves(raised)) == [number + 1 for number in numbers]
    assert repr(map_leaves(lambda leaf: leaf - 1, raised)) == text == repr(value)


def test_a_fingerprint_follows_the_values_and_not_the_layout():
    values = torch.arange(20_000.0).reshape(100, 200)
    edited = values.clone()
    edited[0, 1] += 1
    assert fingerprint({"x": values.t().contiguous().t()}) == fingerprint(values) != fingerprint(edited)
    assert fingerprint(["no tensor"]) == 0 != fingerprint(values.bfloat16(), exact=False)
