"""Every pair of kinds of memory, in every layout."""

import itertools
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gear import (
    DEVICES,
    GPUS,
    GUARD,
    LARGE,
    SMALL,
    get,
    guarded,
    holds,
    need,
    put,
    tensor,
    where,
)
from support.peers import PATIENCE
from support.stage import MIB, pattern

import pinwire

PAIRS = list(itertools.product(DEVICES, repeat=2))[1:]
SIZES = (1, SMALL, LARGE, 4 * MIB + 3)  # the last goes round the bounce buffer


@pytest.mark.parametrize(("origin", "goal"), PAIRS)
def test_arrays_arrive_between_guards_and_say_their_path(duet, origin, goal):
    need(origin, goal)

    def path(size):
        return "device-ipc" if origin == goal in GPUS and size >= LARGE else "bounce"

    def sender(conn):
        for size in SIZES:
            source = put(pattern(size, size), origin)
            request = conn.isend(source)
            request.wait(PATIENCE)
            assert origin == "cpu" or request.status.path == path(size)
            conn.send(source, sync=True)

    def receiver(conn):
        for size in SIZES:
            target, is_exactly = guarded(size, goal)
            status = conn.recv_into(target)
            assert is_exactly(pattern(size, size))
            assert (status.path, status.nbytes) == (path(size), size)
            assert status.value is target
            made = conn.recv(device=goal)
            assert where(made) == goal
            assert holds(made, pattern(size, size))

    duet(sender, receiver)


def structure(size, place):
    weights = place(pattern(size).view("i4").reshape(10, -1))
    return {
        "weights": weights,
        "tied": weights,
        "rows": weights[1::3, 2:],
        "more": [place(np.zeros((0, 3), "f4")), place(np.array(2.5)), (7, b"bytes", "text")],
    }


def agrees(got, size):
    expected = structure(size, np.copy)
    arrays = [(got[key], expected[key]) for key in ("weights", "tied", "rows")]
    arrays += zip(got["more"][:2], expected["more"], strict=False)
    return got["more"][2] == expected["more"][2] and all(holds(*pair) for pair in arrays)


@pytest.mark.parametrize(("origin", "goal"), PAIRS)
def test_structures_with_tied_strided_empty_and_scalar_arrays(duet, origin, goal):
    need(origin, goal)

    def sender(conn):
        for size in (SMALL, LARGE):
            for _ in range(2):
                conn.send(structure(size, lambda array: put(array, origin)))

    def receiver(conn):
        for size in (SMALL, LARGE):
            request = conn.irecv(device=goal)
            got = request.wait(PATIENCE)
            assert agrees(got, size)
            assert got["tied"] is got["weights"]
            assert request.status.nbytes < 1.5 * size + 200
            assert where(got["rows"]) == goal
            target = {key: put(get(got[key]) * 0, goal) for key in ("weights", "tied", "rows")}
            target["more"] = [put(np.zeros((0, 3), "f4"), goal), put(np.array(0.0), goal)]
            value = conn.recv_into(target).value
            assert agrees(value, size)
            assert value["tied"] is target["tied"]

    duet(sender, receiver)


@pytest.mark.parametrize("size", [SMALL, LARGE, MIB + 1])
def test_one_message_from_every_kind_to_every_kind(duet, size):
    need(*DEVICES)
    pairs = [("cpu", "cpu"), *PAIRS]

    def sender(conn):
        conn.send([put(pattern(size, seed), origin) for seed, (origin, _) in enumerate(pairs)])

    def receiver(conn):
        targets, checks = zip(*(guarded(size, goal) for _, goal in pairs), strict=True)
        conn.recv_into(list(targets))
        assert all(check(pattern(size, seed)) for seed, check in enumerate(checks))

    duet(sender, receiver)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_plain_bytes_and_a_longer_target(duet, device):
    need(device)

    def sender(conn):
        for size in (SMALL, LARGE):
            conn.send(pattern(size).tobytes())
            conn.send(put(pattern(size), device))
            conn.send(put(pattern(size).reshape(10, -1), device))

    def receiver(conn):
        for size in (SMALL, LARGE):
            target, buffer = put(np.zeros(size // 4, "i4"), device), bytearray(size + 5)
            conn.recv_into(target)
            conn.recv_into(buffer)
            assert get(target).tobytes() + bytes(5) == buffer == pattern(size).tobytes() + bytes(5)
            target, is_exactly = guarded(size + 9, device)
            conn.recv_into(target, partial=True)
            assert is_exactly(np.append(pattern(size), np.full(9, GUARD, np.uint8)))

    duet(sender, receiver)


def cut(whole, layout):
    return whole[tuple(slice(*part) for part in layout)]


@st.composite
def layouts(draw, shape):
    """The shape of a larger array, and the slices that leave `shape` of it."""
    outer, parts = [], []
    for length in shape:
        step, margin = draw(st.sampled_from([1, 1, 2, -1, -3])), draw(st.integers(0, 2))
        span = (length - 1) * abs(step) + 1
        outer.append(span + 2 * margin)
        ends = (margin, margin + span) if step > 0 else (-margin - 1, -margin - span - 1)
        parts.append((*ends, step))
    return outer, parts


@pytest.mark.parametrize("eager_limit", [0, 1 << 16])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_any_layout_fills_any_other_and_nothing_else(duet, device, eager_limit):
    need(device)
    places = st.sampled_from([device, device, "cpu"])

    def sender(conn):
        @settings(max_examples=35)
        @given(st.data(), st.lists(st.integers(1, 9), max_size=3), places, places)
        def check(data, shape, origin, goal):
            dtype = data.draw(st.sampled_from(["u1", "i2", "i8", "S3"]))
            (outer, parts), (room, slots) = data.draw(layouts(shape)), data.draw(layouts(shape))
            size = int(np.prod(outer)) * np.dtype(dtype).itemsize
            source = pattern(size).view(dtype).reshape([*outer, 1])
            conn.send((goal, dtype, [*room, 1], slots))
            conn.send(cut(tensor(source, origin), parts))
            expected = np.zeros([*room, 1], dtype)
            cut(expected, slots)[...] = cut(source, parts)
            assert holds(conn.recv(timeout=PATIENCE), expected)

        check()

    def receiver(conn):
        for goal, dtype, room, slots in conn:
            whole = tensor(np.zeros(room, dtype), goal)
            conn.recv_into(cut(whole, slots))
            conn.send(get(whole))

    duet(sender, receiver, eager_limit=eager_limit)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_strided_arrays_larger_than_the_bounce_buffer(duet, device):
    need(device)
    source = pattern(3000 * 3001).reshape(3000, 3001)

    def sender(conn):
        conn.send(tensor(source, device)[::-1, 1:2000])
        conn.send(source[::-1, 1:2000])
        conn.send(tensor(source, device)[::-1, 1:2000])

    def receiver(conn):
        expected = np.zeros((3000, 2500), np.uint8)
        expected[:, 7:2006] = source[::-1, 1:2000]
        for goal in ("cpu", device, device):
            whole = tensor(expected * 0, goal)
            conn.recv_into(whole[:, 7:2006])
            assert holds(whole, expected)

    duet(sender, receiver)


@pytest.mark.parametrize("goal", ["cuda:0", "cuda:1", "rocm:0", "rocm:1", "neuron:0", "cpu"])
def test_a_peer_in_the_same_process(solo, goal):
    origin = "cuda:0" if goal == "cpu" else goal[:-1] + "0"
    need(origin, goal)

    @solo
    def _():
        near, far = pinwire.pair()
        with near, far:
            target, is_exactly = guarded(LARGE, goal)
            request = far.irecv_into(target)
            near.send(put(pattern(LARGE), origin), timeout=PATIENCE)
            path = request.wait(PATIENCE).path
            assert is_exactly(pattern(LARGE))
            assert path == ("device-ipc" if goal in GPUS else "bounce")
            assert far.stats()["ipc_cache"]["misses"] == 0


def test_a_target_is_filled_from_a_tied_array_that_has_no_place_in_it(duet):
    need("cuda:0", "rocm:0")

    def sender(conn):
        state, source = OrderedDict(), tensor(pattern(LARGE), "cuda:0")
        state._metadata = source
        conn.send([state, source])

    def receiver(conn):
        target, is_exactly = guarded(LARGE, "rocm:0")
        value = conn.recv_into([OrderedDict(), target]).value
        assert is_exactly(pattern(LARGE))
        assert holds(value[0]._metadata, pattern(LARGE))

    duet(sender, receiver)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_replacing_send_copies_a_device_array_at_once(duet, device):
    need(device)

    def sender(conn):
        for seed in range(3):
            conn.send(put(pattern(LARGE, seed), device), replace=True)
        conn.send(None, 1)

    def receiver(conn):
        conn.recv(1)
        made = conn.recv(device=device)
        assert where(made) == device and holds(made, pattern(LARGE, 2))

    duet(sender, receiver)
