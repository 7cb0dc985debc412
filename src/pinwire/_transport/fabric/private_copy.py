"""Copies a shared library, so that the dynamic loader gives the copy global variables of its own.

libfabric reads its settings once for the whole process. pinwire needs its cache of registrations
off, since that cache patches `munmap` and lets the peer write to all that it holds. An MPI in the
same process wants it on. So pinwire starts a copy, and leaves the original to the others.

librdmacm keeps each card open for the life of the process, and the kernel refuses those descriptors
to a forked child. A child that loads new copies opens the cards for itself.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pinwire._linux import memfd
from pinwire.errors import UnavailableError

RDMACM = b"librdmacm.so.1\0"

_PT_DYNAMIC, _DT_SONAME, _DT_SYMBOLIC = 2, 14, 16
_HEADER = struct.Struct("32xQ14xHH")  # the offset, size and number of the program headers
_SEGMENT = struct.Struct("I4xQ16xQ")  # its type, offset and size
_ENTRY = struct.Struct("qQ")  # of the dynamic section: a tag and a value

_numbers = itertools.count(1)


@contextmanager
def paths(libfabric: str, librdmacm: str | None) -> Iterator[list[str]]:
    """Gives the paths of the copies, in the order in which to load them.

    The originals must be loaded already, so that the loader has found what they depend on.
    """
    descriptors: list[int] = []
    try:
        images = [_prefer_own_symbols(bytearray(Path(libfabric).read_bytes()))]
        if librdmacm is not None:
            # The new name is as long as the old, so nothing else in the files moves.
            name = b"librdmacm%05d\0" % next(_numbers)
            images = [bytearray(Path(librdmacm).read_bytes()), *images]
            images = [image.replace(RDMACM, name) for image in images]
        for image in images:
            descriptors.append(memfd.create("pinwire-libfabric", len(image)))
            with open(descriptors[-1], "wb", closefd=False) as file:
                file.write(image)
        # The loader returns the library that it has if it has seen a path before, so each differs.
        folder = f"/proc/{os.readlink('/proc/self')}/fd/" + "./" * next(_numbers)
        yield [f"{folder}{fd}" for fd in descriptors]
    except OSError as error:
        raise UnavailableError(f"libfabric cannot be copied into memory: {error}") from None
    finally:
        for fd in descriptors:
            os.close(fd)


def _prefer_own_symbols(image: bytearray) -> bytearray:
    """Replaces the library's name with DT_SYMBOLIC.

    So nobody who asks for the library by name gets the copy, and the copy calls its own functions
    even if the original was loaded with RTLD_GLOBAL.
    """
    table, size, count = _HEADER.unpack_from(image)
    for number in range(count):
        kind, start, length = _SEGMENT.unpack_from(image, table + number * size)
        if kind == _PT_DYNAMIC:
            for offset in range(start, start + length, _ENTRY.size):
                if _ENTRY.unpack_from(image, offset)[0] == _DT_SONAME:
                    _ENTRY.pack_into(image, offset, _DT_SYMBOLIC, 0)
    return image
