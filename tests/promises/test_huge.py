"""Messages around the 31-bit and 32-bit limits arrive intact, with no second copy."""

import mmap
from pathlib import Path

import numpy as np
from support.peers import Wire
from support.stage import MIB, status_bytes

SIZES = [2**31 - 1, 2**31 + 1, 2**32 + 1]
WAYS = {"get": "cma-get", "put": "cma-put", "off": "stream"}


def markers(size):
    """Places, with a value for each: both ends, each boundary, and about every mebibyte."""
    edges = [edge + step for edge in (0, 2**31, 2**32, size) for step in (-2, -1, 0, 1)]
    places = np.union1d([edge for edge in edges if 0 <= edge < size], np.arange(0, size, MIB - 3))
    return places, ((places + size) % 251 + 1).astype(np.uint8)


def send_each(conn):
    start = status_bytes("VmHWM")
    for size in SIZES:
        # Untouched private pages read as zeros and take no memory.
        source = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        places, values = markers(size)
        source[places] = values
        conn.send(source)
    assert status_bytes("VmHWM") < start + 512 * MIB


def test_huge_messages_arrive_intact_by_every_way(wire, cleanup):
    senders = {path: wire.spawn(send_each, cma=cma) for cma, path in WAYS.items()}
    senders["socket"] = Wire(cleanup, "socket").spawn(send_each)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    start = status_bytes("VmHWM")
    # One target serves all, since the first touch of its pages costs more than the copies.
    room = np.empty(max(SIZES), np.uint8)
    for path, (conn, sender) in senders.items():
        for size in SIZES:
            room[:size:4096] = 255
            status = conn.recv_into(room[:size])
            assert (status.nbytes, status.path) == (size, path)
            places, values = markers(size)
            assert np.array_equal(room[places], values)
            room[places] = 0
            assert room[:size].max() == 0
        sender.finish()
    assert status_bytes("VmHWM") < start + max(SIZES) + 512 * MIB
