"""The libfabric transport sends frames in packets, and moves large payloads by RDMA reads.

It also keeps a TCP control socket. The domain's mutex is taken after the connection's lock, and is
the only lock that `poll` needs to drive the provider.
"""

import _thread
import socket

import cython
from cython import NULL, address, bint, p_char, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import load, lock, unlock
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._transport.fabric.link import (
    MIN_READ_BY_HARDWARE,
    MIN_READ_BY_SOFTWARE,
)
from cython.cimports.pinwire._transport.fabric.mr import Registrar
from cython.cimports.pinwire._transport.fabric.packets import Packets
from cython.cimports.pinwire._transport.fabric.stream import HEADROOM, FabricStream
from cython.cimports.pinwire._transport.fabric.wait_set import FabricWaitSet
from cython.cimports.pinwire._transport.link import Lane, PeerState, RdmaOps
from cython.cimports.pinwire._transport.mr_set import MrSet, Registered
from cython.cimports.pinwire._transport.stream import send_buffer
from cython.cimports.pinwire._transport.stream.base import StreamLink
from cython.cimports.pinwire._transport.stream.framing import Prefix
from cython.cimports.pinwire._util.fault import load_injector

from pinwire._options import Options


@cython.final
@cython.cclass
class FabricLink(StreamLink):
    def __init__(
        self, sock: socket.socket, packets: Packets, options: Options, is_self: bool, dials: bool
    ) -> None:
        """Takes over the control socket and `packets`, whose `greet` must have finished."""
        domain = packets.domain
        self.name, self.is_self = "fabric", is_self
        self.registrar = Registrar(domain, options.cache)
        wait_set = FabricWaitSet(fork.close_on_fork(sock.fileno()), domain)
        try:
            self.open(sock, wait_set.descriptor, options.peer_timeout, options.faults, HEADROOM)
            self.waker.use_alarm_pool()
            wait_set.adopt(self.event_fd)
            self.byte_stream = FabricStream(
                packets, wait_set, dials, options.faults.get("read_err")
            )
        except BaseException:
            self.close()
            wait_set.release()
            raise
        load_injector(address(packets.losses), options.faults.get("packet_lost"))
        self.byte_stream.incoming = address(self.incoming)
        self.byte_stream.outgoing = address(self.outgoing)
        self.rdma = FabricRdma(self.byte_stream, self.registrar)
        self.mutex = address(domain.mutex)
        sock.detach()

    def release(self) -> cython.void:
        ours: bint = self.byte_stream.domain.generation == fork.generation
        if ours:
            lock(self.mutex)
        self.byte_stream.release()
        if ours:
            unlock(self.mutex)
        self.byte_stream.wait_set.release()
        self.close()
        fork.close_tracked(self.incoming.fd)
        try:
            self.registrar.close()
        except KeyboardInterrupt:  # `close` runs Python code, and `release` is not retried
            self.registrar.close()
            _thread.interrupt_main()
        finally:
            self.byte_stream.domain.close()

    def stats(self) -> dict:
        counters = {
            "provider": self.byte_stream.domain.choice.name,
            "card": self.byte_stream.domain.choice.card,
            "bytes_read": self.byte_stream.reads.nbytes,
            "restarts": self.byte_stream.reads.restarts,
            "failed": bool(
                self.byte_stream.sends_by_socket and not self.parted_at and not self.peer_state()
            ),
        }
        return {"fabric": counters, "registration_cache": self.registrar.stats()}

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        if self.refuses_room():
            return NULL
        outgoing = address(self.outgoing)
        limit, needed = send_buffer.limit_of(lane), send_buffer.room_for(size)
        if send_buffer.unsent(outgoing) + needed > min(limit, 64 << 10):
            lock(self.mutex)
            self.byte_stream.drain()
            unlock(self.mutex)
        if send_buffer.unsent(outgoing) + needed > limit:
            self.wants_room = True
            return NULL
        return send_buffer.reserve(outgoing, size, limit)

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        buffer = address(self.incoming)
        if not (buffer.ready or self.parted_at) or buffer.zcopy_left:
            lock(self.mutex)
            self.byte_stream.fill()
            unlock(self.mutex)
        if self.parted_at or not buffer.ready or buffer.prefix.kind != lane:
            return NULL
        size[0] = buffer.prefix.size
        return buffer.data + buffer.head + cython.sizeof(Prefix)

    def send_rest(self) -> cython.void:
        outgoing = address(self.outgoing)
        lock(self.mutex)
        unsent = send_buffer.unsent(outgoing)
        self.byte_stream.drain()
        self.retry |= self.wants_room and send_buffer.unsent(outgoing) < max(unsent, 1)
        self.retry &= not outgoing.error
        self.is_unfinished = self.byte_stream.is_unfinished()
        owes: bint = self.byte_stream.sends_by_socket and self.is_unfinished
        self.byte_stream.wait_set.await_room(owes)
        if self.is_awaited() or self.byte_stream.must_retry():
            self.byte_stream.arm()
        unlock(self.mutex)
        if self.incoming.ready or self.retry:
            self.waker.wake()  # buffered frames do not make the descriptor readable
        if self.waker.async_armed != (self.async_armed or owes):
            self.waker.async_armed = self.async_armed or owes
            self.waker.rearm()
        self.end_sending()

    def is_awaited(self) -> bint:
        """Whether a thread waits on the descriptor, and would miss an event that we consume."""
        return self.async_armed or load(address(self.waker.watched)) or self.sleepers != 0

    # The peer

    def refresh(self) -> PeerState:
        self.retry = self.wants_room = False
        lock(self.mutex)
        if self.slept or not (self.incoming.ready or self.byte_stream.packets.is_readable()):
            self.byte_stream.progress(self.slept)
        self.slept = False
        self.byte_stream.take_note()
        self.byte_stream.fill()
        unlock(self.mutex)
        self.noted_state = self.incoming.peer_state
        return self.noted_state

    def poll(self) -> bint:
        if self.poll_buffered():
            return True
        lock(self.mutex)
        has_event = self.byte_stream.poll()
        if not has_event:
            self.byte_stream.progress(False)
            has_event = self.byte_stream.poll()
            if has_event and self.is_awaited():
                self.byte_stream.wait_set.ring_in(1)
        unlock(self.mutex)
        return has_event

    def tick(self) -> cython.void:
        StreamLink.tick(self)
        if not self.byte_stream.domain.by_hardware:  # it takes the same path as the socket
            return
        lock(self.mutex)
        is_pending: bint = self.byte_stream.packets.in_flight or self.byte_stream.reads.pending
        if is_pending and not self.byte_stream.sends_by_socket:
            self.byte_stream.progress(False)
            # A read may stall first and then a packet, and the rest is left for the ticks.
            self.byte_stream.check_path(self.silence.timeout_ns // 3)
            if self.is_awaited():
                self.byte_stream.arm()
        unlock(self.mutex)

    def read_socket(self) -> cython.void:
        self.slept = True
        StreamLink.read_socket(self)

    def part(self) -> cython.void:
        lock(self.mutex)
        self.byte_stream.divert()
        self.byte_stream.leave_fabric()
        self.byte_stream.wait_set.silence()
        unlock(self.mutex)
        self.wants_room = self.retry = False

    def is_acknowledged(self) -> bint:
        """Before `part`, the socket's acknowledgements do not cover the data sent in packets."""
        return self.parted_at != 0 and StreamLink.is_acknowledged(self)

    # Waiting

    def register(self, epoll: cython.int) -> cython.void:
        self.async_armed = True
        self.waker.register(epoll)
        self.byte_stream.wait_set.register(epoll)
        self.byte_stream.wait_set.ring_in(1)  # the handshake may have taken in the first packets

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        lock(self.mutex)
        self.sleepers += 1
        self.byte_stream.arm()
        unlock(self.mutex)
        interrupted = self.waker.sleep(ticket, ns)
        lock(self.mutex)
        self.sleepers -= 1
        self.slept = True
        unlock(self.mutex)
        return interrupted

    def watch(self) -> cython.void:
        self.waker.watch()
        lock(self.mutex)
        self.byte_stream.arm()
        unlock(self.mutex)

    def arm_async(self, on: bint) -> bint:
        unheard: bint = not self.async_armed or self.incoming.ready
        lock(self.mutex)
        self.async_armed = on
        if on:
            self.byte_stream.arm()
        unlock(self.mutex)
        self.waker.async_armed = on or self.byte_stream.wait_set.wants_room
        self.waker.rearm()
        return on and unheard


@cython.final
@cython.cclass
class FabricRdma(RdmaOps):
    def __init__(self, byte_stream: FabricStream, registrar: Registrar) -> None:
        domain = byte_stream.domain
        self.byte_stream, self.registrar = byte_stream, registrar
        self.mutex = address(domain.mutex)
        self.min_read = MIN_READ_BY_HARDWARE if domain.by_hardware else MIN_READ_BY_SOFTWARE
        self.needs_target = domain.needs_local and not byte_stream.reads.asks

    def hold(self, pieces: pointer[Piece], count: cython.size_t, for_peer: bint) -> MrSet:
        return self.registrar.hold(pieces, count, for_peer)

    def forget(self, mrs: MrSet) -> cython.int:
        self.registrar.forget(mrs)
        return 0

    def allow_reads(self) -> int64_t:
        lock(self.mutex)
        epoch = self.byte_stream.reads.allow_reads()
        unlock(self.mutex)
        return epoch

    def end_reads(self, epoch: int64_t, may_be_read: bint) -> cython.void:
        lock(self.mutex)
        self.byte_stream.reads.follow()
        if self.is_current(epoch) and may_be_read:
            self.byte_stream.reads.withdraw()
        elif self.is_current(epoch):
            self.byte_stream.reads.readable -= 1
        unlock(self.mutex)

    def read(
        self,
        epoch: int64_t,
        target: p_char,
        size: uint64_t,
        local: pointer[Registered],
        source: uint64_t,
        key: uint64_t,
    ) -> cython.int:
        outcome: cython.int = -errno.EIO
        lock(self.mutex)
        if self.is_current(epoch):
            outcome = self.byte_stream.reads.start(target, size, local, source, key)
        unlock(self.mutex)
        return outcome

    def count_reads(self, epoch: int64_t) -> cython.int:
        lock(self.mutex)
        count: cython.int = self.byte_stream.reads.pending if self.is_current(epoch) else -1
        unlock(self.mutex)
        return count

    def stop_reading(self, epoch: int64_t) -> cython.void:
        lock(self.mutex)
        self.byte_stream.reads.refused_since = 0
        if self.is_current(epoch) and self.byte_stream.reads.pending:
            self.byte_stream.reads.restart()
        unlock(self.mutex)

    def is_current(self, epoch: int64_t) -> bint:
        return epoch >= 0 and cython.cast(uint64_t, epoch) == self.byte_stream.packets.epoch
