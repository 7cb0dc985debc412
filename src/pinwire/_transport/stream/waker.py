"""Sleeping and waking, for a link that learns of the peer's events only from a descriptor.

One sleeper, the leader, polls the descriptor, and the followers wait on a futex. The progress
thread listens for input only while it is armed or the link is watched, so a caller that spins wakes
no thread.
"""

import os

import cython
from cython import address, bint, cast
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork, syscalls, tcp
from cython.cimports.pinwire._linux.atomics import add, fence, load, lock, swap, unlock
from cython.cimports.pinwire._linux.tcp import POLLIN, POLLOUT
from cython.cimports.pinwire._transport.stream import alarm_pool
from cython.cimports.pinwire._transport.stream.waker import NAP_WITHOUT_ALARM


@cython.final
@cython.cclass
class Waker:
    def __init__(self, descriptor: cython.int) -> None:
        self.descriptor = descriptor
        self.event_fd = self.alarm = self.epoll = -1
        try:
            self.event_fd = fork.close_on_fork(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            self.alarm = fork.close_on_fork(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        except BaseException:
            self.release()
            raise

    def use_alarm_pool(self) -> cython.int:
        """Saves a descriptor, at the cost of a lock for each sleep. Call it before the first."""
        fork.close_tracked(self.alarm)
        self.alarm = -1
        alarm_pool.join()
        self.borrows_alarm, self.generation = True, fork.generation
        return 0

    def release(self) -> cython.void:
        fork.close_tracked(self.event_fd)
        if not self.borrows_alarm:
            fork.close_tracked(self.alarm)
        elif self.generation == fork.generation:
            alarm_pool.leave()
        self.event_fd = self.alarm = -1
        self.borrows_alarm = False

    def register(self, epoll: cython.int) -> cython.void:
        """Called just before the descriptor is added to `epoll` for input."""
        self.epoll, self.armed, self.async_armed = epoll, POLLIN, True

    def events(self) -> cython.int:
        return POLLIN | POLLOUT if self.wants_room or self.owes_bytes else POLLIN

    def rearm(self) -> cython.void:
        """Updates the events that the progress thread waits for. Call it after a flag changes."""
        lock(address(self.guard))
        wanted: cython.int = POLLOUT if self.owes_bytes else 0
        if self.async_armed or load(address(self.watched)):
            wanted = self.events()
        if wanted != self.armed:
            self.armed = wanted
            tcp.epoll_change(self.epoll, self.descriptor, wanted)
        unlock(address(self.guard))
        fence()  # pairs with the one in `sleep`; on Arm the lock is no full fence
        if self.wants_room and self.blind_to_room:
            syscalls.eventfd_write(self.alarm, 1)

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        add(address(self.followers), 1)
        if swap(address(self.leader), 1):
            interrupted = syscalls.futex_wait(address(self.count), ticket, ns)
            add(address(self.followers), -1)
            return interrupted
        add(address(self.followers), -1)
        outcome: cython.int = 0
        rings: uint64_t = 0
        if self.borrows_alarm:
            self.alarm = alarm_pool.borrow()
            if self.alarm < 0:
                ns = min(ns, cast(int64_t, NAP_WITHOUT_ALARM))
        self.blind_to_room = True
        # Either we see `wants_room`, or `rearm` sees `blind_to_room`. Either we see the new
        # `count`, or `wake` sees the alarm.
        fence()
        events = self.events()
        self.blind_to_room = not events & POLLOUT
        if load(address(self.count)) == ticket:
            outcome = tcp.await_events(self.descriptor, events, self.alarm, ns)
        self.blind_to_room = False
        if outcome > 0:
            tcp.eventfd_read(self.alarm, address(rings))
        if self.borrows_alarm:
            alarm, self.alarm = self.alarm, -1
            alarm_pool.give_back(alarm)
        swap(address(self.leader), 0)
        if load(address(self.followers)):  # a follower must become the leader
            add(address(self.count), 1)
            syscalls.futex_wake(address(self.count))
        return outcome < 0

    def watch(self) -> cython.void:
        if not swap(address(self.watched), 1):
            self.rearm()

    def wake(self) -> cython.void:
        add(address(self.count), 1)
        if load(address(self.followers)):
            syscalls.futex_wake(address(self.count))
        if load(address(self.leader)):
            fence()  # pairs with the one in `sleep`
            syscalls.eventfd_write(self.alarm, 1)
        if load(address(self.watched)) and swap(address(self.watched), 0):
            syscalls.eventfd_write(self.event_fd, 1)
