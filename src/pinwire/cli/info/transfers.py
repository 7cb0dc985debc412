"""Checks of what pinwire cannot work without."""

import mmap
import os
import uuid

import numpy as np
from numpy.typing import NDArray

import pinwire
from pinwire._linux import memfd
from pinwire.cli.children import Child, ChildError, in_child
from pinwire.cli.info.finding import Finding

TIMEOUT = 10.0
LARGE = 1 << 20


def sample(nbytes: int) -> NDArray[np.uint8]:
    """Returns random bytes that are the same in every process."""
    return np.random.default_rng(nbytes).integers(256, size=nbytes, dtype=np.uint8)


def verify(array: NDArray[np.uint8]) -> None:
    if not np.array_equal(array, sample(array.nbytes)):
        raise ChildError("wrong bytes arrived")


def shared_memory() -> Finding:
    try:
        in_child(_share)
    except (ChildError, OSError) as error:
        return Finding("a sealed memfd cannot be shared with another process").failed(
            str(error),
            "Allow memfd_create, fcntl, mmap and clone in the sandbox's seccomp profile, and "
            "check ulimit -n, -f and -u.",
        )
    return Finding("a sealed memfd is shared with another process")


def _share() -> None:
    fd = memfd.create("pinwire-info", LARGE)
    with mmap.mmap(fd, LARGE) as memory:
        in_child(memory.write, sample(LARGE).data)
        verify(np.frombuffer(memory[:], np.uint8))
    os.close(fd)


def round_trip() -> Finding:
    """Sends arrays to a child and back, with the options that a program started here would have."""
    try:
        paths = in_child(_connect_and_send)
    except (ChildError, OSError) as error:
        return Finding("arrays do not reach another process").failed(
            str(error),
            "Unset any PINWIRE_* variable that asks for what is missing, and mend shared memory "
            "if it failed. A sandbox must allow Unix sockets, eventfd and threads.",
        )
    summary = "8 B ({small}) and 1 MiB ({large}) came back from another process"
    return Finding(summary.format(**paths), {"paths": paths})


def _connect_and_send() -> dict[str, str]:
    address, paths = f"shm://info-{uuid.uuid4().hex}", {}
    with Child(_echo, address), pinwire.connect(address, timeout=TIMEOUT) as conn:
        for name, nbytes in ("small", 8), ("large", LARGE):
            back = np.zeros(nbytes, np.uint8)
            conn.send(sample(nbytes), timeout=TIMEOUT)
            paths[name] = conn.recv_into(back, timeout=TIMEOUT).path
            verify(back)
    return paths


def _echo(address: str) -> None:
    with pinwire.listen(address) as listener, listener.accept(TIMEOUT) as conn:
        for message in conn:
            conn.send(message)
