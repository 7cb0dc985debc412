"""Carries a link's two streams of frames in packets, and their ends over the control socket.

No provider reports that a message has safely reached a stopped peer, but TCP does. So a side that
closes resends all unacknowledged data over the socket, preceded by the stream offset at which that
data starts. The same happens if the provider fails. The caller holds the domain's mutex.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.pinwire._linux import fork, syscalls, tcp
from cython.cimports.pinwire._linux.atomics import store
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._transport.fabric.packets import Packets
from cython.cimports.pinwire._transport.fabric.rma import Reads
from cython.cimports.pinwire._transport.fabric.stream import (
    LISTEN_EVERY,
    MAX_NAP,
    MIN_NAP,
    Stall,
)
from cython.cimports.pinwire._transport.fabric.wait_set import FabricWaitSet
from cython.cimports.pinwire._transport.link import CLOSED, GARBLED
from cython.cimports.pinwire._transport.stream import recv_buffer, send_buffer
from cython.cimports.pinwire._transport.stream.recv_buffer import IN_CAPACITY


@cython.final
@cython.cclass
class FabricStream:
    def __init__(
        self, packets: Packets, wait_set: FabricWaitSet, dials: bint, fault: object
    ) -> None:
        self.packets, self.domain, self.wait_set = packets, packets.domain, wait_set
        self.reads = Reads(packets, wait_set, dials, fault)
        wait_set.add(address(packets.port))

    def release(self) -> cython.void:
        if self.domain.generation == fork.generation:
            self.reads.close()
            self.packets.close()

    # Events

    def progress(self, thorough: bint) -> cython.void:
        """Drives the provider. It touches neither buffer, so the domain's mutex is enough."""
        if not self.has_ended:
            self.packets.poll()
            self.reads.advance(thorough)
        time = now()
        if thorough or self.sends_by_socket or time >= self.listen_at:
            self.listen_at = time + LISTEN_EVERY
            self.called = tcp.look(self.incoming.fd, tcp.POLLIN) != 0

    def poll(self) -> bint:
        if self.called:
            return True
        if self.sends_by_socket:
            if self.wait_set.wants_room and tcp.look(self.outgoing.fd, tcp.POLLOUT):
                return True
        elif self.packets.error or (
            send_buffer.unsent(self.outgoing)
            and self.packets.is_writable()
            and not self.packets.refused
        ):
            return True
        if self.must_retry() and (not self.wait_set.due or now() >= self.wait_set.due):
            return True
        if self.state_of_reads() != self.noted_reads:
            return True
        return not self.has_ended and self.packets.is_readable()

    def check_path(self, timeout: int64_t) -> cython.void:
        """Gives up on a card that has completed nothing for `timeout` ns.

        The peer's card answers even if its process is stopped. Should a provider need that process,
        the connection merely goes on over its socket.
        """
        ended, pending = self.packets.sends_ended, self.packets.in_flight
        if has_stalled(address(self.stalled_sends), ended, pending, timeout):
            self.packets.error = self.packets.error or errno.ETIMEDOUT
        if has_stalled(address(self.stalled_reads), self.reads.ended, self.reads.pending, timeout):
            self.reads.fail()

    def take_note(self) -> cython.void:
        self.noted_reads = self.state_of_reads()
        self.wait_set.silence()

    def state_of_reads(self) -> uint64_t:
        """Returns a number that grows whenever the state of the RDMA reads changes."""
        return 2 * (self.packets.epoch + self.reads.ended) + self.reads.is_ready()

    def is_unfinished(self) -> bint:
        """Whether data that was sent still needs this side to make progress."""
        if send_buffer.unsent(self.outgoing) and not self.outgoing.error:
            return True
        # A queue pair finishes its sends by itself.
        in_flight: bint = self.packets.in_flight and self.domain.shared == NULL
        return not self.sends_by_socket and (in_flight or self.packets.refused)

    def must_retry(self) -> bint:
        if self.sends_by_socket:
            return False
        if self.reads.readable and self.packets.asks_served < self.packets.asks_heard:
            return True
        return self.packets.refused or self.reads.refused_since != 0 or self.reads.is_connecting()

    def arm(self) -> cython.void:
        """Makes the wait set's descriptor readable at the next event, or now if one is pending."""
        if self.has_ended:
            return
        port, reading = address(self.packets.port), address(self.reads.port)
        quiet: bint = False
        for _ in range(4):
            self.wait_set.forget_edges()
            quiet = self.domain.may_sleep(port) and self.domain.may_sleep(reading)
            before = self.packets.completions
            self.progress(not quiet)
            quiet &= self.packets.completions == before
            if quiet:
                break
        blind: bint = not port.has_descriptor or (
            self.reads.is_busy() and not (reading.has_descriptor or reading.borrows_queue)
        )
        if blind or not quiet or self.must_retry():
            nap: int64_t = max((now() - self.active_at) // 8, cast(int64_t, MIN_NAP))
            self.wait_set.ring_in(min(nap, cast(int64_t, MAX_NAP)))
        if self.poll():
            self.wait_set.ring_in(1)

    # Receiving

    def fill(self) -> cython.void:
        """Moves the next frame into the receive buffer, if `progress` has found one."""
        buffer = self.incoming
        if not self.has_ended:
            self.fill_from_packets()
        if (
            self.called
            and not (buffer.ready or self.receives_by_socket)
            and buffer.peer_state < CLOSED
        ):
            self.listen()
        if self.receives_by_socket:
            buffer.readable |= self.called
            self.called = False
            recv_buffer.next_frame(buffer)
        if buffer.zcopy_left:  # zero-copy frames are valid only on the TCP transport
            buffer.ready = buffer.zcopy_left = 0
            store(address(buffer.peer_state), GARBLED)

    def fill_from_packets(self) -> cython.void:
        buffer = self.incoming
        while not (buffer.ready or buffer.zcopy_left) and buffer.peer_state < CLOSED:
            if not self.packets.is_readable():
                return
            if buffer.head:
                memmove(buffer.data, buffer.data + buffer.head, buffer.tail - buffer.head)
                buffer.head, buffer.tail = 0, buffer.tail - buffer.head
            room: uint32_t = min(IN_CAPACITY - buffer.tail, 32 << 10)
            buffer.tail += self.packets.read(buffer.data + buffer.tail, room)
            self.active_at = now()
            recv_buffer.parse(buffer)

    def listen(self) -> cython.void:
        """Reads the peer's stream offset from the socket, and skips what packets have delivered."""
        buffer = self.incoming
        ignored = cython.declare(cython.char[16384])
        while True:
            into: p_char = cast(p_char, address(self.resent_from)) + self.resent_from_size
            wanted: uint64_t = sizeof(uint64_t) - self.resent_from_size
            if not wanted:
                if self.resent_from > self.packets.read_so_far:
                    store(address(buffer.peer_state), GARBLED)
                    return
                into, wanted = ignored, min(self.packets.read_so_far - self.resent_from, 16384)
            if not wanted:
                self.receives_by_socket = True
                return
            size = syscalls.recv(buffer.fd, into, wanted, syscalls.MSG_DONTWAIT)
            if size < 0 and (errno.errno == errno.EAGAIN or errno.errno == errno.EINTR):
                self.called = False
                return
            if size <= 0:
                break
            if into == ignored:
                self.resent_from += size
            else:
                self.resent_from_size += size
                self.divert()
                self.leave_fabric()
        buffer.error = buffer.error or (errno.errno if size < 0 else 0)
        for _ in range(0 if self.has_ended else 8):  # a dead peer's packets may still arrive
            self.packets.poll()
        if self.has_ended or not self.packets.is_readable():
            self.leave_fabric()
            buffer.ended = self.receives_by_socket = True
            recv_buffer.parse(buffer)

    # Sending

    def drain(self) -> cython.void:
        buffer = self.outgoing
        if self.packets.error:
            self.divert()
        if self.sends_by_socket:
            send_buffer.drain(buffer)
        elif send_buffer.unsent(buffer) and not self.has_ended:
            sent = self.packets.write(buffer.data + buffer.head, send_buffer.unsent(buffer))
            buffer.head += sent
            if buffer.head == buffer.tail:
                buffer.head = buffer.tail = 0
            if sent:
                self.active_at = now()

    def divert(self) -> cython.void:
        """Switches this side's sending to the socket, starting with the unacknowledged bytes."""
        buffer = self.outgoing
        if self.sends_by_socket:
            return
        self.sends_by_socket = True
        self.reads.give_up()
        first = self.packets.copy_unread(buffer.data + buffer.head)
        position: uint64_t = self.packets.written - (buffer.data + buffer.head - first)
        first -= sizeof(uint64_t)
        memcpy(first, address(position), sizeof(uint64_t))
        # The buffer now starts earlier, by a whole number of words.
        shift: uint32_t = (max(buffer.data - first, 0) + 7) & ~7
        buffer.data -= shift
        buffer.head, buffer.tail = first - buffer.data, buffer.tail + shift

    def leave_fabric(self) -> cython.void:
        """Stops reading packets. The port stays open, so that ours in flight still arrive."""
        if not self.has_ended:
            self.has_ended = True
            self.reads.give_up()
            self.wait_set.remove(address(self.packets.port))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_stalled(
    stall: pointer[Stall], count: uint64_t, pending: uint32_t, timeout: int64_t
) -> bint:
    time = now()
    if count != stall.count or not pending or not stall.since:
        stall.count, stall.since = count, time if pending else 0
    elif time - stall.since > timeout:
        stall.since = 0
        return True
    return False
