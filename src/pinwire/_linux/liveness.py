"""A page that tells peers, with one load, whether this process still lives.

A thread holds a robust mutex in it, and the kernel marks that mutex as soon as the process dies
or execs. A socket's end-of-file comes only after the process's memory is torn down, which takes
seconds for a large one, and never comes while another process holds a copy of the socket.
"""

import fcntl
import os

import cython
from cython import NULL, address, cast, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import store
from cython.cimports.pinwire._linux.liveness import LIFE_SIZE, LivenessPage
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._linux.syscalls import F_ADD_SEALS, hold_until_death
from cython.cimports.posix.mman import munmap

from pinwire._linux import memfd
from pinwire._util.interrupts import reraise_interrupt

F_SEAL_FUTURE_WRITE = 0x10

own_descriptor = -1
own = NULL


def prepare() -> cython.int:
    """Makes this process's page, in place of one that came from a parent."""
    global own, own_descriptor
    fork.close_tracked(own_descriptor)
    own_descriptor = -1
    own_descriptor = fork.close_on_fork(memfd.create("pinwire-life", LIFE_SIZE))
    own = cast(pointer[LivenessPage], map_sealed(own_descriptor, LIFE_SIZE, True))
    if own == NULL:
        raise OSError(errno.errno, f"cannot map {LIFE_SIZE} bytes of shared memory")
    own.nonce = int.from_bytes(os.urandom(8))
    own.home = cast(uint64_t, own)
    try:
        fcntl.fcntl(own_descriptor, F_ADD_SEALS, F_SEAL_FUTURE_WRITE)
    except OSError as error:
        reraise_interrupt(error)
        pass  # kernels before 5.1 lack this seal
    return 0


def hold() -> cython.void:
    """For a thread that runs until the process ends."""
    own.offset = max(hold_until_death(own.mutex), 0)
    store(address(own.held), 1)


def open_life(fd: cython.int) -> pointer[LivenessPage]:
    return cast(pointer[LivenessPage], map_sealed(fd, LIFE_SIZE, False))


def close_life(life: pointer[LivenessPage]) -> cython.void:
    if life != NULL:
        munmap(life, LIFE_SIZE)
