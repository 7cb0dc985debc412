"""Runs a group's collectives in order: blocking ones in the caller, and posted ones on a thread.

That thread never takes the GIL. It starts with the first posted call.
"""

import os
from collections import deque

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t
from cython.cimports.pinwire._coll import algorithms
from cython.cimports.pinwire._coll.call import (
    ALLTOALL,
    ALLTOALL_INTO,
    DONE,
    GATHER,
    RAISED,
    RANK_GAVE_UP,
    SCATTER,
    Call,
)
from cython.cimports.pinwire._coll.collective import Collective
from cython.cimports.pinwire._coll.communicator import POLL_INTERVAL, Communicator
from cython.cimports.pinwire._coll.executor import LINGER
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import add, load, lock, pause, replace, swap, unlock
from cython.cimports.pinwire._linux.syscalls import (
    eventfd_write,
    futex_wait,
    futex_wake,
    now,
    pthread_join,
    start_joinable,
)
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._util.timeouts import read_span

from pinwire._util.interrupts import is_interrupt
from pinwire._util.unpatched import RLock
from pinwire.errors import ClosedError, PinwireError


class GroupTimeout:
    def __repr__(self) -> str:
        return "<the group's>"


DEFAULT = GroupTimeout()
DEFAULT_TIMEOUT = DEFAULT

# The values of `Call.state`, which is 0 while the call is pending.
AWAITED = cython.declare(uint32_t, 1)
ENDED = cython.declare(uint32_t, 2)


@cython.final
@cython.no_gc_clear
@cython.cclass
class Executor:
    def __init__(
        self,
        comm: Communicator,
        options: object,
        name: str,
        timeout: object,
        connect: object,
        done_fd: cython.int,
    ) -> None:
        """`connect(ranks)` asks for connections. `done_fd` is signalled when a posted call ends."""
        self.comm, self.options, self.name, self.connect = comm, options, name, connect
        self.timeout, self.done_fd = read_span(timeout), done_fd
        self.blocking, self.posted, self.reaping = Collective(comm, options), deque(), RLock()

    def run(
        self,
        kind: cython.int,
        first: object,
        second: object,
        op: object,
        root: object,
        timeout: object,
    ) -> cython.int:
        """Runs a blocking call, and returns its ending. After DONE, call `result`."""
        self.enter()
        comm, collective = self.comm, self.blocking
        try:
            collective.call.timeout = self.timeout if timeout is DEFAULT else read_span(timeout)
            if self.unreaped:  # their results may be this call's arguments
                self.drain(collective.call.timeout)
            self.prepare(collective, kind, first, second, op, root)
        except BaseException as error:
            self.fail(collective, error, True)
            raise
        self.calls += 1
        comm.is_caller = comm.has_gil = True
        ending = algorithms.run(comm, address(collective.call))
        if not comm.has_gil:
            comm.take_gil()
        comm.is_caller = comm.has_gil = False
        if ending != DONE:
            collective.clear()
            self.caller = 0
        return -1 if ending == RAISED else ending

    def result(self) -> object:
        collective = self.blocking
        value = collective.value
        if collective.objects is not None or collective.operands.stand_ins is not None:
            try:
                collective.finish()
                value = collective.take_result()
            except BaseException as error:
                self.fail(collective, error, False)
                raise
        collective.clear()
        self.caller = 0
        return value

    def fail(self, collective: Collective, error: object, is_refused: bint) -> cython.int:
        """Ends a call that raised. An interrupt breaks the group, and a refusal takes a turn."""
        try:
            collective.clear()
            if is_interrupt(error):
                self.comm.blame(RANK_GAVE_UP, self.comm.rank, self.calls + 1)
            elif is_refused:
                self.refuse()
        finally:
            self.caller = 0
        return 0

    def post(
        self,
        owner: object,
        kind: cython.int,
        first: object,
        second: object,
        op: object,
        root: object,
        timeout: object,
    ) -> Collective:
        collective = Collective(self.comm, self.options)
        self.enter()
        try:
            collective.call.timeout = self.timeout if timeout is DEFAULT else read_span(timeout)
            self.prepare(collective, kind, first, second, op, root)
            collective.watch_storages()
            collective.owner = owner
            self.enqueue(collective)
        except BaseException as error:
            self.fail(collective, error, True)
            raise
        self.caller = 0
        return collective

    def check_process(self) -> None:
        if self.comm.generation != fork.generation:
            raise ClosedError(f"{self.name} belongs to the process that this one forked from")

    def check_open(self) -> None:
        self.check_process()
        if self.comm.is_closed:
            raise ClosedError(f"{self.name} is closed")

    def enter(self) -> cython.int:
        # Testing first spares every collective a Python call.
        if self.comm.generation != fork.generation or self.comm.is_closed:
            self.check_open()
        thread: cython.ulong = PyThread_get_thread_ident()
        if self.caller:
            who = "this thread" if self.caller == thread else f"another thread ({self.caller})"
            raise PinwireError(
                f"{self.name}: {who} is already in one of its collectives. They must be called "
                "in the same order on all ranks, so give each thread its own group, by split"
            )
        self.caller = thread
        return 0

    def prepare(
        self,
        collective: Collective,
        kind: cython.int,
        first: object,
        second: object,
        op: object,
        root: object,
    ) -> cython.int:
        collective.prepare(kind, first, second, op, root)
        comm = self.comm
        if comm.hosts > 1 and kind in (ALLTOALL_INTO, ALLTOALL, GATHER, SCATTER):
            with_all: bint = collective.call.root < 0 or collective.call.root == comm.rank
            self.connect(range(comm.size) if with_all else [collective.call.root])
        return 0

    def refuse(self) -> None:
        """Takes the turn of a call that was not made, so that the others do not wait for it.

        If every rank refuses the same call, they still agree, and the group goes on.
        """
        refusal = Collective(self.comm, self.options)
        refusal.refuse()
        refusal.call.timeout = self.timeout
        self.enqueue(refusal)

    def enqueue(self, collective: Collective) -> cython.int:
        if self.stops:
            raise ClosedError(f"{self.name} is closed")
        if not self.has_thread:
            error = start_joinable(
                address(self.thread), serve, cast(p_void, self), b"pinwire-group"
            )
            if error:
                raise OSError(error, f"cannot start a group's thread: {os.strerror(error)}")
            self.has_thread = True
        self.posted.append(collective)
        self.unreaped += 1
        self.calls += 1
        call = address(collective.call)
        lock(address(self.guard))
        if self.first == NULL:
            self.first = call
        else:
            self.last.next = call
        self.last = call
        unlock(address(self.guard))
        add(address(self.unfinished), 1)
        if swap(address(self.bell), 0):
            futex_wake(address(self.bell))
        return 0

    def serve(self) -> cython.void:
        while True:
            end: int64_t = now() + min(self.comm.spin.limit, cast(int64_t, LINGER))
            while not load(address(self.unfinished)) and now() < end and not spin.give_way():
                pause()
            while not load(address(self.unfinished)):
                swap(address(self.bell), 1)
                if self.stops and not load(address(self.unfinished)):
                    return
                if not load(address(self.unfinished)):
                    futex_wait(address(self.bell), 1, 3600 * cast(int64_t, 1_000_000_000))
            lock(address(self.guard))
            call: pointer[Call] = self.first
            self.first = call.next
            unlock(address(self.guard))
            call.ending = algorithms.run(self.comm, call)
            add(address(self.unfinished), -1)
            # From here on the call may be freed. Waking a stale address only wakes someone early.
            if swap(address(call.state), ENDED) == AWAITED:
                futex_wake(address(call.state))
            eventfd_write(self.done_fd, 1)

    def drain(self, timeout: int64_t) -> cython.int:
        """Waits for the posted calls, which get no more time than the blocking call has."""
        self.comm.latest_end = 0 if timeout == INT64_MAX else now() + timeout
        try:
            return self.unreaped and self.wait(self.posted[-1], None)
        finally:
            self.comm.latest_end = 0

    def run_alone(self, function: object, *arguments: object) -> object:
        """Calls a function that counts as a collective, so that no other thread starts one."""
        self.enter()
        try:
            return function(*arguments)
        finally:
            self.caller = 0

    def finish_posted(self) -> None:
        self.drain(INT64_MAX)

    def wait(self, collective: Collective, timeout: object) -> bool:
        """Waits for a posted call. Returns False at the timeout."""
        span = read_span(timeout)
        if not collective.is_finished:
            self.check_process()
            deadline: int64_t = INT64_MAX if span == INT64_MAX else now() + span
            if wait_until(address(collective.call), deadline):
                self.reap()
        return collective.is_finished

    def reap(self, may_wait: bint = True) -> None:
        """Finishes the posted calls that have ended, oldest first, unless another thread is."""
        owners = []  # a group that only its calls kept open closes when this returns
        if not self.reaping.acquire(may_wait):
            return
        try:
            while self.posted and has_ended(self.posted[0]):
                self.finish_oldest(owners)
        finally:
            self.reaping.release()

    def finish_oldest(self, owners: list) -> cython.int:
        collective: Collective = self.posted[0]
        try:
            collective.finish()
        except Exception as error:
            if is_interrupt(error):
                raise
            collective.error = error.with_traceback(None)
            collective.operands.clear()
        if not collective.is_finished:  # a signal handler may have reaped it meanwhile
            owners.append(collective.owner)
            collective.is_finished, collective.owner, collective.comm = True, None, None
            self.posted.popleft()
            self.unreaped -= 1
        return 0

    def tick(self) -> None:
        """Lets go of what the calls no longer need. It is called a few times a second."""
        self.reap(False)  # the thread that is reaping may be waiting for a lock of this one
        if self.calls == self.calls_at_tick and not (self.caller or self.posted):
            self.idle_ticks += 1
            if self.idle_ticks == 10:
                self.comm.release_idle()
        else:
            self.calls_at_tick, self.idle_ticks = self.calls, 0

    def stop(self) -> bool:
        """Follows the communicator's `close`. Returns False while a blocking call still runs."""
        self.stops = True
        if self.has_thread:
            self.has_thread = False
            swap(address(self.bell), 0)
            futex_wake(address(self.bell))
            with cython.nogil:
                pthread_join(self.thread, NULL)
        self.reap(False)
        return not (self.comm.is_caller or self.posted)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def serve(executor: p_void) -> p_void:
    cast(Executor, executor).serve()
    return NULL


@cython.cfunc
@cython.exceptval(check=False)
def has_ended(collective: Collective) -> bint:
    return load(address(collective.call.state)) == ENDED


@cython.cfunc
@cython.exceptval(-1, check=False)
def wait_until(call: pointer[Call], deadline: int64_t) -> bint:
    state = address(call.state)
    while load(state) != ENDED:
        left: int64_t = min(deadline - now(), cast(int64_t, POLL_INTERVAL))
        if left <= 0:
            return False
        with cython.nogil:
            if replace(state, 0, AWAITED) != ENDED:
                futex_wait(state, AWAITED, left)
        PyErr_CheckSignals()
    return True
