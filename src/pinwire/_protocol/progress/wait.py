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
    lock_politely,
    pause,
    unlock,
)
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol.channel import LANDING, POSTED, Channel, Op, is_finished
from cython.cimports.pinwire._protocol.progress import deferred, spin
from cython.cimports.pinwire._protocol.progress.engine import HEAVY, LIGHT, hand_over, pump
from cython.cimports.pinwire._protocol.progress.wait import LONGEST_SLEEP


def wait(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """False at the deadline; raises what a signal handler raises. Takes the lock itself."""
    if op != NULL and deadline and not is_finished(op):
        spin_with_gil(channel, op)
    while not reached(channel, op):
        with cython.nogil:
            provides = attend(channel, op, min(deadline, now() + LONGEST_SLEEP))
        if provides:
            channel.provide()
        if reached(channel, op):
            break
        PyErr_CheckSignals()
        if now() >= deadline:
            return False
    return True


def spin_with_gil(channel: Channel, op: pointer[Op]) -> cython.void:
    """Beside a busy thread the GIL takes 5 ms to get back, so a quick answer is awaited with it."""
    if channel.shut or not spin.pays_with_gil(channel):
        return
    end: int64_t = 0
    while not channel.behind and (op.state == POSTED or op.state == LANDING):
        for _ in range(32):
            if channel.link.has_news():
                lock_politely(address(channel.mutex))
                pump(channel, op, LIGHT)
                finished = is_finished(op)
                if finished:
                    hand_over(channel)
                unlock(address(channel.mutex))
                if finished:
                    spin.paid(address(channel.spin))
                    return
                break
            pause()
        if not end:
            end = now() + min(channel.spin.limit, spin.SHORTEST)
        elif now() > end:
            return


def attend(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """True if the caller is to provide for needy receives."""
    lock(address(channel.mutex))
    start_attending(channel)
    interrupted: bint = False
    provides: bint = False
    while not reached(channel, op):
        pump(channel, op, HEAVY)
        if channel.needy.first != NULL and not channel.providing:
            provides = channel.providing = True
        if provides or reached(channel, op) or interrupted or now() >= deadline:
            break
        end = deadline
        if channel.deferred:
            end = min(deadline, now() + deferred.nap(channel))
        unlock(address(channel.mutex))
        interrupted = not stirred(channel, op) and idle(channel, op, end)
        lock_last(address(channel.mutex))
    stop_attending(channel)
    unlock(address(channel.mutex))
    return provides


def start_attending(channel: Channel) -> cython.void:
    """While a thread attends, the link stays open and the progress thread is not called."""
    channel.attending += 1
    channel.neglected = False
    if channel.delegated and not channel.shut:
        channel.delegated = False
        channel.link.delegate(False)


def stop_attending(channel: Channel) -> cython.void:
    channel.attending -= 1
    hand_over(channel)


def idle(channel: Channel, op: pointer[Op], deadline: int64_t) -> bint:
    """Waits for something to do, without the lock. True if a signal came."""
    if channel.spin.limit and not channel.link.shares_core():
        if spin_for_news(channel, op, min(now() + spin.budget(address(channel.spin)), deadline)):
            spin.paid(address(channel.spin))
            return False
        spin.wasted(address(channel.spin))
    ticket = channel.link.prepare_sleep()
    lock(address(channel.mutex))
    busy = stirred(channel, op)
    if not busy:
        channel.link.call_for_room()
    unlock(address(channel.mutex))
    left = deadline - now()
    return not busy and left > 0 and channel.link.sleep(ticket, left)


def spin_for_news(channel: Channel, op: pointer[Op], end: int64_t) -> bint:
    polite_from = now() + 4 * spin.SHORTEST
    while True:
        for _ in range(32):
            if stirred(channel, op):
                return True
            pause()
        time = now()
        if time >= end:
            return False
        if time >= polite_from:
            if spin.give_way():
                return False
            polite_from = time + 4 * spin.SHORTEST


def reached(channel: Channel, op: pointer[Op]) -> bint:
    return load(address(channel.pending)) == 0 if op == NULL else is_finished(op)


def stirred(channel: Channel, op: pointer[Op]) -> bint:
    return reached(channel, op) or load(address(channel.behind)) or channel.link.has_news()
