"""Validates users' timeouts, and turns them into deadlines."""

import math
import time
from datetime import timedelta
from typing import Any

from pinwire._util.interrupts import reraise_interrupt

Timeout = float | timedelta | None
FOREVER = 1e9  # seconds; a longer timeout counts as no timeout


def seconds_in(timeout: Timeout) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def to_seconds(timeout: Any) -> float:
    try:
        # `ldexp` converts to a float but, unlike `float()`, refuses a str.
        return math.ldexp(seconds_in(timeout), 0)  # type: ignore[arg-type]
    except TypeError as error:
        reraise_interrupt(error)
        kind = type(timeout).__name__
        raise TypeError(
            f"timeout must be a number of seconds, a timedelta or None; got {kind}"
        ) from None


def check_timeout(timeout: Any) -> float:
    """Validates a timeout that is not None, and returns it in seconds."""
    seconds = to_seconds(timeout)
    if not seconds >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None; got {seconds_in(timeout)}")
    return seconds


class Deadline:
    """One timeout, shared between the steps of a call."""

    def __init__(self, timeout: Timeout) -> None:
        seconds = math.inf if timeout is None else check_timeout(timeout)
        self._end = None if seconds > FOREVER else time.monotonic() + seconds

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)

    def at_most(self, seconds: float) -> float:
        left = self.left()
        return seconds if left is None else min(left, seconds)
