"""Siblings that may not trace each other, as under Yama or in a default container."""

import errno

import numpy as np
import pytest
from support import seccomp
from support.gear import holds, meet, need, user_of
from support.peers import PATIENCE
from support.producers import Interface
from support.stage import MIB, pattern

import pinwire

CHUNK = 64 * MIB
GRID = np.arange(200 * 200, dtype=np.float32).reshape(200, 200)


def give_up_tracing():
    seccomp.deny(errno.EPERM, "ptrace", "pidfd_getfd", "process_vm_readv", "process_vm_writev")


@pytest.mark.parametrize(
    ("shareable", "size"), [(True, 1024 * MIB), (False, 128 * MIB)], ids=["descriptors", "staging"]
)
def test_expandable_segments_need_no_right_to_trace(duet, shareable, size):
    need("cuda:0")
    marks = {start: pattern(4096, start) for start in [*range(MIB, size, 10 * MIB), size - 4096]}

    def sender(conn):
        give_up_tracing()
        user = user_of("cuda:0")
        address = user.allocate_vmm(size, CHUNK, shareable)
        for start, mark in {0: GRID.view(np.uint8).ravel(), **marks}.items():
            user.write(address + start, mark)
        conn.send(Interface(address, *GRID.shape, typestr=GRID.dtype.str))
        conn.send(Interface(address, size))
        meet(conn)

    def receiver(conn):
        give_up_tracing()
        grid = pinwire.empty(GRID.shape, GRID.dtype, device="cuda:0")
        whole = pinwire.empty(size, "u1", device="cuda:0")
        for target in grid, whole:
            assert conn.recv_into(target, timeout=PATIENCE).path == "device-ipc"
        assert holds(grid, GRID)
        assert all(holds(whole[start : start + mark.size], mark) for start, mark in marks.items())
        meet(conn)

    duet(sender, receiver)
