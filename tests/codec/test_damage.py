"""A damaged table or skeleton is a ProtocolError, and never a crash.

Each test changes a message while it lies in the ring of a pair whose other end is still unused.
"""

import ctypes
import dataclasses
import datetime
import random
import struct
import sys
import uuid
from collections import Counter, OrderedDict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import pinwire

END = "the end of it"
PICKLE = 10  # the skeleton's step


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[0] for line in lines if "memfd:" in line and " rw" in line}


@contextmanager
def in_flight(value, arrays):
    """Yields the receiver, and the bytes of `[value, END]` from its table to its last step."""
    before = shared_mappings()
    sender, receiver = pinwire.pair()
    try:
        sender.send([value, END])
        for span in shared_mappings() - before:
            start, end = (int(word, 16) for word in span.split("-"))
            memory = memoryview((ctypes.c_ubyte * (end - start)).from_address(start)).cast("B")
            early = bytes(memory[: 1 << 16])
            if END.encode() in early:
                steps = early.index(END.encode()) + len(END)
                table = early.rindex(struct.pack("<II", 255, arrays), 0, steps)
                yield receiver, memory[table : steps + 2 + early[steps + 1]]
                return
        pytest.fail("the message is not in a ring")
    finally:
        sender._abort()
        receiver._abort()


def replace(memory, old, new):
    at = bytes(memory).index(old)
    memory[at : at + len(new)] = new


def assert_refused(receiver):
    with pytest.raises(pinwire.ProtocolError):
        receiver.recv(timeout=5)
    assert receiver.closed


def test_an_untouched_message_arrives():
    with in_flight({"a": b"b"}, 1) as (receiver, _):
        assert receiver.recv(timeout=5) == [{"a": b"b"}, END]


@pytest.mark.parametrize(
    ("offset", "layout", "number"),
    [
        (4, "<I", 2),
        (4, "<I", 2**32 - 1),
        (8, "<Q", 0),
        (8, "<Q", 2**64 - 1),
        (32, "<I", 1),
        (36, "<I", 3),
        (40, "B", 8),
        (41, "B", 255),
        (42, "B", 200),
        (44, "<I", 2**32 - 1),
        (48, "<q", -1),
        (48, "<q", 4),
        (48, "<q", 2**62),
    ],
    ids=lambda value: str(value).strip("<"),
)
def test_a_damaged_table(offset, layout, number):
    with in_flight(np.ones(3), 1) as (receiver, memory):
        struct.pack_into(layout, memory, offset, number)
        assert_refused(receiver)


@pytest.mark.parametrize("text", [b'"|O" ', b'"<U9"', b'"T"  ', b'"2i4"', b"[1,2]", b'"\xff  "'])
def test_a_dtype_that_is_not_plain_data_of_the_right_size(text):
    with in_flight(np.array(["ab"]), 1) as (receiver, memory):
        replace(memory, b'"<U2"', text)
        assert_refused(receiver)


@pytest.mark.parametrize("step", [1, 2, 4, 6, 7, 9, PICKLE, 11, 12, 13, 14, 15, 255])
def test_a_wrong_step(step):
    with in_flight(99, 0) as (receiver, memory):
        memory[-2] = step
        assert_refused(receiver)


def test_a_pickle_from_a_peer_that_was_not_allowed_one_is_never_loaded(tmp_path):
    flag = tmp_path / "flag"
    data = f"cos\nmkdir\n(V{flag}\ntR.".encode()
    # The bytes of a long integer lie in the skeleton as a pickle's do.
    with in_flight(int.from_bytes(data, "little"), 0) as (receiver, memory):
        assert data in bytes(memory)
        memory[-2] = PICKLE
        assert_refused(receiver)
    assert not flag.exists()


def sample():
    tied = np.arange(4.0)
    return OrderedDict(
        a=[tied, tied, np.zeros(2, [("x", "M8[s]"), ("y", "u1", 2)]), np.int16(3), np.ones((0, 2))],
        b={(1, "k"): 2**70, "\ud800": 1j, None: np.array(["s"], "T")},
    )


@dataclasses.dataclass
class Step:
    observation: np.ndarray
    reward: float


def sample_of_classes():
    aligned = np.dtype([("x", "u1"), ("y", "f8")], align=True, metadata={"unit": "m"})
    step = Step(np.ones(3), 0.5)
    return {
        "a": [np.zeros(2, aligned), step],
        "b": [{1, 2}, range(3), datetime.date(2020, 1, 2), uuid.UUID(int=5), np.dtype("f4")],
    }


def fuzz(make, arrays, rounds):
    outcomes = Counter()
    for seed in range(rounds):
        dice, target = random.Random(seed), [{"a": make()["a"]}]
        with in_flight(make(), arrays) as (receiver, memory):
            for _ in range(dice.choice([1, 1, 2, 8])):
                byte = dice.choice([0, 1, 4, 5, 127, 255, dice.randrange(256)])
                memory[dice.randrange(len(memory))] = byte
            try:
                receiver.recv(timeout=5) if seed % 2 else receiver.recv_into(target, timeout=5)
                outcomes["arrived"] += 1
            except (
                pinwire.ProtocolError,
                pinwire.MismatchError,
                pinwire.UnavailableError,
            ) as error:
                outcomes[type(error).__name__] += 1
    assert outcomes["arrived"] > rounds / 20
    assert outcomes["ProtocolError"] > rounds / 4


@pytest.mark.parametrize(
    ("make", "arrays", "rounds"), [(sample, 5, 1000), (sample_of_classes, 2, 400)]
)
def test_random_damage_gives_a_value_or_a_clear_error(wire, make, arrays, rounds):
    def child():
        pinwire.register(Step)
        sys.modules["jax"] = sys.modules["torch"] = None  # a damaged kind may name them
        fuzz(make, arrays, rounds)

    wire.fork(child).finish()
