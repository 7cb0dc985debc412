"""Waits for an item, for room, or for all tasks to be done: it spins briefly, and then sleeps.

No sleep is long, since the process that should end it may have been killed, or may have woken a
consumer that was then killed.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import load64, pause
from cython.cimports.pinwire._linux.syscalls import (
    MSG_DONTWAIT,
    MSG_PEEK,
    futex_wait,
    now,
    recv,
    sched_yield,
)
from cython.cimports.pinwire._protocol.channel import Spin
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP
from cython.cimports.pinwire._queue import tasks
from cython.cimports.pinwire._queue.event import notify, prepare_wait
from cython.cimports.pinwire._queue.memory import linked_list, reclaim
from cython.cimports.pinwire._queue.memory.header import QueueHeader
from cython.cimports.pinwire._queue.memory.heap import QueueHeap
from cython.cimports.pinwire._queue.waiting import ALL_DONE, HUNG_UP, ITEM, READY, ROOM, TIMED_OUT

from pinwire._util.deadline import FOREVER, check_timeout, seconds_in

# A peer that exits wakes nobody, so a pipe sleeps for an eighth of the time that it has waited,
# but for no less than this many ns.
MIN_SLEEP = cython.declare(int64_t, 5_000_000)
TRIM_INTERVAL = cython.declare(int64_t, 1_000_000_000)
LONGEST = cython.declare(cython.double, FOREVER)

# A word that has `value` for as long as the awaited thing has not come, and the event that says so.
Watch = cython.struct(word=pointer[uint64_t], value=uint64_t, event=pointer[uint32_t])


def wait(
    heap: QueueHeap,
    spinning: pointer[Spin],
    awaited: cython.int,
    deadline: int64_t,
    peer: cython.int,
) -> cython.int:
    """`peer` is a socket whose end-of-file ends the wait, or -1."""
    watch = cython.declare(Watch)
    if has_come(heap, awaited, address(watch)):
        return READY
    start: int64_t = now() if deadline else 0
    time: int64_t = start
    spin_end: int64_t = start if awaited == ALL_DONE else start + spin.budget(spinning)
    trim_at: int64_t = start + TRIM_INTERVAL
    is_alone: bint = False
    while time < deadline and not is_alone:
        length: int64_t = MAX_SLEEP
        if peer >= 0:
            length = min(length, max((time - start) // 8, MIN_SLEEP))
        end: int64_t = min(time + length, deadline)
        # It keeps the GIL at first, which a busy thread could otherwise hold on to for 5 ms.
        if time < spin_end and spin_on(address(watch), min(time + spin.MIN_SPIN, end), False):
            spin.paid(spinning)
        else:
            with cython.nogil:
                if time >= spin_end or not spin_politely(
                    address(watch), spinning, min(spin_end, end)
                ):
                    is_alone = not sleep(address(watch), end, peer)
            check_signals(watch.event)
        if has_come(heap, awaited, address(watch)):
            return READY
        time = now()
        if time > trim_at and heap.header.resident > reclaim.MAX_IDLE_BYTES:
            reclaim.trim(heap, reclaim.MAX_IDLE_BYTES, 0)  # finds what the dead have left
            trim_at = time + max(TRIM_INTERVAL, 1000 * (now() - time))
    if peer >= 0 and has_hung_up(peer):
        return READY if has_come(heap, awaited, address(watch)) else HUNG_UP
    return TIMED_OUT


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


@cython.cfunc
@cython.exceptval(-1, check=False)
def has_come(heap: QueueHeap, awaited: cython.int, watch: pointer[Watch]) -> cython.int:
    """If it has not, this fills in `watch`."""
    header: pointer[QueueHeader] = heap.header
    if awaited == ITEM:
        watch.word = linked_list.end_of_empty(heap, address(watch.value))
        watch.event = address(header.not_empty)
        return watch.word == NULL
    if awaited == ROOM:
        watch.word, watch.event = address(header.head), address(header.not_full)
        watch.value = load64(watch.word)
        return not linked_list.is_full(heap)
    watch.word, watch.event = address(header.tasks_done), address(header.all_done)
    watch.value = load64(watch.word)
    return tasks.are_done(heap)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spin_politely(watch: pointer[Watch], spinning: pointer[Spin], end: int64_t) -> bint:
    """Lets whatever else wants the core have it, since that may be the awaited process."""
    has_changed: bint = now() < end and spin_on(watch, end, True)
    # A thread that keeps the core for long delays a spinner, where a sleeper would be woken.
    if has_changed and now() < end:
        spin.paid(spinning)
    else:
        spin.wasted(spinning)
    return has_changed


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spin_on(watch: pointer[Watch], end: int64_t, gives_way: bint) -> bint:
    while True:
        if gives_way:
            sched_yield()
        for _ in range(32 if gives_way else 16):
            if load64(watch.word) != watch.value:
                return True
            pause()
        if now() >= end:
            return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sleep(watch: pointer[Watch], end: int64_t, peer: cython.int) -> bint:
    """Returns False if the peer has gone."""
    ticket = prepare_wait(watch.event)
    if peer >= 0 and has_hung_up(peer):
        return False
    if load64(watch.word) == watch.value:
        futex_wait(watch.event, ticket, max(end - now(), 0))
    return True


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_signals(event: pointer[uint32_t]) -> cython.int:
    try:
        return PyErr_CheckSignals()
    except BaseException:
        notify(event, 1)  # in case this sleeper was the one that was woken
        raise
