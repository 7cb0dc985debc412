"""Wraps cells of the shared heap in Python objects."""

from __future__ import annotations

import os

import cython
import numpy as np
from cython import NULL, address, cast, p_char, pointer
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import INT64_MAX, SIZE_MAX, int64_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._linux.pages import HUGE_PAGE
from cython.cimports.pinwire._memory.array.ndarray import array_over
from cython.cimports.pinwire._memory.host import arenas, heap, recv_pool
from cython.cimports.pinwire._memory.host.arenas import Cell
from cython.cimports.pinwire._memory.host.heap import SizeClass

from pinwire._linux import pages
from pinwire._linux.free_memory import headroom
from pinwire._util.fd_limit import explain_descriptors, explain_file_size

LARGEST = 2**60
unchecked = cython.declare(uint64_t, 0)  # bytes allocated since free memory was last checked


@cython.final
@cython.freelist(8)
@cython.cclass
class Holder:
    """Holds a cell of the shared heap for as long as an array uses it."""

    def __getbuffer__(self, view: pointer[cython.Py_buffer], flags: cython.int) -> None:
        PyBuffer_FillInfo(view, self, self.cell.data, self.cell.size, False, flags)

    def __dealloc__(self) -> None:
        if self.cell != NULL and self.generation == fork.generation:
            heap.drop(self.cell)


def allocate(nbytes: object) -> object:
    """Returns a uint8 array of `nbytes` bytes in shared memory."""
    if not 0 <= nbytes <= LARGEST:
        raise (MemoryError if nbytes > 0 else ValueError)(f"cannot allocate {nbytes} bytes")
    size: int64_t = nbytes
    holder = hold(heap.size_class_for(size), size)
    return array_over(holder.cell.data, holder, np.dtype("u1"), 1, address(size), NULL, True)


def trim() -> None:
    """Returns idle memory to the kernel now, without waiting for it to expire."""
    with cython.nogil:
        heap.tick(INT64_MAX)
        recv_pool.trim(INT64_MAX, SIZE_MAX)


def find(addr: uint64_t) -> tuple | None:
    """The base and length of the shared allocation that the address lies in."""
    lock(address(arenas.guard))
    cell = arenas.find(cast(p_char, addr))
    base: uint64_t = 0 if cell == NULL else cast(uint64_t, cell.data)
    size: uint64_t = 0 if cell == NULL else cell.size
    unlock(address(arenas.guard))
    return (base, size) if base else None


def hold(size_class: pointer[SizeClass], size: uint64_t) -> Holder:
    """Takes a cell and allocates its pages. Returns None if a pool's size class has none free."""
    holder: Holder = Holder.__new__(Holder)
    holder.generation = fork.generation
    error = heap.take(size_class, max(size, 1), address(holder.cell))
    if error and error != errno.EAGAIN:
        trim()  # idle arenas take descriptors and address space
        error = heap.take(size_class, max(size, 1), address(holder.cell))
    if error == errno.EAGAIN:
        return None
    if error == errno.ENOMEM or error == errno.ENOSPC:
        check_room(size)
        raise MemoryError(f"cannot map shared memory for an array of {size} bytes")
    if error:
        with explain_descriptors("shared memory", 1), explain_file_size(size):
            raise OSError(error, f"cannot make {size} bytes of shared memory: {os.strerror(error)}")
    if holder.cell.committed < holder.cell.size:
        try:
            give_pages(holder.cell)
        except BaseException:
            holder.cell.size = 0  # tells the heap not to recycle it, since some pages are missing
            raise
    return holder


@cython.cfunc
@cython.exceptval(-1, check=False)
def give_pages(cell: pointer[Cell]) -> cython.int:
    """Allocates the cell's pages in steps, checking free memory and Ctrl-C between them.

    Other processes may be using up the same free memory meanwhile.
    """
    error: cython.int
    step: uint64_t = 32 << 20
    shares: cython.bint = arenas.can_share_huge_page(cell)
    huge: cython.bint = shares or cell.size >= HUGE_PAGE
    huge = huge and pages.huge_setting() in ("always", "madvise")
    while True:
        check_rest(cell.size, cell.committed)
        with cython.nogil:
            if huge and shares:
                arenas.share_huge_page(cell)
            huge = huge and arenas.take_huge_pages(cell, step)
            error = arenas.commit(cell, step)
        if error:
            reason = os.strerror(error)
            raise MemoryError(f"cannot allocate {cell.size} bytes of shared memory: {reason}")
        if cell.committed == cell.size:
            return 0
        PyErr_CheckSignals()


def check_room(size: uint64_t) -> cython.int:
    return check_rest(size, 0)


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_rest(size: uint64_t, taken: uint64_t) -> cython.int:
    """Raises MemoryError unless the `size - taken` bytes that are still needed are free.

    Reading the free memory takes as long as filling 1 MiB, so small arrays share one reading for
    every 4 MiB that they take.
    """
    global unchecked
    unchecked += size - taken
    if unchecked < 4 << 20:
        return 0
    unchecked = 4 << 20
    for last_try in range(2):
        found = headroom()
        if found is None or size - taken + (4 << 20) <= found[0]:
            break
        if last_try:
            left = f"{found[0] + taken} are left {found[1]}"
            raise MemoryError(f"cannot allocate {size} bytes of shared memory: {left}")
        trim()
    unchecked = 0
    return 0
