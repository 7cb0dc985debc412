"""Arrays go to another process and back."""

import numpy as np
import pytest


def echo(conn):
    for message in conn:
        conn.send(message)


@pytest.mark.parametrize("size", [0, 8, 2049, 65_536, 65_537, 9_000_001])
def test_an_echo_has_the_same_bytes(wire, size):
    conn, child = wire.spawn(echo)
    for seed in range(3):
        sent = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
        conn.send(sent)
        assert np.array_equal(conn.recv(), sent)
    conn.close()
    child.finish()


@pytest.mark.parametrize("size", [16_383, 16_384, 70_001, 262_144, 600_000])
@pytest.mark.parametrize("step", [1, 2])
def test_each_way_of_writing_an_eager_message_gives_the_same_bytes(wire, size, step):
    near, far = wire.pair(eager_limit="1MiB")
    for seed in range(6):  # a connection tries each way twice
        sent = np.random.default_rng(seed).integers(0, 256, step * size + seed, np.uint8)[
            seed::step
        ]
        near.send(sent)
        assert np.array_equal(far.recv(), sent)
