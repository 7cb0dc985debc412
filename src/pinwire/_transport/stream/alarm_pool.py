"""The eventfds that wake sleeping threads, for links that keep none of their own.

A process has far fewer sleeping threads than peers. An alarm may still be rung just after it was
given back, so none is closed until the last link has left.
"""

import os

import cython
from cython import NULL, address, cast, p_int, sizeof
from cython.cimports.libc import errno
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._util.buffer import Buffer, extend
from cython.cimports.posix.unistd import close

guard = cython.declare(Mutex)
alarms = cython.declare(Buffer)  # a descriptor for each, and the idle ones come first
idle = cython.declare(cython.size_t, 0)
users = cython.declare(cython.size_t, 0)


def join() -> cython.int:
    """Makes sure that there is one alarm, for a process that later runs out of descriptors."""
    global users
    lock(address(guard))
    error = 0 if alarms.size else grow()
    users += not error
    unlock(address(guard))
    if error:
        raise OSError(error, os.strerror(error))
    return 0


def leave() -> cython.void:
    global users
    lock(address(guard))
    users -= 1
    if not users:
        close_all()
    unlock(address(guard))


def borrow() -> cython.int:
    """Returns -1 if all are in use, and no other can be made."""
    global idle
    alarm: cython.int = -1
    lock(address(guard))
    if idle or not grow():
        idle -= 1
        alarm = cast(p_int, alarms.data)[idle]
    unlock(address(guard))
    return alarm


def give_back(alarm: cython.int) -> cython.void:
    global idle
    lock(address(guard))
    all_alarms = cast(p_int, alarms.data)
    for index in range(idle, alarms.size // sizeof(cython.int)):
        if all_alarms[index] == alarm:
            all_alarms[index], all_alarms[idle] = all_alarms[idle], alarm
            idle += 1
            break
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def grow() -> cython.int:
    """Adds an alarm when none is idle. Returns 0 or an errno."""
    global idle
    alarm = syscalls.eventfd(0, syscalls.EFD_CLOEXEC | syscalls.EFD_NONBLOCK)
    if alarm < 0:
        return errno.errno
    last = cast(p_int, extend(address(alarms), sizeof(cython.int)))
    if last == NULL:
        close(alarm)
        return errno.ENOMEM
    first = cast(p_int, alarms.data)
    last[0] = first[0]
    first[0], idle = alarm, 1
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_all() -> cython.void:
    global idle
    for index in range(alarms.size // sizeof(cython.int)):
        close(cast(p_int, alarms.data)[index])
    alarms.size = idle = 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    """The links that a child inherits neither sleep nor leave."""
    global users
    close_all()
    users = guard.state = guard.waiters = 0


syscalls.pthread_atfork(before_fork, in_parent, in_child)
