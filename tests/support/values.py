"""Sends values within one process, compares them strictly, and runs scripts."""

import struct
import subprocess
import sys
import textwrap

import numpy as np

from support.peers import PATIENCE


def carry(ends, value):
    """What arrives at the second of two ends."""
    sending = ends[0].isend(value)
    arrived = ends[1].recv(timeout=PATIENCE)
    sending.wait(PATIENCE)
    return arrived


def fill(ends, value, target, **keywords):
    """The sender must succeed even where the receive raises."""
    sending = ends[0].isend(value)
    try:
        return ends[1].recv_into(target, timeout=PATIENCE, **keywords)
    finally:
        sending.wait(PATIENCE)


def exactly(value):
    """A form that is equal only for the same types, order, dtypes, shapes and bits."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.names:  # the padding between fields means nothing
            content = [exactly(value[name]) for name in value.dtype.names]
        elif value.dtype.char in "gG" and isinstance(value, np.generic):
            content = repr(value)  # NumPy leaves the padding of such a scalar uninitialised
        else:
            content = value.tobytes()
        return type(value), value.dtype, value.shape, content
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def run_script(code, *arguments):
    """Runs code that asserts for itself, in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
