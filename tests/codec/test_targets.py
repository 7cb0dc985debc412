"""`recv_into` a structure: matched by key, filled in place, and untouched on a mismatch."""

import copy
import re
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from support.values import carry, exactly, fill

import pinwire


def message():
    return {"w": np.arange(6.0).reshape(2, 3), "layers": [np.ones(2, "i4"), np.ones(3)], "step": 7}


def target():
    return {"layers": [np.zeros(2, "i4"), np.zeros(3)], "w": np.zeros((2, 3))}


def test_the_value_has_the_targets_in_place_and_the_other_values_as_sent(ends):
    sent = message() | {"blob": b"abc", "loss": np.float32(0.5)}
    wanted = OrderedDict(target(), step=0, blob=b"x", loss=np.float32(0), note=object())
    value = fill(ends, sent, wanted).value
    assert exactly(value) == exactly(sent)
    assert value["w"] is wanted["w"]
    assert value["layers"][1] is wanted["layers"][1]
    assert (wanted["step"], wanted["blob"], wanted["loss"]) == (0, b"x", 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"w": None}, ['obj["w"] is float64 of shape (2, 3)', "the target has no array"]),
        ({"b": np.zeros(1)}, ['target["b"] is float64', "the message has no array"]),
        ({"step": np.zeros(1)}, ['target["step"]', "the message has no array"]),
        ({"w": np.zeros((3, 2))}, ['target["w"]', "(3, 2)", "(2, 3)"]),
        ({"w": np.zeros((2, 3), "i8")}, ['target["w"] is int64', "float64"]),
        ({"w": np.zeros((2, 3), ">f8")}, ['target["w"] is >f8', "float64"]),
        ({"w": [np.zeros((2, 3))]}, ['target["w"][0]', 'obj["w"]']),
        ({"layers": [np.zeros(2, "i4")]}, ['obj["layers"][1]']),
    ],
    ids=["missing", "extra", "plain", "shape", "dtype", "order", "deeper", "shorter"],
)
def test_a_difference_is_named_and_nothing_is_touched_or_lost(ends, change, words):
    wanted = target() | change
    before = copy.deepcopy(wanted)
    with pytest.raises(pinwire.MismatchError) as caught:
        fill(ends, message(), wanted)
    assert [word for word in words if word not in str(caught.value)] == []
    assert exactly(wanted) == exactly(before)
    assert exactly(caught.value.value) == exactly(message())
    assert carry(ends, "next") == "next"


def test_only_the_first_few_differences_are_named(ends):
    with pytest.raises(pinwire.MismatchError, match="and 995 more") as caught:
        fill(ends, list(np.ones((1000, 2))), list(np.zeros((1000, 3))))
    assert re.findall(r"target\[(\d+)\]", str(caught.value)) == list("01234")


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [([np.ones(2)], np.zeros(2)), (np.ones(2), [np.zeros(2)]), (None, np.zeros(2)), (b"a", {})],
)
def test_a_bare_array_and_a_structure_do_not_match(ends, sent, wanted):
    with pytest.raises(pinwire.MismatchError) as caught:
        fill(ends, sent, wanted)
    assert exactly(caught.value.value) == exactly(sent)


@pytest.mark.parametrize(
    ("one", "other"), [(1, 1.0), (1, True), (1, np.int8(1)), ("a", np.str_("a")), ((1,), (1.0,))]
)
def test_keys_that_a_dict_takes_as_equal_match(ends, one, other):
    wanted = {other: np.zeros(1)}
    fill(ends, {one: np.ones(1)}, wanted)
    assert wanted[other] == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [(1, "1"), ("a", b"a"), (None, "None"), ("a", "a\0"), (2**64, 0), ((1,), 1), ("é", "e")],
)
def test_keys_that_only_look_alike_do_not_match(ends, one, other):
    with pytest.raises(pinwire.MismatchError):
        fill(ends, {one: np.ones(1)}, {other: np.zeros(1)})


def test_plain_bytes_scalars_and_partial_work_inside_a_structure(ends):
    sent = {"raw": np.full(2, 0x6161, "u2"), "bytes": b"\1\1", "one": np.int8(5), "rows": np.eye(2)}
    wanted = {
        "raw": bytearray(b"......"),
        "bytes": np.zeros((), "u2"),
        "one": np.zeros((), "i1"),
        "rows": np.full(5, 9.0),
    }
    fill(ends, sent, wanted, partial=True)
    assert (wanted["raw"], wanted["bytes"], wanted["one"]) == (b"aaaa..", 257, 5)
    assert wanted["rows"].tolist() == [1, 0, 0, 1, 9]


def test_tied_arrays_fill_tied_and_untied_targets(ends):
    tied, shared, apart = np.arange(5.0), np.zeros(5), np.zeros((2, 10))[:, ::2]
    fill(ends, [tied, tied], [shared, shared])
    fill(ends, [tied, tied], list(apart))
    assert shared.tolist() == apart[0].tolist() == apart[1].tolist() == tied.tolist()


def test_a_tied_target_refuses_two_different_arrays(ends):
    shared = np.zeros(5)
    with pytest.raises(pinwire.MismatchError, match=r"target\[1\] is the same memory"):
        fill(ends, [np.ones(5), np.full(5, 2.0)], [shared, shared])
    assert not shared.any()


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (np.frombuffer(bytes(8)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), ValueError, "broadcast"),
        (np.ma.zeros(1), TypeError, "MaskedArray"),
        (np.zeros(1, object), TypeError, "dtype object"),
        (np.zeros(1, "T"), TypeError, "StringDType"),
    ],
    ids=["read-only", "broadcast", "masked", "object", "strings"],
)
def test_an_array_that_cannot_be_filled_is_refused(wire, allow_pickle, bad, error, words):
    sender, receiver = wire.pair(allow_pickle=allow_pickle)
    sender.send({"a": [None]})
    with pytest.raises(error, match=rf'cannot receive into target\["a"\]\[0\]: .*{words}'):
        receiver.recv_into({"a": [bad]})
    assert receiver.recv(timeout=0) == {"a": [None]}


def test_a_container_of_another_type_is_refused(ends):
    with pytest.raises(TypeError, match=r"target\[0\]: .*Point"):
        ends[1].irecv_into([namedtuple("Point", "x")(np.zeros(1))])


def test_both_places_of_a_tied_array_are_filled_when_wait_says_so(ends):
    tied, wanted = np.ones(3), np.zeros((2, 3))
    request = ends[1].irecv_into(list(wanted))
    ends[0].send([tied, tied])
    assert pinwire.wait([request]) == [request]
    assert wanted.all()
