"""Hands one target to libFuzzer: `engine TARGET [-flag=value ...] [FILE to replay]`."""

import importlib
import sys
import tempfile
from pathlib import Path

import atheris

from stress.fuzz import prepare_process

prepare_process()
_, name, *flags = sys.argv
with atheris.instrument_imports(include=["pinwire"], enable_loader_override=False):
    import pinwire.memory  # noqa: F401
target = importlib.import_module(f"stress.fuzz.{name}")

with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(target.SEEDS):
        Path(corpus, str(number)).write_bytes(seed)
    replays = any(not flag.startswith("-") for flag in flags)
    atheris.Setup(
        [name, *flags] + [corpus] * (not replays), lambda data: target.feed(data) and None
    )
    atheris.Fuzz()
