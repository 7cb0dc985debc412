"""Structures, calls and awaited transfers between processes, on every path."""

import asyncio
import os
import random
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import leaks
from support.loops import on_both_loops, started
from support.values import exactly

import pinwire
from pinwire import aio

DTYPES = [np.float32, ml_dtypes.bfloat16, np.int64, ml_dtypes.float8_e4m3fn]


def noise(seed, count, dtype=np.uint8):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).copy()


def batch(size):
    tied = noise(0, size, np.float32)
    return {
        "pieces": [noise(count, count, DTYPES[count % 4]) for count in (0, 1, 7, size // 3, size)],
        "strided": noise(1, 4 * size).reshape(4, size)[::-2, 1:],
        "tied": (tied, tied),
        "plain": [noise(2, size).tobytes(), "é" * size, 2**70, None],
    }


def blank(size):
    sent = batch(size)
    return {
        "tied": [np.zeros(size, np.float32), np.zeros(2 * size, np.float32)[::2]],
        "strided": np.zeros_like(sent["strided"]),
        "pieces": [np.zeros_like(piece) for piece in sent["pieces"]],
    }


def echo(conn):
    conn.on("echo", lambda value: value)
    for message in conn:
        conn.send(message)


def test_a_structure_is_received_filled_in_and_returned_by_a_call(wire):
    conn, child = wire.spawn(echo)
    for size in 10, 1000, 300_001:
        sent, target = batch(size), blank(size)
        conn.send(sent)
        assert exactly(conn.recv()) == exactly(sent)
        conn.send(sent)
        assert exactly(conn.recv_into(target).value) == exactly(sent)
        assert all(exactly(list(target[key])) == exactly(list(sent[key])) for key in target)
        assert exactly(conn.call("echo", sent)) == exactly(sent)
    conn.close()
    child.finish()


@pytest.mark.parametrize("kept", [True, False])
def test_a_mismatch_in_the_last_array_leaves_all_untouched(wire, kept):
    sent = [noise(seed, 200_000) for seed in range(5)]

    def sender(conn):
        if kept:
            conn.send(sent)
        else:
            with pytest.raises(pinwire.MismatchError):
                conn.send(sent)
        conn.send("next")

    conn, child = wire.spawn(sender, max_queued_bytes=2_000_000 if kept else 500_000)
    target = [*np.zeros((4, 200_000), np.uint8), np.zeros(200_000, np.int8)]
    with pytest.raises(pinwire.MismatchError, match=r"target\[4\] is int8") as caught:
        conn.recv_into(target)
    assert not any(array.any() for array in target)
    assert exactly(caught.value.value) == exactly(sent if kept else None)
    assert conn.recv() == "next"
    child.finish()


def test_a_dropped_request_still_fills_both_places_of_a_tied_array(wire):
    tied, target = noise(0, 200_000), np.zeros((2, 200_000), np.uint8)
    conn, child = wire.spawn(lambda conn: (conn.recv(), conn.send([tied, tied]), conn.send("done")))
    conn.irecv_into(list(target))
    conn.send("go")
    assert conn.recv() == "done"
    assert np.array_equal(target, [tied, tied])
    child.finish()


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_19000_arrays_fill_their_targets_ten_times_in_bounded_memory(wire):
    count, rounds, size = 19_000, 10, 2048

    def state(memory):
        return {f"layers.{n}.weight": memory[n].view(DTYPES[n % 4]) for n in range(count)}

    def play(conn, sends):
        expected = noise(0, count * size).reshape(count, size)
        memory = expected.copy()
        arrays = state(memory) if sends else dict(reversed(state(memory).items()))
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        start, handles = peak_memory(), set()
        for turn in range(rounds):
            if sends:
                memory[:, ::512] = turn
                conn.send(arrays)
            else:
                memory[:, 1::512] = 0
                conn.recv_into(arrays)
                assert (memory[:, ::512] == turn).all()
            if turn < rounds - 1:
                handles.add((len(os.listdir("/proc/self/fd")), leaks.mappings().total()))
        assert len(handles) == 1
        assert peak_memory() - start < 30 << 20 < memory.nbytes
        expected[:, ::512] = rounds - 1
        assert np.array_equal(memory, expected)

    conn, child = wire.spawn(play, True)
    play(conn, False)
    assert conn.stats()["received"]["messages"] == rounds
    child.finish()


@on_both_loops
async def test_receives_that_are_cancelled_at_random_lose_and_reorder_nothing(wire):
    dice = random.Random(0)
    sizes = [dice.choice([1, 5000, 100_000, 3_000_000]) for _ in range(40)]

    def sender(conn):
        for number, size in enumerate(sizes):
            conn.send({"data": np.full(size, number, np.uint8)})

    inner, child = wire.spawn(sender)
    conn = aio.Connection(inner)
    for number, size in enumerate(sizes):
        target = {"data": np.full(size, 255, np.uint8)}
        for attempt in range(4):
            into = dice.random() < 0.5
            task = await started(conn.recv_into(target) if into else conn.recv())
            if attempt < 3:
                await asyncio.sleep(dice.choice([0, 0, 0.0006]))
                task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                break
        data = (task.result().value if into else task.result())["data"]
        assert np.array_equal(data, np.full(size, number))
    assert [message async for message in conn] == []
    child.finish()


@on_both_loops
async def test_awaited_round_trips_miss_no_wake_up(wire):
    inner, child = wire.spawn(echo)
    async with aio.Connection(inner) as conn:
        for number in range(200):
            sent = noise(number, 300_000 if number % 20 == 0 else 8)
            await conn.send(sent)
            assert np.array_equal(await conn.recv(), sent)
            assert np.array_equal(await conn.call("echo", sent), sent)
    child.finish()
