"""One epoll descriptor for all that can wake a link: its socket, completion queues and timer.

To ring at once, the set asks for room in an eventfd, which always has some. That leaves the timer
for naps, which are rare on verbs, so there it is open only during one.
"""

import os

import cython
from cython import bint, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._linux import fork, syscalls
from cython.cimports.pinwire._linux.syscalls import EPOLL_BATCH
from cython.cimports.pinwire._transport.fabric.domain import FabricDomain, Port
from cython.cimports.pinwire._transport.fabric.wait_set import (
    EPOLL_CTL_ADD,
    EPOLL_CTL_DEL,
    EPOLL_CTL_MOD,
    EPOLLET,
    EPOLLIN,
    EPOLLOUT,
    EPOLLRDHUP,
    epoll_set,
    new_timer,
    set_timer,
)


@cython.final
@cython.cclass
class FabricWaitSet:
    def __init__(self, socket: cython.int, domain: FabricDomain) -> None:
        # In the `net` provider `fi_trywait` does nothing, so its descriptors are edge-triggered.
        self.by_edge = domain.choice.name == "net"
        self.keeps_timer = not domain.choice.is_connected
        self.socket, self.descriptor, self.timer = socket, -1, -1
        try:
            self.descriptor = kept(syscalls.epoll_create1(syscalls.EPOLL_CLOEXEC))
            if epoll_set(self.descriptor, EPOLL_CTL_ADD, socket, EPOLLIN, socket):
                kept(-1)
            if self.keeps_timer and not self.open_timer():
                kept(-1)
        except BaseException:
            self.release()
            raise

    def adopt(self, event_fd: cython.int) -> cython.int:
        """Gives the set an eventfd to ring by. It never reads or writes that."""
        self.writable = event_fd
        if epoll_set(self.descriptor, EPOLL_CTL_ADD, event_fd, 0, event_fd):
            kept(-1)
        return 0

    def release(self) -> cython.void:
        fork.close_tracked(self.descriptor)
        fork.close_tracked(self.timer)
        self.descriptor = self.timer = -1

    def register(self, epoll: cython.int) -> cython.void:
        """Makes the end of the peer's stream wake the progress thread, even if it is not armed."""
        epoll_set(epoll, EPOLL_CTL_ADD, self.socket, EPOLLRDHUP | EPOLLET, self.descriptor)

    def add(self, port: pointer[Port]) -> cython.void:
        if port.has_descriptor:
            events: cython.uint = EPOLLIN | EPOLLET if self.by_edge else EPOLLIN
            failed = epoll_set(self.descriptor, EPOLL_CTL_ADD, port.descriptor, events, 0)
            port.has_descriptor = not failed

    def remove(self, port: pointer[Port]) -> cython.void:
        if port.has_descriptor:
            epoll_set(self.descriptor, EPOLL_CTL_DEL, port.descriptor, 0, 0)
            port.has_descriptor = False

    def await_room(self, wanted: bint) -> cython.void:
        if wanted != self.wants_room:
            self.wants_room = wanted
            events: cython.uint = EPOLLIN | EPOLLOUT if wanted else EPOLLIN
            epoll_set(self.descriptor, EPOLL_CTL_MOD, self.socket, events, 0)

    def ring_in(self, ns: int64_t) -> cython.void:
        due = syscalls.now() + ns
        if self.rings_now or (self.due and due >= self.due):
            return
        self.due = due
        if ns > 1 and (self.timer >= 0 or self.open_timer()):
            self.is_timed = True
            set_timer(self.timer, ns)
        else:  # so a process that is out of descriptors polls
            self.rings_now = True
            epoll_set(self.descriptor, EPOLL_CTL_MOD, self.writable, EPOLLOUT, 0)

    def open_timer(self) -> bint:
        timer = new_timer()
        if timer < 0:
            return False
        if fork.try_close_on_fork(timer) and not epoll_set(
            self.descriptor, EPOLL_CTL_ADD, timer, EPOLLIN, timer
        ):
            self.timer = timer
            return True
        fork.close_tracked(timer)
        return False

    def forget_edges(self) -> cython.void:
        ignored = cython.declare(cython.int[EPOLL_BATCH])
        if self.by_edge:
            syscalls.epoll_wait(self.descriptor, ignored, 0)

    def silence(self) -> cython.void:
        if self.rings_now:
            epoll_set(self.descriptor, EPOLL_CTL_MOD, self.writable, 0, 0)
        if self.is_timed and self.keeps_timer:
            set_timer(self.timer, 0)
        elif self.is_timed:
            timer, self.timer = self.timer, -1
            epoll_set(self.descriptor, EPOLL_CTL_DEL, timer, 0, 0)  # a child may hold a copy
            fork.close_tracked(timer)
        self.due = self.is_timed = self.rings_now = 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def kept(fd: cython.int) -> cython.int:
    if fd < 0:
        raise OSError(errno.errno, os.strerror(errno.errno))
    return fork.close_on_fork(fd)
