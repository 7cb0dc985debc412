"""Messages around the 31-bit and 32-bit limits are read intact, with no second copy."""

import mmap
from pathlib import Path

import numpy as np
from support.stage import MIB, status_bytes

SIZES = [2**31 - 1, 2**31 + 1, 2**32 + 1]


def markers(size):
    edges = [edge + step for edge in (0, 2**31, 2**32, size) for step in (-2, -1, 0, 1)]
    places = np.union1d([edge for edge in edges if 0 <= edge < size], np.arange(0, size, MIB - 3))
    return places, ((places + size) % 251 + 1).astype(np.uint8)


def send_each(conn):
    start = status_bytes("VmHWM")
    for size in SIZES:
        source = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        places, values = markers(size)
        source[places] = values
        conn.send(source)
    assert status_bytes("VmHWM") < start + 512 * MIB


def test_huge_messages_arrive_intact(wire):
    conn, sender = wire.spawn(send_each)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    start = status_bytes("VmHWM")
    room = np.empty(max(SIZES), np.uint8)
    for size in SIZES:
        room[:size:4096] = 255
        assert conn.recv_into(room[:size]).nbytes == size
        places, values = markers(size)
        assert np.array_equal(room[places], values)
        room[places] = 0
        assert room[:size].max() == 0
    sender.finish()
    assert conn.stats()["fabric"]["bytes_read"] == sum(SIZES)
    assert status_bytes("VmHWM") < start + max(SIZES) + 512 * MIB
