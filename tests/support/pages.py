"""Mappings at chosen addresses, which the mmap module cannot make."""

import ctypes
import mmap
import os

PAGE = mmap.PAGESIZE
PRIVATE, SHARED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
FIXED, FIXED_IF_FREE = 0x10, 0x100000
MOVE_TO, KEEP_SOURCE = 1 | 2, 4  # flags of mremap

# These calls give up the GIL, so they race with other threads as a C library's would.
_libc = ctypes.CDLL(None, use_errno=True)


def call(name, *words):
    function = _libc[name]
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    result = function(*map(ctypes.c_long, words))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def map_pages(length, flags=PRIVATE, at=0, fd=-1):
    return call("mmap", at, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)


def unmap(address, length):
    call("munmap", address, length)


def fill(address, length, value):
    ctypes.memset(address, value, length)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
