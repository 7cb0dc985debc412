"""What differs when the suite runs under `make stress-sanitize`."""

import os

# An instrumented module cannot be imported without these, so a bare environment needs them too.
VARIABLES = {
    name: os.environ[name]
    for name in ("LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS", "PYTHONMALLOC")
    if name in os.environ
}
ACTIVE = "ASAN_OPTIONS" in VARIABLES
