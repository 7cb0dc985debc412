"""Props for tests that need two processes to be at a known point, without using pinwire."""

import ctypes
import mmap
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from support import sanitizer
from support.peers import eventually

MIB = 1 << 20


def shared(count, dtype=np.uint8):
    """Zeros that children forked later share with this process."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


class Flag:
    """An event across forks that, having no lock, survives SIGKILL and SIGSTOP."""

    def __init__(self):
        self._time = shared(1, np.float64)

    def set(self):
        self._time[0] = time.monotonic()

    def is_set(self):
        return bool(self._time[0])

    def wait(self):
        """Returns when it was set."""
        assert eventually(self.is_set)
        return float(self._time[0])


def pattern(size, seed=0):
    """Bytes that are never 0, and whose period divides no page or chunk."""
    period = np.random.default_rng(seed).integers(1, 256, min(size, 65_521), np.uint8)
    return np.resize(period, size)


def same(first, second):
    return first.shape == second.shape and np.array_equal(first, second)


def linger(*_):
    """For a child that only waits to be killed."""
    time.sleep(600)


def hold_gil(fd):
    """Blocks until `fd` has a byte, and lets no other Python code run meanwhile."""
    assert ctypes.PyDLL(None).read(fd, ctypes.create_string_buffer(1), 1) == 1


def private_bytes():
    """This process's own memory, for finding leaks."""
    return sanitizer.allocated_bytes() if sanitizer.ACTIVE else status_bytes("RssAnon")


def allocated_bytes():
    """For leaks beside libfabric, whose buffers become resident only as they come into use."""
    if sanitizer.ACTIVE:
        return sanitizer.allocated_bytes()

    class Totals(ctypes.Structure):
        _fields_ = [("words", ctypes.c_size_t * 10)]

    totals = ctypes.CDLL(None).mallinfo2
    totals.restype = Totals
    words = totals().words
    mapped, in_heap = words[4], words[7]
    return mapped + in_heap + 32 * sys.getallocatedblocks()


def status_bytes(field, pid="self"):
    """A size from /proc/PID/status, such as VmRSS."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field + ":"))


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "S"


@contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds
