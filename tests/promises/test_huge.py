"""Messages around the 31-bit and 32-bit limits arrive intact, with no second copy."""

from pathlib import Path

import numpy as np
from support.huge import SIZES, markers, send_each
from support.peers import Wire
from support.stage import MIB, status_bytes

WAYS = {"get": "cma-get", "put": "cma-put", "off": "stream"}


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
