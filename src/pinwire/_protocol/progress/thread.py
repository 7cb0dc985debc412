"""The progress thread. It serves the channels that no caller drives, and never takes the GIL."""

import os

import cython
from cython import NULL, address, bint, cast, p_void
from cython.cimports.libc.stdint import SIZE_MAX, int64_t
from cython.cimports.pinwire._linux import fork, liveness, syscalls
from cython.cimports.pinwire._linux.atomics import load, load64, lock_last, swap
from cython.cimports.pinwire._linux.syscalls import EPOLL_BATCH, now
from cython.cimports.pinwire._memory.host import arenas, heap, pinning, recv_pool
from cython.cimports.pinwire._protocol.channel import Channel, unlock_channel
from cython.cimports.pinwire._protocol.progress import allocator, channel_set, reaper, wait
from cython.cimports.pinwire._protocol.progress.engine import HEAVY, progress
from cython.cimports.pinwire._protocol.progress.thread import (
    IDLE_BLOCK_SECONDS,
    LINGER,
    TICK_MS,
    TURN,
)

from pinwire._linux.fork import PerProcess
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.unpatched import RLock

starting = cython.declare(object, PerProcess(RLock))
started_in = cython.declare(int64_t, -1)  # the fork generation


def prepare_process() -> None:
    """Starts the progress thread, which also holds the liveness page that peers watch."""
    with (
        starting.get(),
        explain_descriptors("the first connection of a process", 4),
    ):
        ensure_started()


@cython.cfunc
@cython.exceptval(-1, check=False)
def ensure_started() -> cython.int:
    """Starts the thread once per process. The caller holds the lock in `starting`."""
    global started_in
    if started_in == fork.generation:
        return 0
    channel_set.reset()
    liveness.prepare()
    error = syscalls.start_thread(run, NULL, b"pinwire-io")
    if error:
        raise OSError(error, f"cannot start the progress thread: {os.strerror(error)}")
    while not load(address(liveness.own.held)):
        syscalls.futex_wait(address(liveness.own.held), 0, 1_000_000_000)
    started_in, heap.timer = fork.generation, channel_set.kicks
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(unused: p_void) -> p_void:
    liveness.hold(liveness.own)
    ready = cython.declare(cython.int[EPOLL_BATCH])
    next_tick: int64_t = 0
    while True:
        unused_now: bint = channel_set.is_empty() and not arenas.count
        ms: cython.int = -1 if unused_now else TICK_MS
        poll_at: int64_t = load64(address(channel_set.poll_at))
        if poll_at:
            syscalls.await_readable(channel_set.epoll, max(poll_at - now(), 0))
            ms = 0
        count = syscalls.epoll_wait(channel_set.epoll, ready, ms)
        for index in range(count):
            if ready[index] == channel_set.kicks:
                serve_due(channel_set.KICKED)
                continue
            channel = channel_set.borrow(ready[index])
            if channel != NULL:
                serve(cast(Channel, channel), True)
        time = now()
        if poll_at and channel_set.take_poll(time):
            serve_due(channel_set.POLLED)
        if time >= next_tick:
            next_tick = time + TICK_MS * 900_000
            serve_due(channel_set.TICKING)
            idle_before = time - cast(int64_t, IDLE_BLOCK_SECONDS) * 1_000_000_000
            recv_pool.trim(idle_before, SIZE_MAX)
            heap.tick(idle_before)
            pinning.expire(False)
            reaper.tick()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def serve_due(which: cython.int) -> cython.void:
    descriptor: cython.int = 0
    channel = channel_set.borrow_due(address(descriptor), which)
    while channel != NULL:
        serve(cast(Channel, channel), False)
        channel = channel_set.borrow_due(address(descriptor), which)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def serve(channel: Channel, called: bint) -> cython.void:
    swap(address(channel.kicked), 0)
    lock_last(address(channel.mutex))
    if called and not channel.shut:
        channel.link.read_socket()
        channel.peer_called, channel.link.was_called = True, False
    if called or channel.waiters:
        channel.ready.is_watched = False  # whoever leaves the channel last watches it again
    if channel.waiters:
        # The socket of a peer that has gone stays readable, and calls again at each `watch`.
        is_stale: bint = called and channel.error and not (channel.closing or channel.has_work)
        if not (channel.shut or is_stale):
            channel.link.wake_waiters()  # a waiter does the work
    else:
        wait.add_waiter(channel)
        channel.is_unread = True
        end = now() + TURN
        while True:
            progress(channel, NULL, HEAVY)
            moving: bint = (
                channel.receiving.transfers != NULL or channel.sending.streams.first != NULL
            )
            if channel.shut or channel.waiters > 1 or now() > end:
                break
            if not channel.has_work and (not moving or channel.link.shares_core()):
                break
            unlock_channel(channel)
            linger: int64_t = min(channel.spin.limit, cast(int64_t, LINGER))
            more = wait.spin_poll(channel, NULL, now() + linger)
            lock_last(address(channel.mutex))
            if not more:
                break
        if channel.devices.needs_memory.first != NULL and not channel.devices.allocating:
            allocator.start_for(channel)
        # What could not be read now waits for a receive.
        channel.peer_called &= channel.has_work
        wait.remove_waiter(channel)
    unlock_channel(channel)
    channel_set.end_borrow()
