"""The file that holds a queue, and the processes that are its members.

A member holds a lock on one byte of the file, through an open file description of its own. Only a
mapping keeps that description open, so the lock costs no descriptor, and the kernel drops it when
the process dies. Members' numbers are not reused.
"""

import errno as codes
import os

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import UINT32_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.pinwire._linux import fork, syscalls
from cython.cimports.pinwire._linux.atomics import add, load, replace
from cython.cimports.pinwire._linux.memfd import lock_byte, map_shared
from cython.cimports.pinwire._linux.pages import PAGE
from cython.cimports.pinwire._memory.host.arenas import take_pages
from cython.cimports.pinwire._queue.memory.header import (
    EXTENT_UNIT,
    FIRST_NODE,
    MAX_MEMBER,
    UNSEEN,
    Root,
)
from cython.cimports.pinwire._queue.memory.segment import ROOT_SIZE
from cython.cimports.posix import fcntl, mman
from cython.cimports.posix.unistd import close

from pinwire._queue.descriptor import OwnedDescriptor
from pinwire._util.fd_limit import explain_file_size


@cython.final
@cython.no_gc
@cython.cclass
class Segment:
    """Maps the root of a queue's file, or of a new one."""

    def __cinit__(self, descriptor: object = None) -> None:
        self.descriptor = descriptor or create_file()
        self.fd, self.generation = self.descriptor.fd, -1
        self.root = cast(pointer[Root], map_shared(self.fd, ROOT_SIZE, True))
        if self.root == NULL:
            raise MemoryError(f"cannot map {ROOT_SIZE} bytes of shared memory for a queue")
        if descriptor is None:
            self.root.units = 1
            for side in range(2):
                self.root.headers[side].head = self.root.headers[side].tail = FIRST_NODE

    def __reduce__(self) -> tuple:
        return Segment, (self.descriptor,)

    def __dealloc__(self) -> None:
        if self.membership != NULL and self.generation == fork.generation:
            mman.munmap(self.membership, PAGE)
        if self.root != NULL:
            mman.munmap(self.root, ROOT_SIZE)

    def new_member(self) -> uint32_t:
        return add(address(self.root.members), 1) % MAX_MEMBER + 1

    def join(self, member: uint32_t) -> cython.void:
        """Makes this process that member. It must own no block yet."""
        self.generation, self.member, self.membership = fork.generation, member, NULL
        fd = self.open_as(member)
        if fd >= 0:
            page = mman.mmap(NULL, PAGE, mman.PROT_NONE, mman.MAP_SHARED, fd, 0)
            close(fd)
            if page != mman.MAP_FAILED:
                mman.madvise(page, PAGE, mman.MADV_DONTFORK)
                self.membership = page
        if self.membership == NULL:
            self.member |= UNSEEN

    def open_as(self, member: uint32_t) -> cython.int:
        """Returns a new descriptor of the file that holds the member's lock, or -1."""
        path = cython.declare(cython.char[32])
        snprintf(path, sizeof(path), b"/proc/self/fd/%d", self.fd)
        fd = fcntl.open(path, fcntl.O_RDWR | syscalls.O_CLOEXEC)
        if fd >= 0 and lock_byte(fd, syscalls.F_OFD_SETLK, fcntl.F_RDLCK, member) < 0:
            close(fd)
            return -1
        return fd

    def has_left(self, member: uint32_t) -> bint:
        return not member & UNSEEN and member != self.member and is_unlocked(self.fd, member)

    def extend(self, size: uint64_t) -> uint32_t:
        """Adds `size` bytes without pages to the file, and returns their offset in units."""
        units: uint64_t = (size + EXTENT_UNIT - 1) // EXTENT_UNIT
        while True:
            start = load(address(self.root.units))
            if start + units > UINT32_MAX:
                raise MemoryError(f"a queue's file cannot grow by another {size} bytes")
            length: uint64_t = (start + units) * EXTENT_UNIT
            try:
                with explain_file_size(length):
                    os.ftruncate(self.fd, length)
            except PermissionError as error:
                if error.errno != codes.EPERM:  # the seal: another process has made it longer
                    raise
            if replace(address(self.root.units), start, start + units) == start:
                return start


@cython.cfunc
def create_file() -> object:
    fd = syscalls.memfd_create(b"pinwire-queue", syscalls.MFD_CLOEXEC | syscalls.MFD_ALLOW_SEALING)
    if fd < 0:
        code: cython.int = errno.errno
        raise OSError(code, f"cannot make a queue with memfd_create: {os.strerror(code)}")
    descriptor = OwnedDescriptor(fd)
    code = take_pages(fd, 0, ROOT_SIZE)
    if not code and fcntl.fcntl(fd, syscalls.F_ADD_SEALS, syscalls.F_SEAL_SHRINK):
        code = errno.errno
    if code:
        with explain_file_size(ROOT_SIZE):
            raise OSError(code, f"cannot make shared memory for a queue: {os.strerror(code)}")
    return descriptor


def is_unlocked(fd: cython.int, byte: int64_t) -> bint:
    """True if no other open file description has a lock on that byte of the file."""
    return lock_byte(fd, syscalls.F_OFD_GETLK, fcntl.F_WRLCK, byte) == fcntl.F_UNLCK
