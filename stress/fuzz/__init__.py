"""Fuzzing of pinwire's parsers.

A target is a module with `SEEDS`, which are well-formed inputs, and `feed(data)`. That returns a
word for what came of the input, and raises only if pinwire did something that it must not.
"""

import logging
import sys

from support import missing_calls

TARGETS = ("handshake", "frames", "stream", "structures", "keys", "settings")


def prepare_process():
    # A damaged table may name these, and importing one would look like a hang.
    sys.modules["jax"] = sys.modules["torch"] = None
    logging.disable()
    missing_calls.fill_in()
