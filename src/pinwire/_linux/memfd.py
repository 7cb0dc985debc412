"""Creates and maps memfds, which have no name and so cannot outlive the processes that use them."""

import fcntl
import os

import cython
from cython import NULL, address, bint, cast, p_char, size_t, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdio import SEEK_SET
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.pages import HUGE_PAGE
from cython.cimports.pinwire._linux.syscalls import F_GET_SEALS, F_SEAL_SHRINK
from cython.cimports.posix import fcntl as c_fcntl
from cython.cimports.posix import mman
from cython.cimports.posix.stat import fstat, struct_stat

from pinwire._util.fd_limit import explain_file_size


def create(name: str, size: int) -> int:
    """Returns the descriptor of `size` zeroed bytes that can neither shrink nor grow."""
    # Some builds of Python have neither os.memfd_create nor its flags.
    encoded: bytes = name.encode()
    fd: cython.int = syscalls.memfd_create(
        encoded, syscalls.MFD_CLOEXEC | syscalls.MFD_ALLOW_SEALING
    )
    if fd < 0:
        code: cython.int = errno.errno
        text = f"cannot make {size} bytes of shared memory with memfd_create: {os.strerror(code)}"
        raise OSError(code, text)
    try:
        with explain_file_size(size):
            os.ftruncate(fd, size)
        fcntl.fcntl(fd, syscalls.F_ADD_SEALS, syscalls.F_SEAL_SHRINK | syscalls.F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_sealed(fd: cython.int, size: size_t, writable: bint) -> p_char:
    """Maps a sealed memfd, which forked children do not inherit. Sets errno if it returns NULL."""
    status = cython.declare(struct_stat)
    # A file that is too short, or that a peer can shrink, would cause a SIGBUS later.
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
    """Maps a file, aligned for huge pages if possible. Sets errno if it returns NULL."""
    # The address is only a hint. A failed MAP_FIXED can leave a hole in the reservation under it,
    # and unmapping the reservation would then destroy whatever another thread has mapped there.
    hint: p_char = find_aligned_room(size) if size >= HUGE_PAGE else NULL
    access = mman.PROT_READ | (mman.PROT_WRITE if writable else 0)
    memory = mman.mmap(hint, size, access, mman.MAP_SHARED, fd, 0)
    return NULL if memory == mman.MAP_FAILED else cast(p_char, memory)


def lock_byte(fd: cython.int, command: cython.int, kind: cython.short, byte: int64_t) -> cython.int:
    """Sets or tests a lock on one byte. Returns the lock type that fcntl reports, or -1."""
    request = cython.declare(c_fcntl.flock)
    memset(address(request), 0, sizeof(request))
    request.l_type, request.l_whence, request.l_start, request.l_len = kind, SEEK_SET, byte, 1
    return -1 if c_fcntl.fcntl(fd, command, address(request)) else request.l_type


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_aligned_room(size: size_t) -> p_char:
    """Returns a huge-page-aligned address at which `size` bytes were free just now, or NULL."""
    step: size_t = HUGE_PAGE
    flags = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS
    room = cast(p_char, mman.mmap(NULL, size + step, mman.PROT_NONE, flags, -1, 0))
    if room == mman.MAP_FAILED:
        return NULL
    mman.munmap(room, size + step)
    return room + -cast(size_t, room) % step
