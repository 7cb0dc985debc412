"""The socket transport: every lane on one TCP connection."""

import socket
from collections.abc import Mapping

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork, tcp
from cython.cimports.pinwire._linux.atomics import load, store
from cython.cimports.pinwire._linux.calls import now
from cython.cimports.pinwire._linux.tcp import POLLOUT
from cython.cimports.pinwire._transport import inflow, keepalive, outflow
from cython.cimports.pinwire._transport.dice import fires, load_dice
from cython.cimports.pinwire._transport.inflow import IN_CAPACITY
from cython.cimports.pinwire._transport.link import (
    BULK,
    CLOSED,
    CONTROL,
    DELIVERED,
    FRAME_ALIGNMENT,
    UNDELIVERED,
    UNDER_WAY,
    Delivery,
    Fate,
    Lane,
    Link,
)
from cython.cimports.pinwire._transport.outflow import KEPT_FOR_FATES, MOST_UNSENT, OUT_CAPACITY
from cython.cimports.pinwire._transport.sockets import REPLY_PATIENCE
from cython.cimports.pinwire._transport.waker import Waker
from cython.cimports.pinwire._transport.wire import FATE, MOST_POURED, Prefix
from cython.cimports.posix import mman
from cython.cimports.posix.uio import iovec

from pinwire._faults import Fault

BUFFERS = cython.declare(cython.size_t, cast(cython.size_t, IN_CAPACITY) + OUT_CAPACITY)


@cython.final
@cython.cclass
class SocketLink(Link):
    def __init__(
        self, sock: socket.socket, peer_timeout: float, faults: Mapping[str, Fault], is_self: bool
    ) -> None:
        """Takes over a socket that has finished the handshake."""
        self.name, self.is_self, self.most_poured = "socket", is_self, MOST_POURED
        load_dice(address(self.full_ring), faults.get("ring_full"))
        keepalive.start(address(self.pulse), sock, peer_timeout)
        self.descriptor = fork.keep_from_children(sock.fileno())
        self.waker = Waker(self.descriptor)
        # Fresh pages: most are never touched, and padding cannot show the peer our old heap.
        flags: cython.int = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS
        memory = mman.mmap(NULL, BUFFERS, mman.PROT_READ | mman.PROT_WRITE, flags, -1, 0)
        if memory == mman.MAP_FAILED:
            self.waker.release()
            raise MemoryError(f"cannot allocate {BUFFERS} bytes for a socket's buffers")
        self.incoming.data = cast(p_char, memory)
        self.outgoing.data = self.incoming.data + IN_CAPACITY
        self.incoming.fd = self.outgoing.fd = sock.detach()
        self.bell = self.waker.bell

    def release(self) -> cython.void:
        mman.munmap(self.incoming.data, BUFFERS)
        fork.close_kept(self.descriptor)
        self.waker.release()

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        if fires(address(self.full_ring)):
            self.retry = True
            return NULL
        limit: uint32_t = OUT_CAPACITY - KEPT_FOR_FATES if lane == CONTROL else MOST_UNSENT
        frame = outflow.reserve(address(self.outgoing), size, limit)
        self.waker.wants_room |= frame == NULL
        return frame

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        outflow.commit(address(self.outgoing), Prefix(size, lane, 0))
        self.wrote = True

    def pour(self, frame: p_char, runs: pointer[iovec], count: uint64_t, size: uint32_t) -> bint:
        # What the kernel does not take is copied, so it is better to wait until it takes much.
        outgoing = address(self.outgoing)
        place: p_char = NULL
        if tcp.look(self.descriptor, POLLOUT):
            place = outflow.reserve(outgoing, FRAME_ALIGNMENT + size, MOST_UNSENT + size)
        if place == NULL:
            self.waker.wants_room = True
            return False
        memcpy(place, frame, FRAME_ALIGNMENT)
        outflow.commit(outgoing, Prefix(FRAME_ALIGNMENT, BULK, size))
        outflow.pour(outgoing, runs, count)
        self.wrote = True
        return not outgoing.error

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        frame = NULL if self.parted_at else inflow.next_frame(address(self.incoming))
        if frame == NULL or self.incoming.prefix.kind != lane:
            return NULL
        size[0], self.unpoured = self.incoming.prefix.size, self.incoming.unpoured
        return frame

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        inflow.consume(address(self.incoming))

    def take_poured(self, runs: pointer[iovec], count: uint64_t) -> uint64_t:
        return inflow.take_poured(address(self.incoming), runs, count)

    def flush(self, urgent: bint) -> bint:
        wrote, self.wrote = self.wrote, False
        self.send_rest()
        if self.incoming.ready:
            self.waker.wake()  # the descriptor does not show what is in the buffer
        return wrote

    def send_rest(self) -> cython.void:
        outgoing = address(self.outgoing)
        outflow.drain(outgoing)
        self.waker.owes_bytes = outflow.unsent(outgoing) != 0 and not outgoing.error
        self.waker.rearm()
        if self.parted_at and not self.half_closed and not outflow.unsent(outgoing):
            self.half_closed = True
            tcp.shutdown(self.descriptor, tcp.SHUT_WR)  # which calls the peer's progress thread

    # The peer

    def fate(self) -> Fate:
        return load(address(self.incoming.fate))

    def refresh(self) -> Fate:
        self.retry = self.waker.wants_room = False
        store(address(self.incoming.readable), True)
        inflow.next_frame(address(self.incoming))
        self.noted_fate = self.incoming.fate
        return self.noted_fate

    def has_news(self) -> bint:
        fate = self.fate()
        if load(address(self.incoming.ready)) or self.retry:
            return True
        if fate >= CLOSED or fate != self.noted_fate:
            return True
        events = tcp.look(self.descriptor, self.waker.events())
        if events & ~POLLOUT:
            store(address(self.incoming.readable), True)
        return events != 0

    def hear(self) -> cython.void:
        self.send_rest()
        if self.parted_at:
            inflow.discard(address(self.incoming))

    def tick(self) -> cython.void:
        if not self.is_silent and keepalive.has_stopped(address(self.pulse), self.descriptor):
            self.is_silent = True
            tcp.shutdown(self.descriptor, tcp.SHUT_RDWR)  # every waiter then reads the end

    def announce(self, fate: Fate) -> cython.void:
        if outflow.reserve(address(self.outgoing), 0, OUT_CAPACITY) != NULL:
            outflow.commit(address(self.outgoing), Prefix(0, FATE + fate, 0))
        if fate >= CLOSED:
            self.parted_at, self.waker.wants_room = now(), False
        self.hear()

    def delivery(self) -> Delivery:
        self.hear()
        if self.parted_at:
            self.tick()
        outgoing = address(self.outgoing)
        taken: bint = not outflow.unsent(outgoing) and tcp.unacknowledged(self.descriptor) <= 1
        if self.is_silent or means_silence(self.incoming.error) or means_silence(outgoing.error):
            return DELIVERED if taken else UNDELIVERED
        if self.incoming.ended or not self.parted_at:
            return DELIVERED  # or else the peer has gone, and wants nothing more
        return DELIVERED if taken and now() > self.parted_at + REPLY_PATIENCE else UNDER_WAY

    # Waiting

    def enrol(self, epoll: cython.int) -> cython.void:
        self.waker.enrol(epoll)

    def prepare_sleep(self) -> uint32_t:
        return load(address(self.waker.count))

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        return self.waker.sleep(ticket, ns)

    def watch(self) -> cython.void:
        self.waker.watch()

    def delegate(self, on: bint) -> bint:
        unheard: bint = not self.waker.delegated or self.incoming.ready
        self.waker.delegated = on
        self.waker.rearm()
        return on and unheard

    def wake_own(self) -> cython.void:
        self.waker.wake()


def means_silence(error: cython.int) -> bint:
    """Whether the kernel ended the connection without a word from the other host."""
    return error != 0 and error != errno.ECONNRESET and error != errno.EPIPE
