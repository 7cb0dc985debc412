"""A Transfer of device arrays."""

import numpy as np
import pytest
from support.gear import DEVICES, LARGE, holds, need, put
from support.stage import pattern


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_each_start_moves_the_current_contents(duet, device, size):
    need(device)

    def sender(conn):
        source = put(np.zeros(size, np.uint8), device)
        send = conn.send_init({"w": source, "host": pattern(10)})
        for turn in range(3):
            conn.recv_into(source)
            send.run() if turn % 2 else send.start().wait()

    def receiver(conn):
        target = {"w": put(np.zeros(size, np.uint8), device), "host": np.zeros(10, np.uint8)}
        receive = conn.recv_init(target)
        for turn in range(3):
            conn.send(data := pattern(size) + np.uint8(turn))
            receive.start().wait() if turn % 2 else receive.run()
            assert holds(target["w"], data) and holds(target["host"], pattern(10))

    duet(sender, receiver)
