"""What cannot be sent is refused with its place, and nothing leaves."""

import enum
import re
import tracemalloc
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
from support.values import carry, exactly

import pinwire

Point = namedtuple("Point", "x y")
UNSUPPORTED = {
    "object": object(),
    "deque": deque([1]),
    "Point": Point(1, 2),
    "defaultdict": defaultdict(list),
    "Colour": enum.IntEnum("Colour", "RED").RED,
    "Name": type("Name", (str,), {})("a"),
    "Blob": type("Blob", (bytes,), {})(b"a"),
    "Real": type("Real", (np.float64,), {})(1),
    "MaskedArray": np.ma.array([1, 2], mask=[0, 1]),
    "recarray": np.rec.array([(1, 2.0)]),
    "dtype object": np.array([1, None]),
    "'O'": np.zeros(2, [("a", "i4"), ("b", "O")]),
    "a type": type("Array", (), {"__cuda_array_interface__": property()}),
}


def nested(depth, value=1):
    for _ in range(depth):
        value = [value]
    return value


def assert_nothing_left(ends):
    assert ends[0].stats()["sent"]["messages"] == 0
    assert carry(ends, "next") == "next"


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_value_is_named_with_its_place(ends, name):
    value = UNSUPPORTED[name]
    with pytest.raises(TypeError, match=rf"cannot send obj: .*{name}.*allow_pickle"):
        ends[0].send(value)
    with pytest.raises(TypeError, match=rf'obj\["batch"\]\[3\]: .*{name}'):
        ends[0].isend({"first": np.ones(99_999), "batch": [0, np.ones(1), (), value]})
    assert_nothing_left(ends)


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({"a": {object(): 1}}, 'a key of obj["a"]'),
        ({"a": {(1, object()): 1}}, 'a key of obj["a"]'),
        ({(1, "b"): {None: object()}}, "obj[(1, 'b')][None]"),
        ({'é"\n': object()}, r'obj["\u00e9\"\n"]'),
        ({"é": object()}, 'obj["é"]'),
        ({16**5000: object()}, f"obj[0x1{'0' * 27}...]"),
        (nested(100, object()), "obj" + "[0]" * 12 + "..."),
    ],
    ids=range(7),
)
def test_how_places_are_spelled(ends, value, place):
    with pytest.raises(TypeError, match=re.escape(f"cannot send {place}: ")):
        ends[0].send(value)


def test_200_levels_arrive_and_201_are_refused(ends):
    with pytest.raises(pinwire.LimitError, match="200 deep"):
        ends[0].send(nested(201))
    with pytest.raises(pinwire.LimitError, match="200 deep"):
        ends[1].irecv_into(nested(201, np.ones(1)))
    assert_nothing_left(ends)
    deepest = nested(200, np.ones(2))
    assert exactly(carry(ends, deepest)) == exactly(deepest)
    ends[1].on("echo", lambda value: value)
    assert exactly(ends[0].call("echo", deepest)) == exactly(deepest)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_cycle_is_refused_with_its_place(ends, kind):
    value = kind(items=[1])
    value["items"].append((value, value))
    with pytest.raises(pinwire.LimitError, match=r'cycle.*obj\["items"\]\[1\]\[0\]'):
        ends[0].send(value)
    with pytest.raises(pinwire.LimitError, match=r'cycle.*target\["items"\]'):
        ends[1].irecv_into(value)
    assert_nothing_left(ends)


def test_a_container_that_occurs_twice_is_no_cycle(ends):
    shared = [1]
    assert carry(ends, [shared, {"a": shared}]) == [[1], {"a": [1]}]


@pytest.mark.parametrize("leaf", [1, np.ones(1)], ids=["plain", "array"])
def test_a_small_structure_that_unfolds_past_the_limit_is_refused_early(ends, leaf):
    value = [leaf]
    for _ in range(60):
        value = [value, value]
    tracemalloc.start()
    try:
        with pytest.raises(pinwire.LimitError, match="16,000,000 items"):
            ends[0].send(value)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert_nothing_left(ends)


def test_16_million_items_arrive_and_one_more_is_refused(ends):
    value = [[None] * 3999] * 4000
    with pytest.raises(pinwire.LimitError, match="16,000,000 items"):
        ends[0].send([*value, None])
    assert carry(ends, value) == value
