"""Known bytes, and the memory that a process holds. None of this makes a large temporary."""

import os
import re
from pathlib import Path

import numpy as np

_WORDS = np.arange(8192, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _pieces(array, seed, first=0):
    words = array.reshape(-1).view(np.uint64)
    for start in range(0, len(words), len(_WORDS)):
        piece = words[start : start + len(_WORDS)]
        yield piece, _WORDS[: len(piece)] + np.uint64((seed << 32) + first + start)


def fill(array, seed):
    """Every 8 bytes depend on their place and on `seed`."""
    for piece, wanted in _pieces(array, seed):
        piece[:] = wanted
    return array


def check(array, seed):
    expect(all((piece == wanted).all() for piece, wanted in _pieces(array, seed)))


def check_rows(array, order, seed):
    """That `array[order]` is what `fill` makes. A row's size divides 64 KiB."""
    batch = 16 * _WORDS.nbytes // array[0].nbytes
    for start in range(0, len(order), batch):
        pieces = _pieces(array[order[start : start + batch]], seed, start * array[0].nbytes // 8)
        expect(all((piece == wanted).all() for piece, wanted in pieces))


def expect(right):
    if not right:
        raise AssertionError("the wrong bytes arrived")


def filled(size, seed):
    return fill(np.empty(size, np.uint8), seed)


def _bytes_of(file, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self", file).read_text())[1])


def memory():
    """Shared pages are split among their users, so the figures of two processes add up."""
    return _bytes_of("smaps_rollup", "Pss")


def holdings():
    return {
        "bytes": _bytes_of("smaps_rollup", "Rss"),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


class Peak:
    """How far resident memory has ever risen above its level at the start."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
        self._start = _bytes_of("status", "VmRSS")

    def extra(self):
        return max(_bytes_of("status", "VmHWM") - self._start, 0)
