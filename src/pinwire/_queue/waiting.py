"""Waits for an item, for room, or for all tasks to be done: it spins briefly, and then sleeps.

No sleep is long, since the process that should end it may have been killed, or may have woken a
consumer that was then killed.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import load, load64, pause
from cython.cimports.pinwire._linux.syscalls import MSG_DONTWAIT, MSG_PEEK, futex_wait, now, recv
from cython.cimports.pinwire._protocol.channel import Spin
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP
from cython.cimports.pinwire._queue.event import notify, prepare_wait
from cython.cimports.pinwire._queue.memory import linked_list, reclaim
from cython.cimports.pinwire._queue.memory.heap import Heap
from cython.cimports.pinwire._queue.waiting import ALL_DONE, HUNG_UP, ITEM, READY, ROOM, TIMED_OUT

from pinwire._util.deadline import FOREVER, check_timeout, seconds_in

# A peer that exits wakes nobody, so a pipe sleeps for an eighth of the time that it has waited,
# but for no less than this many ns.
MIN_SLEEP = cython.declare(int64_t, 5_000_000)
TRIM_INTERVAL = cython.declare(int64_t, 1_000_000_000)


def wait(
    heap: Heap, spinning: pointer[Spin], awaited: cython.int, deadline: int64_t, peer: cython.int
) -> cython.int:
    """`peer` is a socket whose end-of-file ends the wait, or -1."""
    if holds(heap, awaited):
        return READY
    start: int64_t = now() if deadline else 0
    if start < deadline and awaited != ALL_DONE and spin_for(heap, spinning, awaited, deadline):
        return READY
    event: pointer[uint32_t] = event_for(heap, awaited)
    trim_at: int64_t = start + TRIM_INTERVAL
    while True:
        time: int64_t = now()
        ticket: uint32_t = prepare_wait(event) if time < deadline else 0
        is_alone: bint = peer >= 0 and has_hung_up(peer)
        if holds(heap, awaited):
            return READY
        if is_alone or time >= deadline:
            return HUNG_UP if is_alone else TIMED_OUT
        length: int64_t = min(deadline - time, cast(int64_t, MAX_SLEEP))
        if peer >= 0:
            length = min(length, max((time - start) // 8, MIN_SLEEP))
        with cython.nogil:
            futex_wait(event, ticket, length)
        try:
            PyErr_CheckSignals()
        except BaseException:
            notify(event, 1)  # in case this sleeper was the one that was woken
            raise
        if holds(heap, awaited):
            return READY
        if time > trim_at and heap.header.resident > reclaim.MAX_IDLE_BYTES:
            reclaim.trim(heap, reclaim.MAX_IDLE_BYTES)  # finds what the dead have left
            trim_at = time + max(TRIM_INTERVAL, 1000 * (now() - time))


def has_hung_up(peer: cython.int) -> bint:
    """Nothing is ever written to this socket, so it is readable only at its end."""
    byte = cython.declare(cython.char)
    return recv(peer, address(byte), 1, MSG_DONTWAIT | MSG_PEEK) == 0


def read_deadline(timeout: object) -> int64_t:
    """As in `multiprocessing`, a negative timeout is 0."""
    if timeout is None:
        return INT64_MAX
    if type(timeout) is not float and type(timeout) is not int:
        timeout = seconds_in(timeout)
        timeout = timeout if hasattr(timeout, "__float__") else check_timeout(timeout)
    seconds: cython.double = timeout
    if seconds <= 0:
        return 0
    if seconds != seconds:
        check_timeout(seconds)
    return INT64_MAX if seconds > LONGEST else now() + cast(int64_t, seconds * 1e9)


LONGEST = cython.declare(cython.double, FOREVER)


@cython.cfunc
@cython.exceptval(-1, check=False)
def holds(heap: Heap, awaited: cython.int) -> cython.int:
    if awaited == ITEM:
        return not linked_list.is_empty(heap)
    if awaited == ROOM:
        return not linked_list.is_full(heap)
    done = load(address(heap.header.tasks_done))
    return done == linked_list.appended(heap)


@cython.cfunc
@cython.exceptval(check=False)
def event_for(heap: Heap, awaited: cython.int) -> pointer[uint32_t]:
    if awaited == ALL_DONE:
        return address(heap.header.all_done)
    return address(heap.header.not_empty) if awaited == ITEM else address(heap.header.not_full)


@cython.cfunc
@cython.exceptval(-1, check=False)
def spin_for(
    heap: Heap, spinning: pointer[Spin], awaited: cython.int, deadline: int64_t
) -> cython.int:
    """Returns 1 if the awaited thing came."""
    if not spinning.limit:
        return 0
    word: pointer[uint64_t] = address(heap.header.head)
    value: uint64_t = load64(word)
    if awaited == ITEM:
        word = linked_list.end_of_empty(heap, address(value))
    if word == NULL or (awaited == ROOM and holds(heap, ROOM)):
        return 1
    start: int64_t = now()
    end: int64_t = min(start + spin.budget(spinning), deadline)
    # It keeps the GIL at first, which a busy thread could otherwise hold on to for 5 ms.
    has_changed: bint = spin_on(word, value, min(start + spin.MIN_SPIN, end), False)
    if not has_changed:
        with cython.nogil:
            has_changed = spin_on(word, value, end, True)
    if has_changed:
        spin.paid(spinning)
    else:
        spin.wasted(spinning)
    return has_changed and holds(heap, awaited)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spin_on(word: pointer[uint64_t], value: uint64_t, end: int64_t, gives_way: bint) -> bint:
    while True:
        if gives_way and spin.give_way():
            return load64(word) != value
        for _ in range(64 if gives_way else 16):
            if load64(word) != value:
                return True
            pause()
        if now() >= end:
            return False
