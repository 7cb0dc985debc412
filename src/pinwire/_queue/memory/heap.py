"""The blocks of one queue, in size classes that are powers of two.

One swap of its state claims a block and names its owner, so a kill at any step leaves nothing that
`reclaim.py` cannot find. Blocks lie in extents of the file, which double in size, and which each
process maps when it first needs them. A block gets its pages before it is written, so that a
shortage is an error and never a SIGBUS.
"""

import os

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import load, load64, replace
from cython.cimports.pinwire._linux.memfd import map_shared
from cython.cimports.pinwire._linux.pages import HUGE_PAGE, PAGE
from cython.cimports.pinwire._memory.host.allocation import check_room
from cython.cimports.pinwire._memory.host.arenas import take_pages
from cython.cimports.pinwire._queue.memory.header import (
    EXTENT_UNIT,
    EXTENTS,
    FREE,
    GROUP,
    OWNED,
    SIZE_CLASSES,
    BlockClass,
    ItemBlock,
    QueueHeader,
    add64,
    bits_of,
    compare_and_swap,
    first_number,
    make_id,
    make_state,
    number_of,
    sequence_of,
)
from cython.cimports.pinwire._queue.memory.heap import block_of, data_of, floor_log2
from cython.cimports.posix import mman

from pinwire._linux import pages
from pinwire._linux.free_memory import headroom
from pinwire._util.interrupts import reraise_interrupt

COMMIT_STEP = cython.declare(uint64_t, 32 << 20)


@cython.final
@cython.no_gc
@cython.cclass
class QueueHeap:
    def __dealloc__(self) -> None:
        for bits in range(cast(uint32_t, SIZE_CLASSES)):
            for extent in range(cast(uint32_t, EXTENTS)):
                if self.extents[bits][extent] != NULL:
                    mman.munmap(self.extents[bits][extent], extent_size(bits, extent))

    def map_extent(self, bits: uint32_t, extent: uint32_t) -> cython.int:
        """Maps an extent, and adds it to the file first if no process has."""
        size = extent_size(bits, extent)
        word: pointer[uint32_t] = address(self.header.classes[bits].extents[extent])
        if not load(word):
            start = self.segment.extend(size)
            records: uint64_t = cast(uint64_t, sizeof(ItemBlock)) << extent
            check_memory(records, records)
            offset: uint64_t = cast(uint64_t, start) * EXTENT_UNIT + size - records
            if error := take_pages(self.segment.fd, offset, records):
                raise shortage(records, os.strerror(error))
            if replace(word, 0, start):
                free_pages(self.segment.fd, offset, records)
        if self.extents[bits][extent] != NULL:
            return 0  # another thread came first
        offset = cast(uint64_t, load(word)) * EXTENT_UNIT
        self.extents[bits][extent] = map_part(self.segment.fd, offset, size)
        if self.extents[bits][extent] == NULL:
            raise MemoryError(f"cannot map {size} bytes of a queue: no address space is left")
        return 0

    def claim(self, bits: uint32_t) -> uint32_t:
        """Returns the id of a block that this process now owns, or 0 if the class has none free.

        Blocks are mostly freed in the order of their claims, so the search goes round from where
        the last one ended. It starts over while the queue is short, to reuse cached memory.
        """
        size_class: pointer[BlockClass] = address(self.header.classes[bits])
        first = first_number(bits)
        end: uint32_t = load(address(size_class.end))
        number: uint32_t = load(address(size_class.cursor))
        if number < first or (first == 1 and end <= 2 * GROUP):
            number = first
        elif first == 1 or number % GROUP == 0:
            head = sequence_of(load64(address(self.header.head)))
            if sequence_of(load64(address(self.header.tail))) - head < GROUP // 2:
                number = first
        owned = make_state(OWNED, self.segment.member, 0)
        for _ in range(first, end):
            if number >= end:
                number = first
            block: pointer[ItemBlock] = block_of(self, make_id(bits, number))
            if load64(address(block.state)) == FREE and compare_and_swap(
                address(block.state), FREE, owned
            ):
                size_class.cursor = number + 1
                return make_id(bits, number)
            number += 1
        return 0

    def grow(self, bits: uint32_t) -> cython.int:
        """Doubles the number of blocks that `claim` looks at."""
        size_class: pointer[BlockClass] = address(self.header.classes[bits])
        seen: uint32_t = load(address(size_class.end))
        end: uint32_t = max(seen, first_number(bits))
        if floor_log2(end) >= EXTENTS:
            raise MemoryError(
                f"a queue holds at most {end:,} items of about {1 << int(bits)} bytes"
            )
        block_of(self, make_id(bits, end))
        used: uint32_t = load(address(size_class.used))
        while used < 2 * end:
            used = replace(address(size_class.used), used, 2 * end)
        if replace(address(size_class.end), seen, 2 * end) == seen:
            size_class.cursor = end
        return 0

    def commit(self, block_id: uint32_t, size: uint64_t) -> cython.int:
        """Gives pages to the first `size` bytes of a block that this process owns."""
        block: pointer[ItemBlock] = block_of(self, block_id)
        wanted: uint64_t = (size + PAGE - 1) // PAGE * PAGE
        wanted = min(wanted, cast(uint64_t, 1) << bits_of(block_id))
        huge: bint = wanted >= HUGE_PAGE and pages.huge_setting() in ("always", "madvise")
        fd = self.segment.fd
        error: cython.int
        while block.committed < wanted:
            # Other processes may be using up the same free memory, so each step checks again.
            check_memory(wanted - block.committed, size)
            length: uint64_t = min(wanted - block.committed, COMMIT_STEP)
            offset: uint64_t = self.offset_of(block_id) + block.committed
            data: p_char = data_of(self, block_id) + block.committed
            if length < 16 * PAGE:
                error = take_pages(fd, offset, length)
            else:
                with cython.nogil:
                    huge = huge and collapse(fd, offset, data, length)
                    error = take_pages(fd, offset, length)
                    if not error:
                        # One call maps the pages faster than a fault for each would.
                        mman.madvise(data, length, syscalls.MADV_POPULATE_WRITE)
            if error:
                raise shortage(size, os.strerror(error))
            count_resident(self.header, block_id, length)
            block.committed += length
            if block.committed < wanted:
                PyErr_CheckSignals()
        return 0

    def punch(self, block_id: uint32_t, count: uint32_t) -> cython.void:
        """Frees the pages of `count` neighbouring blocks that this process owns."""
        blocks: pointer[ItemBlock] = block_of(self, block_id)
        committed: int64_t = 0
        for index in range(count):
            committed += blocks[index].committed
            blocks[index].committed = 0
        fd, offset = self.segment.fd, self.offset_of(block_id)
        with cython.nogil:
            free_pages(fd, offset, cast(uint64_t, count) << bits_of(block_id))
        count_resident(self.header, block_id, -committed)

    def offset_of(self, block_id: uint32_t) -> uint64_t:
        bits, extent = bits_of(block_id), floor_log2(number_of(block_id))
        start: uint64_t = self.header.classes[bits].extents[extent]
        return start * EXTENT_UNIT + (data_of(self, block_id) - self.extents[bits][extent])


@cython.cfunc
@cython.exceptval(check=False)
def count_resident(
    header: pointer[QueueHeader], block_id: uint32_t, change: int64_t
) -> cython.void:
    add64(address(header.resident), change)
    add64(address(header.classes[bits_of(block_id)].resident), change)


@cython.cfunc
@cython.exceptval(check=False)
def extent_size(bits: uint32_t, extent: uint32_t) -> uint64_t:
    return ((cast(uint64_t, 1) << bits) + sizeof(ItemBlock)) << extent


def map_part(fd: cython.int, offset: uint64_t, size: uint64_t) -> p_char:
    """Maps part of a file at an address that suits huge pages, or returns NULL."""
    room: p_char = map_shared(fd, size, False)
    access, flags = mman.PROT_READ | mman.PROT_WRITE, mman.MAP_SHARED | mman.MAP_FIXED
    if room == NULL or mman.mmap(room, size, access, flags, fd, offset) == mman.MAP_FAILED:
        return NULL
    return room


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def collapse(fd: cython.int, offset: uint64_t, data: p_char, length: uint64_t) -> bint:
    """Backs the range with the huge pages that fit into it. False if the kernel declines."""
    step: uint64_t = HUGE_PAGE
    skipped: uint64_t = -offset % step
    count: uint64_t = (length - min(skipped, length)) // step
    for index in range(count):
        if take_pages(fd, offset + skipped + index * step, 1):
            return False
    return not count or not mman.madvise(data + skipped, count * step, syscalls.MADV_COLLAPSE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_pages(fd: cython.int, offset: uint64_t, length: uint64_t) -> cython.void:
    mode = syscalls.FALLOC_FL_PUNCH_HOLE | syscalls.FALLOC_FL_KEEP_SIZE
    syscalls.fallocate(fd, mode, offset, length)


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_memory(needed: uint64_t, size: uint64_t) -> cython.int:
    try:
        return check_room(needed)
    except MemoryError as error:
        reraise_interrupt(error)
        left, where = headroom() or (0, "")
        raise shortage(size, f"{left} are left {where}") from None


@cython.cfunc
def shortage(size: uint64_t, reason: str) -> object:
    return MemoryError(f"cannot allocate {size} bytes of shared memory for a queue: {reason}")
