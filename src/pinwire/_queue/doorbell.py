"""Keeps an eventfd readable while a queue has items, once someone has asked for its descriptor.

A ring that came after its item had been taken would send a caller of `select` into a receive that
blocks. So a producer counts its ring in `Header.rings` before it appends, and whoever finds the
queue empty collects every ring that has been counted.
"""

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import add, load, replace, swap
from cython.cimports.pinwire._linux.syscalls import await_readable, eventfd_write, now
from cython.cimports.pinwire._queue.memory import linked_list
from cython.cimports.pinwire._queue.memory.heap import QueueHeap
from cython.cimports.posix.unistd import read

# After this long, in ns, a counted ring is given up: its producer has been killed or stopped.
PATIENCE = cython.declare(int64_t, 250_000_000)


def watch(heap: QueueHeap, fd: cython.int) -> cython.int:
    swap(address(heap.header.is_watched), 1)
    if not linked_list.is_empty(heap):
        ring(heap, fd)
        settle(heap, fd)
    return 0


def append_and_ring(heap: QueueHeap, fd: cython.int, block_id: cython.uint) -> cython.int:
    """Returns 0 if the queue is full. It raises only if the block has not been appended."""
    if not load(address(heap.header.is_watched)):
        if not linked_list.append(heap, block_id):
            return 0
        if load(address(heap.header.is_watched)):
            ring_late(heap, fd)
        return 1
    is_appended: bint = False
    add(address(heap.header.rings), 1)
    try:
        is_appended = linked_list.append(heap, block_id)
    finally:
        if is_appended:
            eventfd_write(fd, 1)
        else:
            add(address(heap.header.rings), -1)
    return is_appended


def settle(heap: QueueHeap, fd: cython.int) -> cython.int:
    """Silences the doorbell if the queue is empty."""
    rings: pointer[uint32_t] = address(heap.header.rings)
    collected = cython.declare(uint64_t)
    is_silenced: bint = False
    deadline: int64_t = 0
    while linked_list.is_empty(heap):
        if read(fd, address(collected), sizeof(collected)) > 0:
            add(rings, -cast(cython.int, collected))
            is_silenced = True
        counted = load(rings)
        if cast(cython.int, counted) <= 0 or (deadline and now() > deadline):
            replace(rings, counted, 0)
            break
        deadline = deadline or now() + PATIENCE
        with cython.nogil:
            await_readable(fd, 1_000_000)
    if is_silenced and not linked_list.is_empty(heap):
        ring(heap, fd)
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def ring(heap: QueueHeap, fd: cython.int) -> cython.void:
    add(address(heap.header.rings), 1)
    eventfd_write(fd, 1)


@cython.cfunc
@cython.exceptval(check=False)
def ring_late(heap: QueueHeap, fd: cython.int) -> cython.void:
    """For an item that was appended just as the watching began."""
    ring(heap, fd)
    settle(heap, fd)
