"""Waits for a GPU's event by polling, since the drivers' own waits have no timeout."""

import time
from collections.abc import Callable

_SPIN, _MAX_NAP = 1e-4, 1e-3  # seconds


def poll(has_ended: Callable[[], bool], timeout: float | None) -> bool:
    """Polls until `has_ended`, or returns False at the timeout. It spins, and then backs off."""
    start = time.monotonic()
    while not has_ended():
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return False
        if waited > _SPIN:
            time.sleep(min(waited / 8, _MAX_NAP))
    return True
