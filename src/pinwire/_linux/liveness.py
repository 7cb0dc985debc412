"""The liveness page: shared memory that tells peers, in one load, whether this process is alive.

A thread holds a robust mutex in the page, and the kernel marks that mutex as soon as the process
dies or execs. A socket would not do: its end-of-file comes only after the process's memory is torn
down, which takes seconds for a large process, and never comes while another process holds a copy of
the socket.
"""

import fcntl
import os

import cython
from cython import NULL, address, cast, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import store
from cython.cimports.pinwire._linux.liveness import LIVENESS_PAGE_SIZE, LivenessPage
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._linux.syscalls import F_ADD_SEALS, hold_until_death
from cython.cimports.posix.mman import munmap

from pinwire._linux import memfd
from pinwire._util.interrupts import reraise_interrupt

F_SEAL_FUTURE_WRITE = 0x10

own_descriptor = -1
own = NULL


def prepare() -> cython.int:
    """Creates this process's liveness page, replacing any that was inherited from a parent."""
    global own, own_descriptor
    fork.close_tracked(own_descriptor)
    own_descriptor = -1
    own_descriptor = fork.close_on_fork(memfd.create("pinwire-life", LIVENESS_PAGE_SIZE))
    own = cast(pointer[LivenessPage], map_sealed(own_descriptor, LIVENESS_PAGE_SIZE, True))
    if own == NULL:
        raise OSError(errno.errno, f"cannot map {LIVENESS_PAGE_SIZE} bytes of shared memory")
    own.nonce = int.from_bytes(os.urandom(8))
    own.owner_address = cast(uint64_t, own)
    try:
        fcntl.fcntl(own_descriptor, F_ADD_SEALS, F_SEAL_FUTURE_WRITE)
    except OSError as error:
        reraise_interrupt(error)
        pass  # kernels before 5.1 lack this seal
    return 0


def hold() -> cython.void:
    """Locks the page's robust mutex. The calling thread must run until the process ends.

    Without robust mutexes the page is never marked, and peers see a death by the socket alone.
    """
    own.offset = max(hold_until_death(own.mutex), 0)
    store(address(own.held), 1)


def map_page(fd: cython.int) -> pointer[LivenessPage]:
    return cast(pointer[LivenessPage], map_sealed(fd, LIVENESS_PAGE_SIZE, False))


def unmap_page(life: pointer[LivenessPage]) -> cython.void:
    if life != NULL:
        munmap(life, LIVENESS_PAGE_SIZE)
