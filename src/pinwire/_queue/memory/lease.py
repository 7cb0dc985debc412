"""Lends an item's block to the arrays in it, which saves the consumer a copy.

Those arrays must behave like private memory. So before a fork, and when the queue is closed, the
block is mapped again as copy-on-write, in the name of a new member. That member's lock lasts for as
long as any process has the mapping, and the block is then recovered like that of a dead process.
"""

import os
import weakref

import cython
from cython import address, cast, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import store64
from cython.cimports.pinwire._queue.memory import reclaim
from cython.cimports.pinwire._queue.memory.header import (
    OWNED,
    UNSEEN,
    ItemBlock,
    bits_of,
    make_state,
)
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of, data_of
from cython.cimports.posix import mman
from cython.cimports.posix.unistd import close

# Beyond this many, arrays are copied. It bounds the work of a fork, and the number of mappings.
MAX_LEASES = cython.declare(cython.Py_ssize_t, 256)

leases = cython.declare(dict, {})  # weak references, by the lease's id
forks_under_way = cython.declare(cython.int, 0)


@cython.final
@cython.no_gc
@cython.cclass
class BlockLease:
    def make_private(self) -> cython.int:
        if self.is_private or self.generation != fork.generation:
            return 0
        segment = self.heap.segment
        block: pointer[ItemBlock] = block_of(self.heap, self.block_id)
        member = segment.new_member()
        fd = segment.open_as(member)
        access, flags = mman.PROT_READ | mman.PROT_WRITE, mman.MAP_PRIVATE | mman.MAP_FIXED
        source: cython.int = segment.fd if fd < 0 else fd
        mapped = mman.mmap(self.data, self.length, access, flags, source, self.offset)
        # Where nobody could tell when the last process lets go, the block is never used again.
        is_tracked: cython.bint = fd >= 0 and mapped != mman.MAP_FAILED
        store64(address(block.state), make_state(OWNED, member if is_tracked else UNSEEN, 0))
        if fd >= 0:
            close(fd)
        self.is_private = True
        return 0

    def __dealloc__(self) -> None:
        if self.heap is None:
            return
        if leases is not None:
            leases.pop(id(self), None)
        if self.heap.segment is None:
            flags = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS | mman.MAP_FIXED
            mman.mmap(self.data, self.length, mman.PROT_NONE, flags, -1, 0)
            return
        self.heap.users += 1  # freeing pages releases the GIL, and the queue may be closed then
        try:
            self.give_back()
        finally:
            leave(self.heap)

    def give_back(self) -> cython.int:
        segment = self.heap.segment
        if self.is_private:
            access, flags = mman.PROT_READ | mman.PROT_WRITE, mman.MAP_SHARED | mman.MAP_FIXED
            mman.mmap(self.data, self.length, access, flags, segment.fd, self.offset)
            if segment.generation == fork.generation:
                reclaim.recover(self.heap, self.block_id)
        elif self.generation == fork.generation:
            reclaim.release(self.heap, self.block_id)
        return 0


def lease(heap: QueueHeap, block_id: uint32_t) -> BlockLease:
    """Returns an object that frees the block when it goes, or None if the arrays must be copied."""
    if len(leases) >= MAX_LEASES or forks_under_way:
        return None
    made: BlockLease = BlockLease.__new__(BlockLease)
    leases[id(made)] = weakref.ref(made)
    if forks_under_way:  # allocating can run a collection, and so let another thread in
        del leases[id(made)]
        return None
    block: pointer[ItemBlock] = block_of(heap, block_id)
    store64(address(block.state), make_state(OWNED, heap.segment.member, 0))
    made.heap, made.block_id, made.generation = heap, block_id, fork.generation
    made.data, made.offset = data_of(heap, block_id), heap.offset_of(block_id)
    made.length = min(block.committed, cast(uint64_t, 1) << bits_of(block_id))
    return made


def close_heap(heap: QueueHeap) -> cython.int:
    """Lets go of the file. Arrays that are kept would keep its idle pages, so those are freed."""
    try:
        kept = [one for one in current_leases() if cast(BlockLease, one).heap is heap]
        for one in kept:
            cast(BlockLease, one).make_private()
        if kept:
            reclaim.trim(heap, 0, 0)
    finally:
        leave(heap)
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def leave(heap: QueueHeap) -> cython.void:
    heap.users -= 1
    if not heap.users:
        heap.segment = None


@cython.cfunc
def current_leases() -> list:
    found = [reference() for reference in list(leases.values())] if leases else []
    return [one for one in found if one is not None and cast(BlockLease, one).heap is not None]


def _before_fork() -> None:
    global forks_under_way
    forks_under_way += 1
    for one in current_leases():
        cast(BlockLease, one).make_private()


def _in_parent() -> None:
    global forks_under_way
    forks_under_way = max(forks_under_way - 1, 0)


def _in_child() -> None:
    global forks_under_way
    forks_under_way = 0


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
