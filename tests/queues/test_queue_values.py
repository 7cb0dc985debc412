"""Every value arrives as it does through the standard module."""

import collections
import copyreg
import datetime
import enum
import functools
import pickle
import socket
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.stage import pattern

import pinwire.multiprocessing as mp

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")


def through_queue(value):
    items = mp.Queue()
    items.put(value)
    return items.get_nowait()


def described(value, seen, is_standard=False):
    """All that a program can tell of a value, including which of its parts are one object."""
    if isinstance(value, list | dict | np.ndarray) or (type(value) is tuple and value):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray):
        flags, dtype = value.flags, value.dtype
        layout = flags.c_contiguous, flags.f_contiguous, flags.aligned
        # By protocol 5 the standard module keeps an array read-only. pinwire's copies are writable.
        layout += (flags.writeable or (is_standard and dtype.isnative),)
        data = repr(value.tolist()) if dtype.hasobject or dtype.names else value.tobytes()
        return type(value), dtype, dtype.metadata, value.shape, layout, data
    if isinstance(value, dict):
        return type(value), [
            described(part, seen, is_standard) for pair in value.items() for part in pair
        ]
    if isinstance(value, list | tuple):
        return type(value), [described(part, seen, is_standard) for part in value]
    return type(value), pickle.dumps(value)


def assert_as_standard(value):
    standard = pickle.loads(ForkingPickler.dumps(value))
    assert described(through_queue(value), {}) == described(standard, {}, True)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63 - 1, 2**63, -(2**63), -(2**63) - 1]),
    st.floats(),
    st.text(st.characters(), max_size=5),
    st.binary(max_size=5),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        inner.map(lambda part: [part, part]),
        st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=3),
    ),
    max_leaves=6,
)


@settings(max_examples=100)
@given(TREES)
def test_trees_of_built_in_values_and_arrays(value):
    assert_as_standard(value)


@pytest.mark.parametrize(
    "dtype",
    [
        *("?", "u1", "l", "q", "f2", "c16", ">f4", "M8[ms]", "U3", "O"),
        ml_dtypes.bfloat16,
        pickle.loads(pickle.dumps(np.dtype("i2"))),
        np.dtype("f4", metadata={"unit": "m"}),
        np.dtype([("a", "u1"), ("b", ">f8")], align=True),
        np.dtype([("a", "u1"), ("b", "f8")]),
    ],
    ids=str,
)
@pytest.mark.parametrize("side", [4, 40, 300])
def test_arrays_of_every_dtype_size_and_layout(dtype, side):
    base = pattern(side * side).reshape(side, side).astype(dtype)
    frozen = base.copy()
    frozen.flags.writeable = False
    for array in base, base.T, base[::-1, ::2], np.broadcast_to(base[0], base.shape), frozen:
        assert_as_standard(array)
        if side < 300:
            assert_as_standard(Point(array, array))


def cycle():
    value = [pattern(100_000)]
    value.append(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        cycle,
        lambda: ["\udc80", "é" * 3000, bytes(pattern(3000)), bytes(pattern(100_000)), -0.0],
        lambda: [bytearray(pattern(100_000)), {1, 2}, range(3), datetime.date(2020, 1, 2)],
        lambda: [Colour.RED, np.float64(1), np.True_, collections.OrderedDict(b=1, a=2)],
        lambda: [list(range(5000)), [[number] for number in range(200)]],
        lambda: [pattern(5000, seed) for seed in range(300)],
        lambda: np.ma.masked_less(pattern(100_000), 9),
        lambda: np.zeros(3, "i4,f4").view(np.recarray),
        lambda: functools.partial(max, 1),
    ],
)
def test_other_values(make):
    assert_as_standard(make())


class Registered:
    pass


def test_reducers_apply_from_the_moment_that_they_are_registered(monkeypatch):
    assert type(through_queue(Registered())) is Registered
    monkeypatch.setitem(copyreg.dispatch_table, Registered, lambda _: (str, ("copyreg",)))
    assert through_queue(Registered()) == "copyreg"
    monkeypatch.setitem(ForkingPickler._extra_reducers, Registered, lambda _: (str, ("forking",)))
    assert through_queue(Registered()) == "forking"


def test_a_socket_travels():
    near, far = socket.socketpair()
    with near, far, through_queue(far) as copy:
        near.send(b"x")
        assert copy.recv(1) == b"x"


class Nested:
    """Uses another queue while it is being pickled and unpickled."""

    def __reduce__(self):
        return through_queue, (through_queue(Point(pattern(9000, 1), None)),)


def test_pickling_may_itself_use_a_queue():
    first, inner, last = through_queue([pattern(9000), Nested(), pattern(9000, 2)])
    assert [array.tobytes() for array in (first, inner.x, last)] == [
        pattern(9000, seed).tobytes() for seed in range(3)
    ]
