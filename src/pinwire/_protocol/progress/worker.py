"""One caller drives a set of channels, large copies included, and sleeps on all of them at once.

This is for work of many steps on many connections, such as a collective. Completion hooks start
each step from the last, and the final one calls `signal`. While the caller waits, the progress
thread leaves these channels alone, so the process keeps one core busy and not two.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer, sizeof
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._linux import fork, syscalls
from cython.cimports.pinwire._linux.atomics import load, lock, lock_last, pause, swap
from cython.cimports.pinwire._linux.syscalls import EPOLL_BATCH, now
from cython.cimports.pinwire._protocol.channel import Channel, unlock_channel
from cython.cimports.pinwire._protocol.progress import allocator, deferred, engine, spin, wait
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP
from cython.cimports.pinwire._protocol.progress.worker import Member

from pinwire._linux.poller import EventFd, Poller


@cython.final
@cython.cclass
class Worker:
    def __init__(self, channels: object) -> None:
        self.channels, self.generation = tuple(channels), fork.generation
        self.poller, self.alarm = Poller(), EventFd()
        self.epoll, self.alarm_fd = self.poller.epoll.fileno(), self.poller.watch(self.alarm)
        self.members = cast(pointer[Member], calloc(len(self.channels) + 1, sizeof(Member)))
        if self.members == NULL:
            raise MemoryError(f"cannot allocate a worker for {len(self.channels)} connections")
        limit: int64_t = 0
        channel: Channel
        for channel in self.channels:
            self.poller.watch(channel)
            self.members[self.count].channel = cast(p_void, channel)
            self.count += 1
            limit = max(limit, channel.spin.limit)
        spin.set_limit(address(self.spin), limit)

    def __dealloc__(self) -> None:
        free(self.members)

    def signal(self) -> cython.void:
        """Ends the wait that is under way, or else the next. Any thread or hook may call it."""
        swap(address(self.signalled), 1)
        if load(address(self.sleeping)):
            syscalls.eventfd_write(self.alarm_fd, 1)

    def wait(self, deadline: int64_t) -> bint:
        """True once `signal` has been called, and False at the deadline.

        It raises what a signal handler raises. The channels' work then goes on in the background.
        """
        if self.is_waiting or self.generation != fork.generation:
            raise RuntimeError("a worker serves one caller at a time, in the process that made it")
        self.is_waiting = True
        try:
            while True:
                with cython.nogil:
                    self.drive(min(deadline, now() + MAX_SLEEP))
                if swap(address(self.signalled), 0):
                    return True
                PyErr_CheckSignals()
                if now() >= deadline:
                    return False
        finally:
            self.is_waiting = False

    def drive(self, deadline: int64_t) -> cython.void:
        for index in range(self.count):
            join(self.members + index)
        while True:
            end = self.progress_all(deadline)
            if load(address(self.signalled)) or now() >= deadline:
                break
            if not self.has_event() and not self.spin_for_event(end):
                self.sleep(end)
        for index in range(self.count):
            leave(self.members + index)

    def progress_all(self, deadline: int64_t) -> int64_t:
        """Makes one pass over each driven channel. Returns the latest time for the next pass."""
        for index in range(self.count):
            member: pointer[Member] = self.members + index
            if member.is_driven:
                deadline = min(deadline, progress_one(cast(Channel, member.channel)))
                if cast(Channel, member.channel).shut:
                    leave(member)  # otherwise `close.shut` would wait for this worker
        return deadline

    def has_event(self) -> bint:
        for index in range(self.count):
            member: pointer[Member] = self.members + index
            if member.is_driven and needs_pass(cast(Channel, member.channel)):
                return True
        return load(address(self.signalled))

    def spin_for_event(self, deadline: int64_t) -> bint:
        if not self.spin.limit:
            return False
        start = now()
        end: int64_t = min(start + spin.budget(address(self.spin)), deadline)
        while now() < end:
            if self.has_event():
                spin.paid(address(self.spin))
                return True
            if now() > start + spin.MIN_SPIN and spin.give_way():
                break
            pause()
        spin.wasted(address(self.spin))
        return False

    def sleep(self, deadline: int64_t) -> cython.void:
        ready = cython.declare(cython.int[EPOLL_BATCH])
        swap(address(self.sleeping), 1)
        for index in range(self.count):
            if self.members[index].is_driven:
                ask_to_be_woken(cast(Channel, self.members[index].channel))
        if not self.has_event():
            syscalls.await_readable(self.epoll, max(deadline - now(), 0))
            syscalls.epoll_wait(self.epoll, ready, 0)
        swap(address(self.sleeping), 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def join(member: pointer[Member]) -> cython.void:
    lock(address(cast(Channel, member.channel).mutex))
    member.is_driven = not cast(Channel, member.channel).shut
    if member.is_driven:
        wait.add_waiter(cast(Channel, member.channel))
    unlock_channel(cast(Channel, member.channel))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def leave(member: pointer[Member]) -> cython.void:
    if member.is_driven:
        member.is_driven = False
        lock(address(cast(Channel, member.channel).mutex))
        wait.remove_waiter(cast(Channel, member.channel))
        unlock_channel(cast(Channel, member.channel))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def needs_pass(channel: Channel) -> bint:
    if channel.shut or load(address(channel.has_work)):
        return True
    return not channel.error and channel.link.poll()  # the link of a peer that has gone stays ready


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def progress_one(channel: Channel) -> int64_t:
    """Returns the time by which the channel's device events must be polled again."""
    due: int64_t = INT64_MAX
    lock_last(address(channel.mutex))
    engine.progress(channel, NULL, engine.HEAVY)
    if channel.devices.needs_memory.first != NULL and not channel.devices.allocating:
        allocator.start_for(channel)
    if channel.devices.deferred:
        due = now() + deferred.poll_interval(channel)
    unlock_channel(channel)
    return due


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def ask_to_be_woken(channel: Channel) -> cython.void:
    lock(address(channel.mutex))
    if not channel.shut:
        channel.link.watch()
        channel.link.call_for_room()
    unlock_channel(channel)
