"""Errors for running out of descriptors that say what the limit is."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explain_descriptors(purpose: str, needed: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
            raise
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise OSError(
            error.errno,
            f"too many open files: {purpose} needs up to {needed} more descriptors and the limit "
            f"is {limit}; close unused connections or raise it with ulimit -n",
        ) from None
