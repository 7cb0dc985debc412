"""What the remote transports share: frames in a stream of bytes each way, and a TCP socket.

The socket carries at least the end of each stream, and reveals a dead peer or a silent host.
"""

import cython
from cython import NULL, address, bint, cast, p_char
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.pinwire._linux import tcp
from cython.cimports.pinwire._linux.atomics import load
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._transport.link import (
    CLOSED,
    DELIVERED,
    UNDELIVERED,
    UNDER_WAY,
    Delivery,
    Lane,
    Link,
    PeerState,
)
from cython.cimports.pinwire._transport.stream import keepalive, recv_buffer, send_buffer
from cython.cimports.pinwire._transport.stream.base import REPLY_TIMEOUT
from cython.cimports.pinwire._transport.stream.framing import PEER_STATE, Prefix
from cython.cimports.pinwire._transport.stream.recv_buffer import IN_CAPACITY
from cython.cimports.pinwire._transport.stream.send_buffer import OUT_CAPACITY
from cython.cimports.pinwire._transport.stream.waker import Waker
from cython.cimports.pinwire._util.fault import fires, load_injector
from cython.cimports.posix import mman


@cython.cclass
class StreamLink(Link):
    def open(
        self,
        sock: object,
        descriptor: cython.int,
        peer_timeout: cython.double,
        faults: object,
        headroom: cython.size_t,
    ) -> cython.int:
        """Sets up the buffers, the waker and the keepalive.

        `descriptor` becomes readable at each event from the peer. `headroom` bytes are left free
        before the send buffer.
        """
        load_injector(address(self.full_ring), faults.get("ring_full"))
        keepalive.start(address(self.silence), sock, peer_timeout)
        self.incoming.fd = self.outgoing.fd = sock.fileno()
        self.waker = Waker(descriptor)
        self.descriptor, self.event_fd = descriptor, self.waker.event_fd
        # Use fresh pages: most are never touched, and padding cannot leak old heap data to the
        # peer.
        size: cython.size_t = IN_CAPACITY + headroom + OUT_CAPACITY
        flags: cython.int = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS
        memory = mman.mmap(NULL, size, mman.PROT_READ | mman.PROT_WRITE, flags, -1, 0)
        if memory == mman.MAP_FAILED:
            self.waker.release()
            raise MemoryError(f"cannot allocate {size} bytes for a connection's frames")
        self.incoming.data, self.buffers_size = cast(p_char, memory), size
        self.outgoing.data = self.incoming.data + IN_CAPACITY + headroom
        return 0

    def close(self) -> cython.void:
        """Undoes `open`, if that succeeded."""
        if self.buffers_size:
            mman.munmap(self.incoming.data, self.buffers_size)
            self.waker.release()

    # Frames

    def refuses_room(self) -> bint:
        """Whether an injected fault makes this `reserve` fail."""
        refuses = fires(address(self.full_ring))
        self.retry |= refuses
        return refuses

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        send_buffer.commit(address(self.outgoing), Prefix(size, lane, 0))
        self.wrote = True

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        recv_buffer.consume(address(self.incoming))

    def flush(self, urgent: bint) -> bint:
        wrote, self.wrote = self.wrote, False
        self.send_rest()
        return wrote

    def send_rest(self) -> cython.void:
        """A subclass sends what it can of the send buffer, and then calls `end_sending`."""

    def end_sending(self) -> cython.void:
        """Shuts down our half of the socket, once the end of the stream has been sent."""
        if (
            self.parted_at
            and not self.half_closed
            and not send_buffer.unsent(address(self.outgoing))
        ):
            self.half_closed = True
            tcp.shutdown(self.outgoing.fd, tcp.SHUT_WR)  # this wakes the peer's progress thread

    # The peer

    def peer_state(self) -> PeerState:
        return load(address(self.incoming.peer_state))

    def poll_buffered(self) -> bint:
        """The part of `poll` that takes no system call."""
        peer_state = load(address(self.incoming.peer_state))
        if load(address(self.incoming.ready)) or self.retry:
            return True
        return peer_state >= CLOSED or peer_state != self.noted_state

    def read_socket(self) -> cython.void:
        self.send_rest()
        if self.parted_at:
            recv_buffer.discard(address(self.incoming))

    def tick(self) -> cython.void:
        if not self.is_silent and keepalive.has_stopped(address(self.silence), self.incoming.fd):
            self.is_silent = True
            tcp.shutdown(self.incoming.fd, tcp.SHUT_RDWR)  # every waiter then sees end of file

    def announce(self, peer_state: PeerState) -> cython.void:
        if send_buffer.reserve(address(self.outgoing), 0, OUT_CAPACITY) != NULL:
            send_buffer.commit(address(self.outgoing), Prefix(0, PEER_STATE + peer_state, 0))
        if peer_state >= CLOSED:
            self.part()
            self.parted_at = now()
        self.read_socket()

    def part(self) -> cython.void:
        """Tells a subclass that the end of the stream is queued, and no more room is needed."""

    def delivery(self) -> Delivery:
        self.read_socket()
        if self.parted_at:
            self.tick()
        taken = self.is_acknowledged()
        incoming, outgoing = address(self.incoming), address(self.outgoing)
        if self.is_silent or means_silence(incoming.error) or means_silence(outgoing.error):
            return DELIVERED if taken else UNDELIVERED
        if incoming.ended or not self.parted_at:
            return DELIVERED  # a peer that has gone needs nothing more
        return DELIVERED if taken and now() > self.parted_at + REPLY_TIMEOUT else UNDER_WAY

    def is_acknowledged(self) -> bint:
        """Whether the peer's kernel has every byte. The FIN, which counts as one, may be left."""
        outgoing = address(self.outgoing)
        return not send_buffer.unsent(outgoing) and tcp.unacknowledged(outgoing.fd) <= 1

    # Waiting

    def prepare_sleep(self) -> uint32_t:
        return load(address(self.waker.count))

    def wake_waiters(self) -> cython.void:
        self.waker.wake()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def means_silence(error: cython.int) -> bint:
    """Whether the kernel ended the connection because it could not reach the other host."""
    return error not in (0, errno.ECONNRESET, errno.EPIPE, errno.EBADMSG)
