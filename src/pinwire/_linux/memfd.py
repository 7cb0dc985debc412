"""Shared memory without a name, so that nothing outlives the processes that use it."""

import fcntl
import os

import cython
from cython import NULL, address, bint, cast, p_char, size_t
from cython.cimports.libc import errno
from cython.cimports.pinwire._linux.backing import _SC_PAGESIZE, HUGE_PAGE
from cython.cimports.pinwire._linux.calls import F_GET_SEALS, F_SEAL_SHRINK
from cython.cimports.posix import fcntl as c_fcntl
from cython.cimports.posix import mman
from cython.cimports.posix.stat import fstat, struct_stat
from cython.cimports.posix.unistd import sysconf


def create(name: str, size: int) -> int:
    """Returns the descriptor of `size` zeroed bytes that can neither shrink nor grow."""
    try:
        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError as error:
        text = f"cannot make {size} bytes of shared memory with memfd_create: {error.strerror}"
        raise OSError(error.errno, text) from None
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_sealed(fd: cython.int, size: size_t, writable: bint) -> p_char:
    """Maps the memory for this process alone, not its children. NULL, with errno, on failure."""
    status = cython.declare(struct_stat)
    # Memory that is too short, or that a peer can shrink, would be a SIGBUS later.
    seals = c_fcntl.fcntl(fd, F_GET_SEALS)
    sealed: bint = seals >= 0 and seals & F_SEAL_SHRINK != 0
    if not sealed or fstat(fd, address(status)) or cast(size_t, status.st_size) < size:
        errno.errno = errno.EPROTO
        return NULL
    memory = map_shared(fd, size, writable)
    if memory != NULL:
        mman.madvise(memory, size, mman.MADV_DONTFORK)
    return memory


def map_shared(fd: cython.int, size: size_t, writable: bint) -> p_char:
    """At an address that suits huge pages, if one fits. NULL, with errno, on failure."""
    slack: size_t = HUGE_PAGE if size >= HUGE_PAGE else 0
    size += -size % cast(size_t, sysconf(_SC_PAGESIZE))
    flags = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS
    room = cast(p_char, mman.mmap(NULL, size + slack, mman.PROT_NONE, flags, -1, 0))
    if room == mman.MAP_FAILED:
        return NULL
    before: size_t = -cast(size_t, room) % slack if slack else 0
    access = mman.PROT_READ | (mman.PROT_WRITE if writable else 0)
    flags = mman.MAP_SHARED | mman.MAP_FIXED
    if mman.mmap(room + before, size, access, flags, fd, 0) == mman.MAP_FAILED:
        error: cython.int = errno.errno
        mman.munmap(room, size + slack)
        errno.errno = error
        return NULL
    if before:
        mman.munmap(room, before)
    if slack:
        mman.munmap(room + before + size, slack - before)
    return room + before
