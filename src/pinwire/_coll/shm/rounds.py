"""The one way in which the ranks of a host wait for each other.

In a round every rank writes its buffer, publishes the round's number, waits for all the others',
and then reads their buffers. Two buffers are enough: a rank that has seen everyone publish round
n + 1 knows that nobody still reads round n. The first round of a collective also compares the
calls, which costs nothing, since their hashes share the cache line that is polled.
"""

import cython
from cython import address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.pinwire._coll.call import DIFFERENT, DONE, MOVED
from cython.cimports.pinwire._coll.communicator import POLL_INTERVAL, Communicator
from cython.cimports.pinwire._linux.atomics import fence, load, pause, replace, set_bits, store
from cython.cimports.pinwire._linux.syscalls import (
    futex_wait,
    futex_wake,
    now,
    sched_getcpu,
    sched_yield,
)
from cython.cimports.pinwire._memory.storages import have_moved
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._transport.shm.group_segment import Stamp, slot_of

# So many times a rank yields its core to one that it waits for, before it goes to sleep.
MAX_YIELDS = cython.declare(cython.int, 64)


def synchronize(comm: Communicator, flags: uint32_t) -> cython.int:
    """Runs one round, and leaves the flags of all ranks in `comm.flags`."""
    comm.flags = flags
    checks, comm.is_checking = comm.is_checking, False
    comm.round += 1
    own = address(comm.slot.stamps[comm.round & 1])
    own.flags, own.signature, own.balance = flags, comm.call.hash, comm.call.balance
    core = own.core = sched_getcpu()
    store(address(own.round), comm.round)
    differs: bint = False
    for index in range(comm.local_count):
        if index == comm.index:
            continue
        stamp = stamp_of(comm, index)
        if load(address(stamp.round)) != comm.round:
            ending = wait(comm, index, core)
            if ending:
                return ending
        comm.flags |= stamp.flags
        if checks:
            differs |= stamp.signature != comm.call.hash
            comm.balance += stamp.balance
    wake_sleepers(comm)
    comm.counters.rounds += 1
    comm.rounds_in_call += 1
    if have_moved(comm.call.storages):
        return MOVED
    if differs or (checks and comm.hosts == 1 and comm.balance != 0):
        return DIFFERENT
    return comm.poll() if comm.rounds_in_call % 64 == 0 else DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def stamp_of(comm: Communicator, index: cython.int) -> pointer[Stamp]:
    return address(slot_of(comm.header, index).stamps[comm.round & 1])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def wake_sleepers(comm: Communicator) -> cython.void:
    """A sleeper needs all the ranks, so only one that has seen them all has to wake it."""
    fence()
    word = address(comm.header.sleepers)
    ticket = load(word)
    if ticket & 1 and replace(word, ticket, ticket + 1) == ticket:
        futex_wake(word)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wait(comm: Communicator, index: cython.int, core: cython.int) -> cython.int:
    """Waits for a rank's round: by spinning, by yielding to a rank on this core, or asleep."""
    word = address(stamp_of(comm, index).round)
    start: int64_t = 0
    polite_from: int64_t = 0
    yields: cython.int = 0
    while comm.spin.limit and yields < MAX_YIELDS:
        if is_in_the_way(comm, index, core):
            comm.release_gil()
            sched_yield()
            if load(word) == comm.round:
                return DONE
            core, yields, start = sched_getcpu(), yields + 1, 0
            continue
        for _ in range(32):
            if load(word) == comm.round:
                if start:
                    spin.paid(address(comm.spin))
                return DONE
            pause()
        time = now()
        if not start:
            start, polite_from = time, time + 4 * spin.MIN_SPIN
        if time - start >= spin.budget(address(comm.spin)):
            spin.wasted(address(comm.spin))
            break
        if time - start >= spin.MIN_SPIN:
            comm.release_gil()
        if time >= polite_from:
            if spin.give_way():
                break
            polite_from = time + 4 * spin.MIN_SPIN
    return sleep(comm, word)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_in_the_way(comm: Communicator, first: cython.int, core: cython.int) -> bint:
    """Whether a rank that has yet to come last ran on this core, and so cannot be running."""
    for index in range(first, comm.local_count):
        stamp = stamp_of(comm, index)
        if load(address(stamp.round)) != comm.round and stamp.core == core:
            return True
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sleep(comm: Communicator, word: pointer[uint32_t]) -> cython.int:
    comm.release_gil()
    while load(word) != comm.round:
        ticket = set_bits(address(comm.header.sleepers), 1)
        if load(word) == comm.round:
            break
        ending = comm.poll()
        if ending:
            return ending
        comm.counters.sleeps += 1
        left: int64_t = min(comm.deadline - now(), cast(int64_t, POLL_INTERVAL))
        if futex_wait(address(comm.header.sleepers), ticket, max(left, 0)):
            comm.next_signals = 0
    return DONE
