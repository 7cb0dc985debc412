"""Large shared arrays get huge pages where the kernel grants them, and lose nothing elsewhere."""

import ctypes
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import arenas
from support.stage import MIB

import pinwire
from pinwire._linux import huge_pages

SIZE = 5 * MIB + 1
MADV_COLLAPSE, PR_SET_THP_DISABLE = 25, 41


def huge_bytes():
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"ShmemPmdMapped: +(\d+)", text)[1]) << 10


def kernel_grants():
    with open(os.memfd_create("probe"), "r+b") as file:
        file.write(bytes(4 * MIB))
        file.flush()
        with mmap.mmap(-1, 8 * MIB) as room:
            libc, start = ctypes.CDLL(None), np.frombuffer(room, np.uint8).ctypes.data
            place, size = ctypes.c_void_p(start + -start % (2 * MIB)), ctypes.c_size_t(4 * MIB)
            fixed = mmap.MAP_SHARED | 0x10
            libc.mmap(place, size, mmap.PROT_READ | mmap.PROT_WRITE, fixed, file.fileno(), None)
            return libc.madvise(place, size, MADV_COLLAPSE) == 0


@pytest.mark.parametrize("source", ["empty", "pool"])
@pytest.mark.parametrize("refusal", [None, "process", "system"])
def test_the_whole_huge_pages_of_an_array_and_no_more_memory(wire, source, refusal):
    def allocate():
        expected = 4 * MIB if kernel_grants() and huge_pages.setting() != "never" else 0
        if refusal == "process":
            ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
        elif refusal == "system":
            huge_pages.setting = lambda: "never"
        before = huge_bytes()
        pool = pinwire.Pool(SIZE, "uint8", 2) if source == "pool" else None
        arrays = [pool.get() if pool else pinwire.empty(SIZE, "uint8") for _ in range(2)]
        for number, array in enumerate(arrays):
            array.fill(number + 1)
        assert huge_bytes() - before == (0 if refusal else 2 * expected)
        assert 2 * SIZE <= arenas.memory() < 2 * SIZE + 100_000
        near, far = pinwire.pair()
        with near, far:
            near.send(arrays, copy=False)
            views = far.recv()
            assert [(view.min(), view.max()) for view in views] == [(1, 1), (2, 2)]
            assert views[0].ctypes.data % (2 * MIB) == 0

    wire.fork(allocate).finish()
