"""The socket transport: every lane on one TCP connection."""

import socket
from collections.abc import Mapping

import cython
from cython import NULL, address, bint, p_char, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork, tcp
from cython.cimports.pinwire._linux.atomics import store
from cython.cimports.pinwire._linux.tcp import POLLOUT
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT, Lane, PeerState
from cython.cimports.pinwire._transport.stream import recv_buffer, send_buffer
from cython.cimports.pinwire._transport.stream.base import StreamLink
from cython.cimports.pinwire._transport.stream.framing import MAX_ZCOPY, Prefix
from cython.cimports.pinwire._transport.stream.send_buffer import MAX_UNSENT
from cython.cimports.posix.uio import iovec

from pinwire._faults import Fault


@cython.final
@cython.cclass
class SocketLink(StreamLink):
    def __init__(
        self, sock: socket.socket, peer_timeout: float, faults: Mapping[str, Fault], is_self: bool
    ) -> None:
        """Takes over a socket that has finished the handshake."""
        self.name, self.is_self, self.max_zcopy = "socket", is_self, MAX_ZCOPY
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
        return frame

    def send_zcopy(
        self, frame: p_char, runs: pointer[iovec], count: uint64_t, size: uint32_t
    ) -> bint:
        # What the kernel does not take is copied, so it is better to wait until it takes much.
        outgoing = address(self.outgoing)
        place: p_char = NULL
        if tcp.look(self.descriptor, POLLOUT):
            place = send_buffer.reserve(outgoing, FRAME_ALIGNMENT + size, MAX_UNSENT + size)
        if place == NULL:
            self.waker.wants_room = True
            return False
        memcpy(place, frame, FRAME_ALIGNMENT)
        send_buffer.commit(outgoing, Prefix(FRAME_ALIGNMENT, BULK, size))
        send_buffer.send_zcopy(outgoing, runs, count)
        self.wrote = True
        return not outgoing.error

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        frame = NULL if self.parted_at else recv_buffer.next_frame(address(self.incoming))
        if frame == NULL or self.incoming.prefix.kind != lane:
            return NULL
        size[0], self.zcopy_left = self.incoming.prefix.size, self.incoming.zcopy_left
        return frame

    def recv_zcopy(self, runs: pointer[iovec], count: uint64_t) -> uint64_t:
        return recv_buffer.recv_zcopy(address(self.incoming), runs, count)

    def flush(self, urgent: bint) -> bint:
        wrote = StreamLink.flush(self, urgent)
        if self.incoming.ready:
            self.waker.wake()  # the descriptor does not show what is in the buffer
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
        if self.poll_buffered():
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

    def arm_async(self, on: bint) -> bint:
        unheard: bint = not self.waker.async_armed or self.incoming.ready
        self.waker.async_armed = on
        self.waker.rearm()
        return on and unheard
