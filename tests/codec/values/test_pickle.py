"""Other objects travel only if both ends allow pickling, and their arrays stay out of band."""

import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from support.values import carry, exactly, fill

import pinwire

Point = namedtuple("Point", "x y")
unpickled = []


def raise_flag():
    unpickled.append(True)
    return "flag"


def fail():
    raise EOFError("no good")


class Flag:
    def __reduce__(self):
        return raise_flag, ()


class Broken:
    def __reduce__(self):
        return fail, ()


@pytest.fixture
def ends(wire):
    unpickled.clear()
    return wire.pair(allow_pickle=True)


@pytest.mark.parametrize(("here", "there"), [(None, None), (True, False), (False, True)])
@pytest.mark.parametrize("value", [Flag(), np.array([Flag()])], ids=["object", "array"])
def test_nothing_is_unpickled_unless_both_ends_allow_it(wire, here, there, value):
    unpickled.clear()
    ends = wire.pair(allow_pickle=here, far={"allow_pickle": there})
    ends[1].on("echo", lambda obj: obj)
    with pytest.raises(TypeError, match="allow_pickle=True on both ends"):
        ends[0].send({"x": value})
    with pytest.raises(TypeError, match="allow_pickle=True on both ends"):
        ends[0].call("echo", value)
    batch = {"a": {"b": np.ones(2), "c": np.float32(1)}, "d": 1.5}
    assert exactly(carry(ends, batch)) == exactly(batch)
    assert not unpickled


def test_a_peer_with_the_wrong_key_gets_no_connection_to_pickle_on(wire):
    listener = wire.listen(authkey="right", allow_pickle=True)
    with pytest.raises(pinwire.AuthError):
        pinwire.connect(listener.address, authkey="wrong", allow_pickle=True)
    assert pinwire.wait([listener], 0) == []


def test_other_objects_arrive_as_their_own_types(ends):
    masked = np.ma.array([1, 2], mask=[0, 1])
    arrived = carry(ends, [Flag(), Point(1, np.ones(2)), {frozenset([1]): {2}}, masked])
    assert exactly(arrived[:3]) == exactly(["flag", Point(1, np.ones(2)), {frozenset([1]): {2}}])
    assert arrived[3].tolist() == [1, None]
    assert unpickled


def test_arrays_inside_an_object_stay_out_of_the_pickle(ends):
    large = np.arange(200_000.0)[::2]
    objects = np.array([None, large], object)
    arrived = carry(ends, [SimpleNamespace(data=large), objects, large])
    assert arrived[0].data is arrived[1][1] is arrived[2]
    assert np.array_equal(arrived[2], large)
    assert ends[0].stats()["sent"]["bytes"] < large.nbytes + 1000


def test_a_pickled_object_rides_beside_a_target(ends):
    target = {"w": np.zeros(2), "extra": Point(0, 0)}
    value = fill(ends, {"w": np.ones(2), "extra": Point(np.ones(3), 2)}, target).value
    assert value["w"] is target["w"]
    assert exactly(value) == exactly({"w": np.ones(2), "extra": Point(np.ones(3), 2)})


def test_an_object_that_cannot_be_pickled_is_named_with_its_place(ends):
    with pytest.raises(TypeError, match=r'obj\["lock"\]: .*cannot be pickled'):
        ends[0].send({"w": np.ones(2), "lock": threading.Lock()})
    assert carry(ends, "next") == "next"


def test_an_object_that_cannot_be_unpickled_harms_only_its_message(ends):
    with pytest.raises(EOFError, match="no good"):
        carry(ends, Broken())
    assert carry(ends, "next") == "next"


def test_an_argument_that_cannot_be_unpickled_harms_only_its_call(ends):
    ends[1].on("echo", lambda obj: obj)
    with pytest.raises(pinwire.RemoteError, match="EOFError: no good"):
        ends[0].call("echo", Broken(), timeout=5)
    assert ends[0].call("echo", {1}, timeout=5) == {1}


def interrupt_once():
    if not unpickled:
        unpickled.append(True)
        raise KeyboardInterrupt
    return "second try"


class Interrupting:
    def __reduce__(self):
        return interrupt_once, ()


@pytest.mark.parametrize("size", [1, 100_000])
def test_ctrl_c_while_a_structure_is_built_loses_nothing(ends, size):
    data = np.arange(size)
    ends[0].isend([data, data.tobytes(), Interrupting()])
    with pytest.raises(KeyboardInterrupt):
        ends[1].recv()
    assert exactly(ends[1].recv(timeout=5)) == exactly([data, data.tobytes(), "second try"])
