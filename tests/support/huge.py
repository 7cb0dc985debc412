"""Sparse messages around the 31-bit and 32-bit limits."""

import mmap

import numpy as np

from support.stage import MIB, status_bytes

SIZES = [2**31 - 1, 2**31 + 1, 2**32 + 1]


def markers(size):
    """Places, with a value for each: both ends, each boundary, and about every mebibyte."""
    edges = [edge + step for edge in (0, 2**31, 2**32, size) for step in (-2, -1, 0, 1)]
    places = np.union1d([edge for edge in edges if 0 <= edge < size], np.arange(0, size, MIB - 3))
    return places, ((places + size) % 251 + 1).astype(np.uint8)


def send_each(conn):
    start = status_bytes("VmHWM")
    for size in SIZES:
        # Untouched private pages read as zeros and take no memory.
        source = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        places, values = markers(size)
        source[places] = values
        conn.send(source)
    assert status_bytes("VmHWM") < start + 512 * MIB
