"""Releases memory, mappings and pins on a helper thread, which runs only while it has work.

Such a driver call may wait for all the work on the device. On the progress thread it would stall
every connection of the process, even those that carry only host arrays.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.pinwire._devices.engine import Release
from cython.cimports.pinwire._devices.releasing import TIMEOUT, Job, atexit
from cython.cimports.pinwire._linux.atomics import Mutex, load, lock, store, unlock
from cython.cimports.pinwire._linux.syscalls import now, pthread_atfork, start_thread
from cython.cimports.posix.unistd import usleep

guard = cython.declare(Mutex)
first = cython.declare(pointer[Job], NULL)
last = cython.declare(pointer[Job], NULL)
running = cython.declare(uint32_t, 0)
hooked = cython.declare(bint, False)
queued = cython.declare(uint64_t, 0)
finished = cython.declare(uint64_t, 0)
exiting = postponed = 0


def later(release: Release, base: p_char, length: uint64_t) -> cython.void:
    """Queues a release. If memory or a thread cannot be had, it runs in the calling thread."""
    global first, last, hooked, queued
    job = cast(pointer[Job], malloc(sizeof(Job)))
    if job == NULL:
        release.call(release.context, base, length)
        return
    job[0] = Job(NULL, release, base, length)
    lock(address(guard))
    if not hooked:  # the driver has started by now, so this runs before the driver's own handler
        hooked = not atexit(at_exit)
    if first == NULL:
        first = job
    else:
        last.next = job
    last, queued = job, queued + 1
    starts: bint = not running
    store(address(running), 1)
    unlock(address(guard))
    if starts and start_thread(run, NULL, b"pinwire-release"):
        run(NULL)


def ticket() -> uint64_t:
    """Returns a number that stands for all the releases queued so far."""
    lock(address(guard))
    count = queued
    unlock(address(guard))
    return count


def has_reached(ticket: uint64_t) -> bint:
    lock(address(guard))
    reached: bint = finished >= ticket
    unlock(address(guard))
    return reached


def settle() -> cython.void:
    """Waits up to TIMEOUT for the queued releases, unless they are waiting for the user's work."""
    end = now() + TIMEOUT
    while load(address(running)) and not load(address(postponed)) and now() < end:
        usleep(20)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(unused: p_void) -> p_void:
    global first, started_at, finished
    started_at = now()
    while True:
        lock(address(guard))
        job: pointer[Job] = first
        if job == NULL or load(address(exiting)):
            job = NULL
            store(address(running), 0)
        else:
            first = job.next
        unlock(address(guard))
        if job == NULL:
            return NULL
        job.release.call(job.release.context, job.base, job.length)
        free(job)
        lock(address(guard))
        finished += 1
        unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def at_exit() -> cython.void:
    """Stops the thread, which must not be inside the driver while the driver shuts down."""
    store(address(exiting), 1)
    end = now() + TIMEOUT
    while load(address(running)) and now() < end:
        usleep(20)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global first, running, postponed, finished
    guard.state = guard.waiters = running = postponed = 0
    first, finished = NULL, queued


pthread_atfork(NULL, NULL, in_child)
