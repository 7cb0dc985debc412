"""The socket transport: every lane on one TCP connection."""

import socket
from collections.abc import Mapping

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork, syscalls, tcp
from cython.cimports.pinwire._linux.atomics import load, store, swap
from cython.cimports.pinwire._linux.tcp import POLLOUT
from cython.cimports.pinwire._transport.link import (
    BULK,
    CONTROL,
    FRAME_ALIGNMENT,
    Lane,
    PeerState,
    ZeroCopyOps,
)
from cython.cimports.pinwire._transport.stream import recv_buffer, send_buffer
from cython.cimports.pinwire._transport.stream.base import StreamLink
from cython.cimports.pinwire._transport.stream.framing import MAX_ZCOPY, Prefix
from cython.cimports.pinwire._transport.stream.send_buffer import MAX_UNSENT
from cython.cimports.pinwire._transport.tcp import MIN_ROOM
from cython.cimports.posix.uio import iovec

from pinwire._faults import Fault


@cython.cclass
class SocketLink(StreamLink):
    def __init__(
        self, sock: socket.socket, peer_timeout: float, faults: Mapping[str, Fault], is_self: bool
    ) -> None:
        """Takes over a socket that has finished the handshake."""
        self.name, self.is_self, self.zcopy = "socket", is_self, SocketZeroCopy(self)
        self.open(sock, fork.close_on_fork(sock.fileno()), peer_timeout, faults, 0)
        sock.detach()

    def release(self) -> cython.void:
        self.close()
        fork.close_tracked(self.descriptor)

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        if self.refuses_room():
            return NULL
        frame = send_buffer.reserve(address(self.outgoing), size, send_buffer.limit_of(lane))
        self.waker.wants_room |= frame == NULL
        self.incoming.expects_zcopy |= lane == CONTROL  # most control frames are a CTS
        return frame

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        frame = NULL if self.parted_at else recv_buffer.next_frame(address(self.incoming))
        if frame == NULL or self.incoming.prefix.kind != lane:
            return NULL
        size[0], self.zcopy.left = self.incoming.prefix.size, self.incoming.zcopy_left
        return frame

    def flush(self, urgent: bint) -> bint:
        wrote = StreamLink.flush(self, urgent)
        if self.incoming.ready or self.incoming.in_layer:
            self.waker.wake()  # buffered frames do not make the descriptor readable
        return wrote

    def send_rest(self) -> cython.void:
        outgoing = address(self.outgoing)
        send_buffer.drain(outgoing)
        self.waker.owes_bytes = send_buffer.unsent(outgoing) != 0 and not outgoing.error
        self.waker.rearm()
        self.end_sending()

    # The peer

    def refresh(self) -> PeerState:
        self.retry = self.waker.wants_room = False
        store(address(self.incoming.readable), True)
        recv_buffer.next_frame(address(self.incoming))
        self.noted_state = self.incoming.peer_state
        return self.noted_state

    def poll(self) -> bint:
        if self.poll_buffered() or load(address(self.incoming.in_layer)):
            return True
        events = tcp.look(self.descriptor, self.waker.events())
        if events & ~POLLOUT:
            store(address(self.incoming.readable), True)
        return events != 0

    def part(self) -> cython.void:
        self.waker.wants_room = False

    # Waiting

    def register(self, epoll: cython.int) -> cython.void:
        self.waker.register(epoll)

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        return self.waker.sleep(ticket, ns)

    def watch(self) -> cython.void:
        self.waker.watch()

    def watch_calls(self) -> cython.void:
        """Leaves the socket unwatched: the thread that reads a call will signal `event_fd`."""
        swap(address(self.awaits_call), 1)

    def wake_handlers(self) -> cython.void:
        if swap(address(self.awaits_call), 0):
            syscalls.eventfd_write(self.event_fd, 1)

    def arm_async(self, on: bint) -> bint:
        unheard: bint = not self.waker.async_armed or self.incoming.ready or self.incoming.in_layer
        self.waker.async_armed = on
        self.waker.rearm()
        return on and unheard


@cython.final
@cython.cclass
class SocketZeroCopy(ZeroCopyOps):
    def __init__(self, link: SocketLink) -> None:
        self.link = cast(p_void, link)

    def room(self) -> uint64_t:
        """A frame's length is fixed, so whatever the kernel does not take of it must be copied."""
        descriptor = cast(SocketLink, self.link).descriptor
        room: int64_t = tcp.send_room(descriptor)
        room -= send_buffer.unsent(address(cast(SocketLink, self.link).outgoing))
        if room >= MAX_ZCOPY:
            return MAX_ZCOPY
        # Short frames cost more calls, so it waits until the kernel thinks the room worth using.
        if tcp.look(descriptor, POLLOUT):
            return max(room, cast(int64_t, MIN_ROOM))
        cast(SocketLink, self.link).waker.wants_room = True
        return 0

    def send(self, frame: p_char, runs: pointer[iovec], count: uint64_t, size: uint32_t) -> bint:
        outgoing = address(cast(SocketLink, self.link).outgoing)
        addr = send_buffer.reserve(outgoing, FRAME_ALIGNMENT + size, MAX_UNSENT + size)
        if addr == NULL:
            cast(SocketLink, self.link).waker.wants_room = True
            return False
        memcpy(addr, frame, FRAME_ALIGNMENT)
        send_buffer.commit(outgoing, Prefix(FRAME_ALIGNMENT, BULK, size))
        send_buffer.send_zcopy(outgoing, runs, count)
        cast(SocketLink, self.link).wrote = True
        return not outgoing.error

    def recv(self, runs: pointer[iovec], count: uint64_t) -> uint64_t:
        return recv_buffer.recv_zcopy(address(cast(SocketLink, self.link).incoming), runs, count)
