"""One memfd for the ranks of a host, and in it a segment for each of their groups.

A group that is split or shrunk from another takes a new range of the same file. So no descriptor
has to be passed for it, and a rank that dies meanwhile holds up nobody.
"""

import fcntl
import os

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, size_t, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork, liveness, syscalls
from cython.cimports.pinwire._linux.atomics import add, load, store
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._linux.syscalls import pthread_join, start_joinable
from cython.cimports.pinwire._memory.host.arenas import take_pages
from cython.cimports.pinwire._transport.shm.group_segment import (
    PAGE,
    SLOT_SIZE,
    UNIT,
    RankProcess,
    SegmentHeader,
    process_of,
)
from cython.cimports.posix import mman

SLOT_BYTES = cast(cython.int, SLOT_SIZE)
FIRST_OFFSET = cast(cython.int, UNIT)  # the first range that is reserved follows the table


def create_file(size: int) -> int:
    """Returns the descriptor of a file for a job of `size` ranks. It can grow, but not shrink."""
    flags = syscalls.MFD_CLOEXEC | syscalls.MFD_ALLOW_SEALING
    fd: cython.int = syscalls.memfd_create(b"pinwire-group", flags)
    if fd < 0:
        raise shortage(errno.errno, PAGE)
    try:
        os.ftruncate(fd, PAGE + size * sizeof(RankProcess))
        fcntl.fcntl(fd, syscalls.F_ADD_SEALS, syscalls.F_SEAL_SHRINK)
    except BaseException:
        os.close(fd)
        raise
    return fd


@cython.final
@cython.cclass
class HostFile:
    """The file, with this process's entry in its table. It keeps a copy of the descriptor."""

    def __cinit__(self) -> None:
        self.fd, self.generation = -1, fork.generation

    def __init__(self, fd: cython.int, rank: cython.int, size: cython.int) -> None:
        self.fd = os.dup(fd)
        fork.close_on_fork(self.fd)
        self.size, self.table_size = size, PAGE + size * sizeof(RankProcess)
        self.table = map_sealed(self.fd, self.table_size, True)
        if self.table == NULL:
            raise shortage(errno.errno, self.table_size)
        self.own = process_of(self, rank)
        self.own.pid = os.getpid()
        liveness.set_nonce(address(self.own.life), address(self.nonce))
        error = start_joinable(address(self.thread), hold, cast(p_void, self), b"pinwire-alive")
        if error:
            raise OSError(error, f"cannot start a group's thread: {os.strerror(error)}")
        self.has_thread = True
        with cython.nogil:
            while not load(address(self.stop)):
                syscalls.futex_wait(address(self.stop), 0, 1_000_000_000)

    def reserve(self, ranks: cython.int) -> int:
        """Returns the offset of a range that no other group has, for that many ranks."""
        end: uint64_t = add(cast(pointer[uint32_t], self.table), ranks)
        return (cast(uint32_t, end - ranks) + cast(uint64_t, 1)) * UNIT

    def is_dead(self, rank: cython.int) -> bool:
        """Whether that rank of this host has died, or has closed the last of its groups."""
        if self.table == NULL or not 0 <= rank < self.size:
            return False
        return liveness.has_ended(address(process_of(self, rank).life))

    def __dealloc__(self) -> None:
        if self.generation == fork.generation:
            if self.has_thread:
                store(address(self.stop), 2)
                syscalls.futex_wake(address(self.stop))
                pthread_join(self.thread, NULL)
            if self.table != NULL:
                mman.munmap(self.table, self.table_size)
        fork.close_tracked(self.fd)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def hold(argument: p_void) -> p_void:
    """Holds the robust mutex, and ends without unlocking it.

    Unlocking would follow pointers that lie in the mutex, where a peer may have changed them.
    """
    own: pointer[RankProcess] = cast(HostFile, argument).own
    stop: pointer[uint32_t] = address(cast(HostFile, argument).stop)
    liveness.hold(address(own.life))
    store(stop, 1)
    syscalls.futex_wake(stop)
    while load(stop) == 1:
        syscalls.futex_wait(stop, 1, 3600 * cast(int64_t, 1_000_000_000))
    return NULL


@cython.final
@cython.no_gc_clear
@cython.cclass
class GroupSegment:
    """The mapping of one group's range: a header, and a slot for each of its ranks on this host."""

    def __init__(
        self, file: HostFile, offset: int64_t, index: cython.int, count: cython.int
    ) -> None:
        self.file, self.offset = file, offset
        self.length = PAGE + cast(size_t, count) * SLOT_SIZE
        # Each rank allocates its own slot. The last byte makes the file long enough for all.
        error = take_pages(file.fd, offset + self.length - 1, 1)
        error = error or take_pages(file.fd, offset + PAGE + index * SLOT_SIZE, SLOT_SIZE)
        if error:
            raise shortage(error, SLOT_SIZE)
        access = mman.PROT_READ | mman.PROT_WRITE
        memory = mman.mmap(NULL, self.length, access, mman.MAP_SHARED, file.fd, offset)
        if memory == mman.MAP_FAILED:
            raise shortage(errno.errno, self.length)
        mman.madvise(memory, self.length, mman.MADV_DONTFORK)
        self.header = cast(pointer[SegmentHeader], memory)

    def free_pages(self) -> None:
        """Gives the memory back. Only the last rank to close the group may call it."""
        mode = syscalls.FALLOC_FL_PUNCH_HOLE | syscalls.FALLOC_FL_KEEP_SIZE
        syscalls.fallocate(self.file.fd, mode, self.offset, self.length)

    def __dealloc__(self) -> None:
        if self.header != NULL and self.file.generation == fork.generation:
            mman.munmap(cast(p_char, self.header), self.length)


@cython.cfunc
def shortage(code: cython.int, size: size_t) -> object:
    text = f"cannot make {size} bytes of shared memory for a group: {os.strerror(code)}"
    if code == errno.ENOMEM or code == errno.ENOSPC:
        return MemoryError(text)
    return OSError(code, text + "; raise `ulimit -f`" * (code == errno.EFBIG))
