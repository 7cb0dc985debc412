"""What the kernel says is locked, and mappings that a test can change under a pin."""

import ctypes
import errno
import mmap
import os
import resource

import numpy as np

PAGE = mmap.PAGESIZE
_MAP_FIXED, _MS_INVALIDATE = 0x10, 2
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def is_locked(address):
    """msync refuses to invalidate a locked page."""
    failed = _libc.msync(address - address % PAGE, PAGE, _MS_INVALIDATE)
    return bool(failed) and ctypes.get_errno() == errno.EBUSY


class Pages:
    def __init__(self, count):
        self.count = count
        self._map = mmap.mmap(-1, count * PAGE, flags=mmap.MAP_PRIVATE)
        self.array = np.frombuffer(self._map, np.uint8)
        self.address = self.array.ctypes.data

    def part(self, first, last):
        return self.array[first * PAGE : last * PAGE]

    def span(self, first, last):
        return self.address + first * PAGE, (last - first) * PAGE

    def locked(self):
        return [page for page in range(self.count) if is_locked(self.address + page * PAGE)]

    def remap(self, first, last, rights=mmap.PROT_READ | mmap.PROT_WRITE):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        assert _libc.mmap(*self.span(first, last), rights, flags, -1, 0) == self.span(first, 0)[0]

    def unmap(self, first, last):
        """Only in a child: something else may take the hole, and would be unmapped with us."""
        assert _libc.munmap(*self.span(first, last)) == 0


def limit_locking(nbytes):
    """For good, so only in a child. Root has no limit, and becomes another user."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
    if os.geteuid() == 0:
        os.setuid(65534)
