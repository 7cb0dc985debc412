"""One epoll descriptor for all that can wake a link: its socket, completion queues and timer."""

import os

import cython
from cython import bint, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._linux import fork, syscalls
from cython.cimports.pinwire._linux.syscalls import EPOLL_BATCH
from cython.cimports.pinwire._transport.fabric.domain import Port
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
    def __init__(self, socket: cython.int, by_edge: bint) -> None:
        self.by_edge = by_edge
        self.socket, self.descriptor, self.timer = socket, -1, -1
        try:
            self.descriptor = kept(syscalls.epoll_create1(syscalls.EPOLL_CLOEXEC))
            self.timer = kept(new_timer())
            for fd in (socket, self.timer):
                if epoll_set(self.descriptor, EPOLL_CTL_ADD, fd, EPOLLIN, fd):
                    kept(-1)
        except BaseException:
            self.release()
            raise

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
        if not self.due or due < self.due:
            self.due = due
            set_timer(self.timer, ns)

    def forget_edges(self) -> cython.void:
        ignored = cython.declare(cython.int[EPOLL_BATCH])
        if self.by_edge:
            syscalls.epoll_wait(self.descriptor, ignored, 0)

    def silence(self) -> cython.void:
        if self.due:
            self.due = 0
            set_timer(self.timer, 0)


@cython.cfunc
@cython.exceptval(-1, check=False)
def kept(fd: cython.int) -> cython.int:
    if fd < 0:
        raise OSError(errno.errno, os.strerror(errno.errno))
    return fork.close_on_fork(fd)
