"""A caller that waits does the channel's work itself: it spins briefly, and then sleeps.

It waits for one operation or, where that is NULL, for all of them.
"""

import cython
from cython import NULL, address, bint, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._linux.atomics import (
    load,
    lock,
    lock_last,
    lock_releasing_gil,
    pause,
)
from cython.cimports.pinwire._linux.syscalls import futex_wake, now
from cython.cimports.pinwire._protocol.channel import Channel, unlock_channel
from cython.cimports.pinwire._protocol.op import POSTED, RECEIVING_EAGER, Op, is_finished
from cython.cimports.pinwire._protocol.progress import deferred, spin
from cython.cimports.pinwire._protocol.progress.engine import HEAVY, LIGHT, leave_to_async, progress
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP


def wait(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """Waits, taking the lock itself. False at the deadline; raises what a signal handler raises."""
    if op != NULL and deadline and not is_finished(op):
        spin_with_gil(channel, op)
    while not reached(channel, op):
        with cython.nogil:
            allocates = drive(channel, op, min(deadline, now() + MAX_SLEEP))
        if allocates:
            channel.allocate_device()
        if reached(channel, op):
            break
        PyErr_CheckSignals()
        if now() >= deadline:
            return False
    return True


@cython.cfunc
@cython.exceptval(check=False)
def spin_with_gil(channel: Channel, op: pointer[Op]) -> cython.void:
    """Spins briefly without releasing the GIL, which a busy thread could then keep for 5 ms."""
    if channel.shut or not spin.pays_with_gil(channel):
        return
    end: int64_t = 0
    while not channel.has_work and (op.state == POSTED or op.state == RECEIVING_EAGER):
        for _ in range(32):
            if channel.link.poll():
                lock_releasing_gil(address(channel.mutex))
                progress(channel, op, LIGHT)
                finished = is_finished(op)
                if finished:
                    leave_to_async(channel)
                unlock_channel(channel)
                if finished:
                    spin.paid(address(channel.spin))
                    return
                break
            pause()
        if not end:
            end = now() + min(channel.spin.limit, spin.MIN_SPIN)
        elif now() > end:
            return


def drive(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """Drives the channel. Returns True if the caller must allocate device memory for receives."""
    lock(address(channel.mutex))
    add_waiter(channel)
    interrupted: bint = False
    allocates: bint = False
    while not reached(channel, op):
        progress(channel, op, HEAVY)
        if channel.devices.needs_memory.first != NULL and not channel.devices.allocating:
            allocates = channel.devices.allocating = True
        if allocates or reached(channel, op) or interrupted or now() >= deadline:
            break
        end = deadline
        if channel.devices.deferred:
            end = min(deadline, now() + deferred.poll_interval(channel))
        unlock_channel(channel)
        interrupted = not has_event(channel, op) and idle(channel, op, end)
        lock_last(address(channel.mutex))
    remove_waiter(channel)
    unlock_channel(channel)
    return allocates


def begin_driving(channel: Channel) -> cython.void:
    """Keeps the progress thread off the channel between several calls of `drive`."""
    lock(address(channel.mutex))
    add_waiter(channel)
    unlock_channel(channel)


def end_driving(channel: Channel) -> cython.void:
    lock(address(channel.mutex))
    remove_waiter(channel)
    unlock_channel(channel)


def add_waiter(channel: Channel) -> cython.void:
    """Counts a thread as driving the channel, which keeps the link open.

    It also disarms the progress thread.
    """
    channel.waiters += 1
    channel.is_unread = False
    if channel.async_armed and not channel.shut:
        channel.async_armed = False
        channel.link.arm_async(False)


def remove_waiter(channel: Channel) -> cython.void:
    count_out(channel)
    leave_to_async(channel)


def count_out(channel: Channel) -> cython.void:
    """Stops counting a thread as using the link. `close.shut` sleeps until none does."""
    channel.waiters -= 1
    if channel.shut:
        futex_wake(address(channel.waiters))


def idle(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """Waits for something to do, without the lock. True if a signal came."""
    if channel.spin.limit and not channel.link.shares_core():
        if spin_poll(channel, op, min(now() + spin.budget(address(channel.spin)), deadline)):
            spin.paid(address(channel.spin))
            return False
        spin.wasted(address(channel.spin))
    ticket = channel.link.prepare_sleep()
    lock(address(channel.mutex))
    busy = has_event(channel, op)
    if not busy:
        channel.link.call_for_room()
    unlock_channel(channel)
    left = deadline - now()
    return not busy and left > 0 and channel.link.sleep(ticket, left)


def spin_poll(channel: Channel, op: pointer[Op], end: int64_t) -> bint:
    polite_from = now() + 4 * spin.MIN_SPIN
    while True:
        for _ in range(32):
            if has_event(channel, op):
                return True
            pause()
        time = now()
        if time >= end:
            return False
        if time >= polite_from:
            if spin.give_way():
                return False
            polite_from = time + 4 * spin.MIN_SPIN


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reached(channel: Channel, op: pointer[Op]) -> bint:
    return load(address(channel.pending)) == 0 if op == NULL else is_finished(op)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_event(channel: Channel, op: pointer[Op]) -> bint:
    return reached(channel, op) or load(address(channel.has_work)) or channel.link.poll()
