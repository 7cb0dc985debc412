"""A structure arrives with the same types, order and bits."""

import random
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support.values import carry, exactly, fill

text = st.text(st.characters(exclude_categories=()), max_size=8)  # with lone surrogates
plain = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(),
    text,
    st.binary(max_size=8),
)
keys = st.one_of(
    text, st.integers(), st.none(), st.binary(max_size=3), st.tuples(text, st.booleans())
)
dtypes = st.one_of(npst.scalar_dtypes(), npst.byte_string_dtypes(), npst.unicode_string_dtypes())
arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))


def structures(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, max_size=4),
            st.lists(inner, max_size=4).map(tuple),
            st.dictionaries(keys, inner, max_size=4),
            st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
        ),
        max_leaves=12,
    )


def blank(value, shuffle):
    """A target for `value`, with its dicts in another order."""
    if isinstance(value, dict):
        items = [(key, blank(item, shuffle)) for key, item in value.items()]
        shuffle(items)
        return dict(items)
    if isinstance(value, list | tuple):
        return [blank(item, shuffle) for item in value]
    return np.zeros(value.shape, value.dtype, order="F") if type(value) is np.ndarray else None


def pairs(value, target):
    if isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from pairs(value[key], target[key])
    elif target is not None:
        yield value, target


scalars = npst.scalar_dtypes().flatmap(npst.from_dtype)


@settings(max_examples=200)
@given(value=structures(plain | arrays | scalars | st.binary(max_size=8).map(bytearray)))
def test_any_structure_arrives_the_same(ends, value):
    assert exactly(carry(ends, value)) == exactly(value)


@settings(max_examples=100)
@given(value=st.dictionaries(keys, structures(arrays | plain), max_size=4), seed=st.integers(0, 9))
def test_any_structure_fills_a_target_by_key(ends, value, seed):
    target = blank(value, random.Random(seed).shuffle)
    status = fill(ends, value, target)
    assert exactly(status.value) == exactly(value)
    for placed, wanted in pairs(status.value, target):
        assert placed is wanted


@settings(max_examples=50)
@given(array=npst.arrays(npst.nested_dtypes(max_leaves=4), npst.array_shapes(max_side=2)))
def test_any_structured_dtype_arrives_the_same(ends, array):
    assert exactly(carry(ends, array)) == exactly(array)


@pytest.mark.parametrize(
    "value",
    [
        [2**63 - 1, 2**63, 2**64, -(2**63), -(2**63) - 1, 10**5000],
        [0.0, -0.0, float("nan"), float("inf"), 1, 1.0, True, complex(-0.0, float("nan"))],
        ["", "\0", "\ud800", "é" * 70_000, "1", b"1", bytearray(b"1"), b"", bytearray()],
        [[], (), {}, OrderedDict()],
        {1: "a", "1": "b", b"1": "c", 1.5: "d", None: "e", (1, ("1",)): "f", np.int8(2): "g"},
        {10**5000: np.ones(1), (10**5000, 1): np.zeros(1)},
        list(range(300_000)),
    ],
    ids=["ints", "floats", "text", "empty", "keys", "long-keys", "long"],
)
def test_awkward_values_arrive_the_same(ends, value):
    assert exactly(carry(ends, value)) == exactly(value)


@pytest.mark.parametrize("settings", [{}, {"na_object": None}, {"coerce": False}])
def test_strings_of_varying_length_need_no_pickle(ends, settings):
    sent = np.array([["a", "é" * 99], ["", "\0"]], np.dtypes.StringDType(**settings)).T
    for arrived in carry(ends, sent), carry(ends, {"names": sent})["names"]:
        assert (arrived.dtype, arrived.tolist()) == (sent.dtype, sent.tolist())


@pytest.mark.parametrize("others", [0, 40])
def test_an_array_that_occurs_twice_travels_once(ends, others):
    tied = np.arange(50_000)
    arrived = carry(ends, [*np.ones((others, 1)), tied, {"again": tied}, tied[:]])
    assert arrived[-3] is arrived[-2]["again"]
    assert np.array_equal(arrived[-1], tied)
    assert tied.nbytes < ends[0].stats()["sent"]["bytes"] < tied.nbytes + 1000


@pytest.mark.parametrize("others", [0, 40])
def test_other_views_of_the_same_memory_stay_distinct(ends, others):
    base = np.arange(16).reshape(4, 4)
    views = [base, base.T, base.ravel(), base.view(float), base[:2], base[::2], base[:, ::2]]
    sent = [*np.ones((others, 1)), *views, *views]
    assert exactly(carry(ends, sent)) == exactly(sent)


def test_arrays_are_writable_aligned_and_apart(ends):
    arrived = carry(ends, [np.ones(3, np.uint8), np.ones(3), np.ones(99_999, np.uint8), np.ones(3)])
    assert all(array.flags.writeable and array.flags.aligned for array in arrived)
    arrived[1][:] = 0
    assert [array.sum() for array in arrived] == [3, 0, 99_999, 3]
