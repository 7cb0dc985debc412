"""Messages around the 31-bit and 32-bit limits are read intact, with no second copy."""

from pathlib import Path

import numpy as np
from support.huge import SIZES, markers, send_each
from support.stage import MIB, status_bytes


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
