"""The stand-ins for the accelerators' libraries, and processes of their own to load them in.

A driver does not survive a fork, so the test runner's own process never loads one.
"""

import ctypes
import functools
import os
from contextlib import contextmanager
from pathlib import Path

from support.peers import Child

FOLDER = Path(__file__).parents[2] / "build" / "doubles"
SONAMES = {"cuda": "libcuda.so.1", "rocm": "libhsa-runtime64.so.1", "neuron": "libnrt.so.1"}
GDRCOPY = "libgdrapi.so.2"
loaded = []


class Double:
    """Once it is loaded, the loader gives it to whoever asks for its soname."""

    def __init__(self, kind, variant="", **switches):
        """`variant` is a folder with another build. A switch is the variable DOUBLE_<NAME>."""
        self.set(**switches)
        self.library = ctypes.CDLL(
            FOLDER / variant / (GDRCOPY if kind == "gdrcopy" else SONAMES[kind])
        )
        self.library.double_count.restype = ctypes.c_long
        self.library.double_failed.restype = ctypes.c_char_p
        loaded.append(self)

    def set(self, **switches):
        for name, value in switches.items():
            os.environ[f"DOUBLE_{name.upper()}"] = str(int(value))

    def count(self, name):
        return self.library.double_count(name.encode())

    def fail(self, call, status, nth=1):
        """With `call=None`, the nth call of any name fails."""
        self.library.double_fail(call and call.encode(), ctypes.c_long(nth), status)

    def failed(self):
        call = self.library.double_failed()
        return call and call.decode()


@contextmanager
def stalled():
    """Meanwhile, the work that is queued on a double's streams does not run."""
    os.environ["DOUBLE_STALL"] = "1"
    try:
        yield
    finally:
        os.environ["DOUBLE_STALL"] = "0"


def checked(function):
    """Fails if a double saw undefined behaviour."""

    @functools.wraps(function)
    def run(*args, **keywords):
        function(*args, **keywords)
        assert not any(double.count("violations") for double in loaded)

    return run


def isolated(test):
    """Runs a test in a forked child."""

    @functools.wraps(test)
    def run(*args, **keywords):
        child = Child(lambda: checked(test)(*args, **keywords))
        try:
            child.finish()
        finally:
            child.dispose()

    return run
