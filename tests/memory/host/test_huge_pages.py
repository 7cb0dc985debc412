"""Large shared arrays get huge pages where the kernel grants them, and lose nothing elsewhere."""

import ctypes
import mmap
import os
import re
import resource
from pathlib import Path

import numpy as np
import pytest
from support import arenas
from support.stage import MIB, status_bytes

import pinwire
from pinwire._linux import pages
from pinwire._memory.host import allocation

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


def are_expected():
    return kernel_grants() and pages.huge_setting() != "never"


@pytest.mark.parametrize("source", ["empty", "pool"])
@pytest.mark.parametrize("refusal", [None, "process", "system"])
def test_the_whole_huge_pages_of_an_array_and_no_more_memory(wire, source, refusal):
    def allocate():
        expected = 4 * MIB if are_expected() else 0
        if refusal == "process":
            ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
        elif refusal == "system":
            pages.huge_setting = lambda: "never"
        before = huge_bytes()
        pool = pinwire.Pool(SIZE, "uint8", 2) if source == "pool" else None
        arrays = [pool.get() if pool else pinwire.empty(SIZE, "uint8") for _ in range(2)]
        for number, array in enumerate(arrays):
            array.fill(number + 1)
        assert huge_bytes() - before == (0 if refusal else 2 * expected)
        assert 2 * SIZE <= arenas.memory() < 2 * SIZE + 4 * mmap.PAGESIZE
        near, far = pinwire.pair()
        with near, far:
            near.send(arrays, copy=False)
            views = far.recv()
            assert [(view.min(), view.max()) for view in views] == [(1, 1), (2, 2)]
            assert views[0].ctypes.data % (2 * MIB) == 0

    wire.fork(allocate).finish()


@pytest.mark.parametrize("size", [MIB // 4, MIB - 8])
def test_smaller_arrays_that_fill_their_cells_share_a_huge_page(wire, size):
    def allocate():
        expected, before, count = are_expected(), huge_bytes(), 2 * MIB // size
        arrays = [arenas.filled(size, number) for number in range(count + 1)]
        assert huge_bytes() - before == (4 * MIB if expected else 0)
        assert arenas.memory() < 4 * MIB + 4 * mmap.PAGESIZE
        del arrays[0]
        allocation.trim()
        assert all((array == number).all() for number, array in enumerate(arrays, 1))
        arrays.clear()
        allocation.trim()
        assert arenas.comes_to(0, 1)

    wire.fork(allocate).finish()


@pytest.mark.parametrize("size", [MIB // 8, MIB // 2 + 1])
def test_other_small_arrays_take_only_their_own_pages(wire, size):
    def allocate():
        array = arenas.filled(size, 1)
        assert arenas.memory() < array.nbytes + 4 * mmap.PAGESIZE

    wire.fork(allocate).finish()


def test_a_cell_that_is_used_again_for_more_gets_the_rest_and_gives_all_back(wire):
    def grow():
        expected, before = are_expected(), huge_bytes()
        neighbour = arenas.filled(8 * MIB, 9)
        places = set()
        for size in (4 * MIB + 1, 5 * MIB, 6 * MIB + 1, 7 * MIB, 8 * MIB):
            array = arenas.filled(size, 1)
            places.add(array.ctypes.data)
            whole = neighbour.nbytes + size - size % (2 * MIB)
            assert huge_bytes() - before == (whole if expected else 0)
            del array
        allocation.trim()
        assert len(places) == 1 and arenas.comes_to(8, 1) and (neighbour == 9).all()

    wire.fork(grow).finish()


def test_an_arena_needs_no_addresses_but_its_own(wire):
    def allocate():
        first = pinwire.Pool(8 * MIB, "u1", 1)  # starts whatever the heap needs
        limit = status_bytes("VmSize") + 14 * MIB - 2 * mmap.PAGESIZE  # an arena takes 12 MiB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for pool in (first, pinwire.Pool(8 * MIB, "u1", 1)):
            pool.get(0).fill(1)

    wire.fork(allocate).finish()
