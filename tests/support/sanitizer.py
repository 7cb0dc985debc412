"""What differs when the suite runs under `make stress-sanitize`."""

import ctypes
import os

# An instrumented module cannot be imported without these, so a bare environment needs them too.
VARIABLES = {
    name: os.environ[name]
    for name in ("LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS", "PYTHONMALLOC")
    if name in os.environ
}
ACTIVE = "ASAN_OPTIONS" in VARIABLES
EMULATION = int(os.environ.get("TEST_SLOWDOWN", "1"))  # a guest sets it
SLOWDOWN = 4 if ACTIVE else EMULATION


def allocated_bytes():
    """Exact, where resident memory would count the freed blocks that ASan holds back."""
    count = ctypes.CDLL(None)["__sanitizer_get_current_allocated_bytes"]
    count.restype = ctypes.c_size_t
    return count()
