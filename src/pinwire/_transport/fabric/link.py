"""The libfabric transport: frames in packets, large payloads by reads, and a socket beside them.

The domain's mutex is taken after the connection's lock, and is all that `has_news` needs in order
to drive the provider.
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
    LEAST_READ_BY_HARDWARE,
    LEAST_READ_BY_SOFTWARE,
)
from cython.cimports.pinwire._transport.fabric.mr import Registrar
from cython.cimports.pinwire._transport.fabric.packets import Packets
from cython.cimports.pinwire._transport.fabric.stream import HEADROOM, Carrier
from cython.cimports.pinwire._transport.fabric.wait_set import Sentry
from cython.cimports.pinwire._transport.link import Fate, Lane
from cython.cimports.pinwire._transport.mr_set import Holding, Registered
from cython.cimports.pinwire._transport.stream import send_buffer
from cython.cimports.pinwire._transport.stream.base import StreamLink
from cython.cimports.pinwire._transport.stream.framing import Prefix

from pinwire._options import Options
from pinwire._transport.fabric import providers


@cython.final
@cython.cclass
class FabricLink(StreamLink):
    def __init__(
        self, sock: socket.socket, packets: Packets, options: Options, is_self: bool, dials: bool
    ) -> None:
        """Takes over the control socket, and packets that have greeted the peer."""
        domain = packets.domain
        self.name, self.is_self = "fabric", is_self
        by_hardware: bint = domain.choice.name in providers.RDMA
        self.least_read = LEAST_READ_BY_HARDWARE if by_hardware else LEAST_READ_BY_SOFTWARE
        self.registrar = Registrar(domain, options.cache)
        # The `fi_trywait` of `net` does nothing.
        sentry = Sentry(fork.keep_from_children(sock.fileno()), domain.choice.name == "net")
        try:
            self.open(sock, sentry.descriptor, options.peer_timeout, options.faults, HEADROOM)
            self.carrier = Carrier(packets, sentry, dials, options.faults.get("read_err"))
        except BaseException:
            self.close()
            sentry.release()
            raise
        self.carrier.incoming = address(self.incoming)
        self.carrier.outgoing = address(self.outgoing)
        self.needs_target = domain.needs_local and not self.carrier.reads.asks
        self.mutex = address(domain.mutex)
        sock.detach()

    def release(self) -> cython.void:
        ours: bint = self.carrier.domain.generation == fork.generation
        if ours:
            lock(self.mutex)
        self.carrier.release()
        if ours:
            unlock(self.mutex)
        self.carrier.sentry.release()
        self.close()
        fork.close_kept(self.incoming.fd)
        try:
            self.registrar.close()
        except KeyboardInterrupt:  # it runs Python code, and nobody will call this again
            self.registrar.close()
            _thread.interrupt_main()
        finally:
            self.carrier.domain.close()

    def stats(self) -> dict:
        counters = {
            "provider": self.carrier.domain.choice.name,
            "bytes_read": self.carrier.reads.nbytes,
            "restarts": self.carrier.reads.restarts,
            "failed": bool(self.carrier.sends_by_socket and not self.parted_at and not self.fate()),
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
            self.carrier.drain()
            unlock(self.mutex)
        if send_buffer.unsent(outgoing) + needed > limit:
            self.wants_room = True
            return NULL
        return send_buffer.reserve(outgoing, size, limit)

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        flow = address(self.incoming)
        if not (flow.ready or self.parted_at) or flow.unpoured:
            lock(self.mutex)
            self.carrier.fill()
            unlock(self.mutex)
        if self.parted_at or not flow.ready or flow.prefix.kind != lane:
            return NULL
        size[0] = flow.prefix.size
        return flow.data + flow.head + cython.sizeof(Prefix)

    def send_rest(self) -> cython.void:
        outgoing = address(self.outgoing)
        lock(self.mutex)
        unsent = send_buffer.unsent(outgoing)
        self.carrier.drain()
        self.retry |= self.wants_room and send_buffer.unsent(outgoing) < max(unsent, 1)
        self.retry &= not outgoing.error
        self.is_unfinished = self.carrier.is_unfinished()
        owes: bint = self.carrier.sends_by_socket and self.is_unfinished
        self.carrier.sentry.await_room(owes)
        if self.is_awaited() or self.carrier.must_retry():
            self.carrier.arm()
        unlock(self.mutex)
        if self.incoming.ready or self.retry:
            self.waker.wake()  # the descriptor does not show what is in the buffer
        if self.waker.delegated != (self.delegated or owes):
            self.waker.delegated = self.delegated or owes
            self.waker.rearm()
        self.end_sending()

    def is_awaited(self) -> bint:
        """Whether a thread relies on the descriptor, whose news another may take from it."""
        return self.delegated or load(address(self.waker.watched)) or self.sleepers != 0

    # The peer

    def refresh(self) -> Fate:
        self.retry = self.wants_room = False
        lock(self.mutex)
        if self.slept or not (self.incoming.ready or self.carrier.packets.is_readable()):
            self.carrier.progress(self.slept)
        self.slept = False
        self.carrier.take_note()
        self.carrier.fill()
        unlock(self.mutex)
        self.noted_fate = self.incoming.fate
        return self.noted_fate

    def has_news(self) -> bint:
        if self.has_news_in_hand():
            return True
        lock(self.mutex)
        news = self.carrier.has_news()
        if not news:
            self.carrier.progress(False)
            news = self.carrier.has_news()
            if news and self.is_awaited():
                self.carrier.sentry.ring_in(1)
        unlock(self.mutex)
        return news

    def hear(self) -> cython.void:
        self.slept = True
        StreamLink.hear(self)

    def part(self) -> cython.void:
        lock(self.mutex)
        self.carrier.divert()
        self.carrier.leave_fabric()
        self.carrier.sentry.silence()
        unlock(self.mutex)
        self.wants_room = self.retry = False

    def is_acknowledged(self) -> bint:
        """Until `part`, the socket says nothing of what went in packets."""
        return self.parted_at != 0 and StreamLink.is_acknowledged(self)

    # Waiting

    def enrol(self, epoll: cython.int) -> cython.void:
        self.delegated = True
        self.waker.enrol(epoll)
        self.carrier.sentry.enrol(epoll)
        self.carrier.sentry.ring_in(1)  # the handshake may have taken in the first packets

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        lock(self.mutex)
        self.sleepers += 1
        self.carrier.arm()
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
        self.carrier.arm()
        unlock(self.mutex)

    def delegate(self, on: bint) -> bint:
        unheard: bint = not self.delegated or self.incoming.ready
        lock(self.mutex)
        self.delegated = on
        if on:
            self.carrier.arm()
        unlock(self.mutex)
        self.waker.delegated = on or self.carrier.sentry.wants_room
        self.waker.rearm()
        return on and unheard

    # Reads

    def hold(self, pieces: pointer[Piece], count: cython.size_t, shown: bint) -> Holding:
        return self.registrar.hold(pieces, count, shown)

    def forget(self, holding: Holding) -> cython.int:
        self.registrar.forget(holding)
        return 0

    def show(self) -> int64_t:
        lock(self.mutex)
        epoch = self.carrier.reads.show()
        unlock(self.mutex)
        return epoch

    def hide(self, epoch: int64_t, may_be_read: bint) -> cython.void:
        lock(self.mutex)
        self.carrier.reads.follow()
        if self.is_current(epoch) and may_be_read:
            self.carrier.reads.withdraw()
        elif self.is_current(epoch):
            self.carrier.reads.shown -= 1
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
            outcome = self.carrier.reads.start(target, size, local, source, key)
        unlock(self.mutex)
        return outcome

    def count_reads(self, epoch: int64_t) -> cython.int:
        lock(self.mutex)
        count: cython.int = self.carrier.reads.pending if self.is_current(epoch) else -1
        unlock(self.mutex)
        return count

    def stop_reading(self, epoch: int64_t) -> cython.void:
        lock(self.mutex)
        self.carrier.reads.refused_since = 0
        if self.is_current(epoch) and self.carrier.reads.pending:
            self.carrier.reads.restart()
        unlock(self.mutex)

    def is_current(self, epoch: int64_t) -> bint:
        return epoch >= 0 and cython.cast(uint64_t, epoch) == self.carrier.packets.epoch
