"""Rewrites errors from hitting a resource limit, so that they name the limit and the remedy."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager


def too_many_files(purpose: str, needed: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"too many open files: {purpose} needs up to {needed} more descriptors and the limit "
        f"is {limit}; close unused connections or raise it with ulimit -n"
    )


@contextmanager
def explain_descriptors(purpose: str, needed: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
            raise
        raise OSError(error.errno, too_many_files(purpose, needed)) from None


@contextmanager
def explain_file_size(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        raise OSError(
            error.errno,
            f"cannot make {size} bytes of shared memory: Linux counts it as a file, and the limit "
            f"on a file's size (RLIMIT_FSIZE) is {limit} bytes; raise it with ulimit -f",
        ) from None
