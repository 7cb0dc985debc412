"""A rank dies at each step of each algorithm: where it first touches a forbidden page."""

import ctypes
import faulthandler
import mmap
import os
import resource
import signal

import numpy as np
import pytest
from support.peers import PATIENCE, unique_address

import pinwire

STEP, RANKS = 16 << 10, 3  # no algorithm moves less than this in a step of a large array
COUNT = RANKS * 3 * STEP // 8

CALLS = {
    "allreduce": (lambda g, a, b: g.allreduce(a, out=b), 3),
    "reduce": (lambda g, a, b: g.reduce(a, out=b) + 3 * (g.rank > 0), 3),
    "allgather": (lambda g, a, b: np.array(g.allgather(a)), 1),
    "reduce_scatter": (lambda g, a, b: g.reduce_scatter(a, b[: COUNT // RANKS]), 3),
    "broadcast_into": (lambda g, a, b: g.broadcast_into(b if g.rank else a), 1),
    "allgather_into": (lambda g, a, b: g.allgather_into(a[: COUNT // RANKS], b), 1),
    "alltoall_into": (lambda g, a, b: g.alltoall_into(a, b), 1),
}


def take_part(address, rank, name, victim, offset, options):
    call, wanted = CALLS[name]
    both = np.frombuffer(mmap.mmap(-1, 16 * COUNT), "f8")
    both[:COUNT] = 1
    with pinwire.group(address, rank, RANKS, timeout=PATIENCE, **options) as group:
        if rank == victim:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            page = ctypes.c_void_p(both.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
            try:
                call(group, both[:COUNT], both[COUNT:])
            finally:  # a system call fails where a load would crash, and some pages are unused
                os.kill(os.getpid(), signal.SIGSEGV)
        with pytest.raises(pinwire.PeerLostError) as caught:
            assert (call(group, both[:COUNT], both[COUNT:]) == wanted).all()
            group.barrier()
        # A socket call fails on the page and ends the connection, whose two ends blame each other.
        assert caught.value.ranks == (victim,) or (options and caught.value.ranks)
        assert (group.shrink().allreduce(np.ones(3)) == RANKS - 1).all()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("options", [{}, {"transport": "socket"}], ids=["shm", "socket"])
def test_the_others_get_the_right_values_or_an_error(wire, name, options):
    assert pinwire.group
    for turn, offset in enumerate(range(0, 16 * COUNT, (7 if options else 2) * STEP)):
        address, victim = unique_address(), turn % RANKS
        ranks = [
            wire.fork(take_part, address, rank, name, victim, offset, options)
            for rank in range(RANKS)
        ]
        for rank, child in enumerate(ranks):
            child.finish(-signal.SIGSEGV if rank == victim else 0)
