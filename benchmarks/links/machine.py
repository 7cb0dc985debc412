"""The machine's limits: machine.c, compiled on the spot."""

import ctypes
import mmap
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.harness.checks import check, expect, filled
from benchmarks.links.base import Link


class Machine(Link):
    def open(self):
        library, page = self.path("machine"), Path(self.path("page"))
        if self.first:
            compiler = shlex.split(os.environ.get("CC", "cc"))
            source = Path(__file__).with_suffix(".c")
            subprocess.run(
                [*compiler, "-O2", "-shared", "-fPIC", source, "-o", library], check=True
            )
            page.write_bytes(bytes(mmap.PAGESIZE))
        self.barrier()
        self.words = np.memmap(page, np.uint64)
        self.c = ctypes.CDLL(library)
        self.c.bounce.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64
        self.c.copy.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64


def cache_line(link, count):
    link.barrier()
    link.words[0] = 0
    figures = link.timed(lambda: link.c.bounce(link.words.ctypes.data, link.rank, count), 2 * count)
    expect(link.words[0] == 2 * count)
    return figures


def memcpy(link, count, size):
    """On one core, while the other process sleeps."""
    if not link.first:
        return link.timed(lambda: None, count)
    source, target = filled(size, 1), filled(size, 2)
    addresses = target.ctypes.data, source.ctypes.data
    figures = link.timed(lambda: link.c.copy(*addresses, size, count), count)
    check(target, 1)
    return figures
