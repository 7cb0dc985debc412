"""Hands one target to libFuzzer: `engine TARGET [-flag=value ...] [FILE to replay]`."""

import importlib
import sys
import tempfile
from pathlib import Path

import atheris

from stress import ROOT
from stress.fuzz import prepare_process

# The compiled modules have their counters already. Instrumenting Python is slow, so only these.
PARSERS = {"address", "hosts", "handshake", "meeting", "negotiation", "_options", "_faults"}
PARSERS |= {"window_keys", "region_keys", "dtypes", "extras"}
OTHERS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in (ROOT / "src").rglob("*.py")
    if path.stem not in PARSERS
]

prepare_process()
_, name, *flags = sys.argv
with atheris.instrument_imports(["pinwire"], OTHERS, enable_loader_override=False):
    import pinwire.memory  # noqa: F401
target = importlib.import_module(f"stress.fuzz.{name}")

with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(target.SEEDS):
        Path(corpus, str(number)).write_bytes(seed)
    replays = any(not flag.startswith("-") for flag in flags)
    atheris.Setup([name, *flags] + [corpus] * (not replays), target.feed)
    atheris.Fuzz()
