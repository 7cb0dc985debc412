"""Reads a user's timeout for compiled code. Plain Python has `deadline.py`."""

import cython
from cython.cimports.libc.stdint import INT64_MAX, int64_t

from pinwire._util import deadline

FOREVER = cython.declare(cython.double, deadline.FOREVER)


def read_span(timeout: object) -> int64_t:
    """Returns nanoseconds, or INT64_MAX for no limit."""
    if timeout is None:
        return INT64_MAX
    seconds: cython.double = timeout if type(timeout) is float or type(timeout) is int else -1
    if not seconds >= 0:
        seconds = deadline.check_timeout(timeout)
    return INT64_MAX if seconds > FOREVER else cython.cast(int64_t, seconds * 1e9)
