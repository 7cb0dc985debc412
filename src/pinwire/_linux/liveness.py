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
from cython.cimports.pinwire._linux.syscalls import F_ADD_SEALS, futex_wake, hold_until_death
from cython.cimports.posix.mman import munmap

from pinwire._linux import memfd
from pinwire._util.interrupts import reraise_interrupt

F_SEAL_FUTURE_WRITE = 0x10

own_descriptor = -1
own = NULL
own_nonce = cython.declare(uint64_t, 0)


def prepare() -> cython.int:
    """Creates this process's liveness page, replacing any that was inherited from a parent."""
    global own, own_descriptor
    fork.close_tracked(own_descriptor)
    own_descriptor = -1
    own_descriptor = fork.close_on_fork(memfd.create("pinwire-life", LIVENESS_PAGE_SIZE))
    own = cast(pointer[LivenessPage], map_sealed(own_descriptor, LIVENESS_PAGE_SIZE, True))
    if own == NULL:
        raise OSError(errno.errno, f"cannot map {LIVENESS_PAGE_SIZE} bytes of shared memory")
    set_nonce(own, address(own_nonce))
    try:
        fcntl.fcntl(own_descriptor, F_ADD_SEALS, F_SEAL_FUTURE_WRITE)
    except OSError as error:
        reraise_interrupt(error)
        pass  # kernels before 5.1 lack this seal
    return 0


def set_nonce(life: pointer[LivenessPage], private_copy: pointer[uint64_t]) -> cython.int:
    """The copy that is read by CMA must lie in private memory.

    The page may lie at the same address in a reader, which in another PID namespace may reach
    itself by this process's pid.
    """
    private_copy[0] = int.from_bytes(os.urandom(8))
    life.nonce, life.nonce_at = private_copy[0], cast(uint64_t, private_copy)
    return 0


def hold(life: pointer[LivenessPage]) -> cython.void:
    """Locks the page's robust mutex. Peers take the end of the calling thread for a death.

    Without robust mutexes the page is never marked, and peers see a death by the socket alone.
    """
    life.offset = max(hold_until_death(life.mutex), 0)
    store(address(life.held), 1)
    futex_wake(address(life.held))


def map_page(fd: cython.int) -> pointer[LivenessPage]:
    return cast(pointer[LivenessPage], map_sealed(fd, LIVENESS_PAGE_SIZE, False))


def unmap_page(life: pointer[LivenessPage]) -> cython.void:
    if life != NULL:
        munmap(life, LIVENESS_PAGE_SIZE)
