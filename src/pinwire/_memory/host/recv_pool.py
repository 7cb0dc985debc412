"""Allocates private host memory for received arrays, without the GIL.

Large blocks are recycled, since faulting in fresh pages costs several times the copy into them.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memmove
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._linux.pages import HUGE_PAGE
from cython.cimports.pinwire._linux.syscalls import now, pthread_atfork
from cython.cimports.pinwire._memory.host.recv_pool import (
    ALIGNMENT,
    MAX_IDLE,
    MAX_IDLE_BYTES,
    MIN_MAPPED_SIZE,
    Block,
)
from cython.cimports.posix import mman

guard = cython.declare(Mutex)
idle = cython.declare(pointer[Block][MAX_IDLE])  # oldest first
idle_count = cython.declare(cython.int, 0)
idle_bytes = cython.declare(size_t, 0)
recycling = cython.declare(bint, False)


@cython.final
@cython.cclass
class Owner:
    """Holds a block for as long as an array uses it."""

    def __getbuffer__(self, view: pointer[cython.Py_buffer], flags: cython.int) -> None:
        PyBuffer_FillInfo(view, self, self.block.data, self.size, False, flags)

    def __dealloc__(self) -> None:
        release(self.block)


def allocate(size: size_t) -> pointer[Block]:
    """NULL if there is no memory."""
    if size >= MIN_MAPPED_SIZE:
        block = take_idle(size)
        if block == NULL:
            block = map_block(size)
        if block == NULL:
            trim(0, 0)
            block = map_block(size)
        return block
    block = cast(pointer[Block], malloc(sizeof(Block) + ALIGNMENT + size))
    if block != NULL:
        block.data = cast(p_char, block + 1)
        block.data += -cast(size_t, block.data) % ALIGNMENT
        block.mapped = 0
    return block


def release(block: pointer[Block]) -> cython.void:
    global idle_count, idle_bytes
    if block == NULL or not block.mapped:
        free(block)
        return
    # This block is kept whatever its size, so that a loop over huge messages can reuse it.
    trim(0, MAX_IDLE_BYTES - min(block.mapped, MAX_IDLE_BYTES))
    block.idle_since = now()
    lock(address(guard))
    if recycling:
        oldest = remove_idle(0) if idle_count == MAX_IDLE else NULL
        idle[idle_count] = block
        idle_count += 1
        idle_bytes += block.mapped
        block = oldest
    unlock(address(guard))
    unmap_block(block)


def discard_pages(block: pointer[Block], start: size_t, end: size_t) -> cython.void:
    """Gives part of a block back to the kernel. Both ends are multiples of the page size."""
    if block.mapped:
        mman.madvise(block.data + start, end - start, mman.MADV_DONTNEED)


def set_recycling(on: bint) -> cython.void:
    global recycling
    recycling = on
    if not on:
        trim(0, 0)


def trim(idle_before: int64_t, keep_bytes: size_t) -> cython.void:
    """Frees blocks idle since before `idle_before`, and the oldest in excess of `keep_bytes`."""
    while True:
        lock(address(guard))
        block: pointer[Block] = NULL
        if idle_count and (idle_bytes > keep_bytes or idle[0].idle_since < idle_before):
            block = remove_idle(0)
        unlock(address(guard))
        if block == NULL:
            return
        unmap_block(block)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def take_idle(size: size_t) -> pointer[Block]:
    block: pointer[Block] = NULL
    lock(address(guard))
    for index in range(idle_count - 1, -1, -1):  # the newest is the likeliest to be in cache
        if size <= idle[index].mapped <= size + size // 2:
            block = remove_idle(index)
            break
    unlock(address(guard))
    return block


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def remove_idle(index: cython.int) -> pointer[Block]:
    global idle_count, idle_bytes
    block = idle[index]
    idle_count -= 1
    idle_bytes -= block.mapped
    memmove(idle + index, idle + index + 1, (idle_count - index) * sizeof(pointer[Block]))
    return block


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def map_block(size: size_t) -> pointer[Block]:
    # Sizes are rounded up by at most an eighth, so that similar messages share blocks. Recent
    # kernels align a mapping for huge pages if its size is a multiple of the huge page size.
    step: size_t = 64 << 10
    while step < HUGE_PAGE and step * 16 <= size:
        step *= 2
    size += -size % step
    block = cast(pointer[Block], malloc(sizeof(Block)))
    if block == NULL:
        return NULL
    access = mman.PROT_READ | mman.PROT_WRITE
    data = mman.mmap(NULL, size, access, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
    if data == mman.MAP_FAILED:
        free(block)
        return NULL
    if size >= HUGE_PAGE:
        mman.madvise(data, size, mman.MADV_HUGEPAGE)
    block.data = cast(p_char, data)
    block.mapped = size
    return block


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unmap_block(block: pointer[Block]) -> cython.void:
    if block != NULL:
        mman.munmap(block.data, block.mapped)
        free(block)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    guard.state = guard.waiters = 0
    set_recycling(False)


pthread_atfork(before_fork, in_parent, in_child)
