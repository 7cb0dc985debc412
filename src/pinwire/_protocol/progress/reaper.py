"""A thread that takes the GIL for the progress thread, which never waits for it.

An operation that finishes while nobody is using its connection still has to release its arrays.
"""

import cython
from cython import NULL, address, bint, cast, p_void
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import load, store, swap
from cython.cimports.pinwire._protocol.progress.reaper import Py_IsInitialized
from cython.cimports.posix.unistd import getppid

hooks = cython.declare(list, [])
called = cython.declare(uint32_t, 0)
started = cython.declare(uint32_t, 0)
waiters = parent = 0


def on_call(hook: object) -> None:
    hooks.append(hook)


def call() -> cython.void:
    """Has the hooks run soon. If no thread can be started, the next call tries again."""
    was_called = swap(address(called), 1)
    if load(address(started)):
        if not was_called:
            syscalls.futex_wake(address(called))
    elif not swap(address(started), 1) and syscalls.start_thread(run, NULL, b"pinwire-reap"):
        store(address(started), 0)


def is_wanted() -> bint:
    return load(address(waiters)) != 0


def watch_parent(pid: uint32_t) -> None:
    """Runs the hooks at every tick once `pid` is no longer the parent. 0 stops the watching."""
    store(address(parent), pid)


def tick() -> cython.void:
    watched = load(address(parent))
    if watched and cast(uint32_t, getppid()) != watched:
        call()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(unused: p_void) -> p_void:
    while True:
        while not swap(address(called), 0):
            syscalls.futex_wait(address(called), 0, 3_600_000_000_000)
        if not Py_IsInitialized():
            return NULL
        with cython.gil:
            run_hooks()


@cython.cfunc
@cython.exceptval(check=False)
def run_hooks() -> cython.void:
    for hook in hooks:
        hook()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global called, started, waiters, parent
    called = started = waiters = parent = 0


syscalls.pthread_atfork(NULL, NULL, in_child)
