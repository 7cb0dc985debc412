"""RDMA reads of the peer's memory, which use a port of their own.

A posted read cannot be cancelled, and a software provider serves the peer's reads from memory that
may since have been freed. So a side that abandons a transfer closes this port, which stops the
reads in both directions, and starts the next epoch. Each packet carries the epoch, so the peer
follows, and a rendezvous message of an earlier epoch is streamed instead. The caller holds the
domain's mutex.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._transport.fabric import ofi
from cython.cimports.pinwire._transport.fabric.domain import complete
from cython.cimports.pinwire._transport.fabric.packets import (
    ASK,
    MAX_READS,
    NAME,
    READY,
    Packets,
    ReadRequest,
)
from cython.cimports.pinwire._transport.fabric.rma import (
    CONNECTING_NS,
    MAX_FAILURES,
    MAX_PENDING_BYTES,
    MAX_REST_NS,
    Read,
)
from cython.cimports.pinwire._transport.fabric.wait_set import FabricWaitSet
from cython.cimports.pinwire._transport.fabric.workarounds import read_by_write
from cython.cimports.pinwire._transport.mr_set import Registered
from cython.cimports.pinwire._util.fault import fires, load_injector

from pinwire._transport.fabric import providers


@cython.final
@cython.cclass
class Reads:
    def __init__(
        self, packets: Packets, wait_set: FabricWaitSet, dials: bint, fault: object
    ) -> None:
        """`dials` is true on the one side that sends the first message to each new port."""
        self.packets, self.domain, self.wait_set, self.dials = (
            packets,
            packets.domain,
            wait_set,
            dials,
        )
        self.pushes = self.domain.choice.name in providers.SOFTWARE
        self.asks = self.pushes and providers.version() < (2, 0)
        load_injector(address(self.errors), fault)

    def open(self) -> bint:
        port = address(self.port)
        if not port.name_size and self.failures < MAX_FAILURES:
            # A completion queue takes a descriptor, so on verbs both ports use one.
            beside = NULL if self.domain.shared == NULL else address(self.packets.port)
            failed: bint = self.domain.open_port(port, self.dials, beside) != 0
            if not failed:
                self.wait_set.add(port)
            if not (failed or self.dials or port.borrows_queue):
                spare, descriptor = self.packets.spare, self.packets.descriptor
                context = address(self.greeting)
                failed = (
                    ofi.fi_recv(port.ep, spare, 8, descriptor, ofi.FI_ADDR_UNSPEC, context) != 0
                )
            if failed:
                self.failures = MAX_FAILURES
        return self.failures < MAX_FAILURES

    def allow_reads(self) -> int64_t:
        """Counts a message that the peer may read. Returns its epoch, or -1 if reads are off."""
        if (self.rest and now() < self.rests_until) or not self.open():
            return -1
        self.readable += 1
        self.tell()
        return self.packets.epoch

    def advance(self, thorough: bint) -> cython.void:
        """Follows the peer's epoch, connects to its port, and drives ours if it has work."""
        self.follow()
        if self.told != READY and self.failures < MAX_FAILURES:
            self.connect()
        if not self.port.name_size or not (thorough or self.is_busy()):
            return
        entries = cython.declare(ofi.fi_cq_data_entry[MAX_READS])
        error: cython.int = 0
        if self.port.borrows_queue:
            count, error = self.packets.ended_read_count, self.packets.read_error
            memcpy(entries, self.packets.ended_reads, count * sizeof(ofi.fi_cq_data_entry))
            self.packets.ended_read_count = 0
        else:
            count = complete(address(self.port), entries, MAX_READS, address(error))
        if self.pushes and self.readable and self.told == READY and not error:
            error = not read_by_write.serve(self.packets, address(self.port), address(self.port))
        if error:
            self.fail()
            return
        for index in range(count):
            if entries[index].flags & ofi.FI_REMOTE_CQ_DATA:
                entries[index].op_context = self.reads + entries[index].data % MAX_READS
            if entries[index].op_context == address(self.greeting):
                self.port.is_connected = True
                self.tell()
                continue
            before = self.pending_bytes
            self.end(cast(pointer[Read], entries[index].op_context))
            self.nbytes += before - self.pending_bytes
            self.ended += 1
            self.failures = 0

    def follow(self) -> cython.void:
        if self.packets.peer_epoch > self.packets.epoch:
            self.enter(self.packets.peer_epoch)

    def connect(self) -> cython.void:
        port, name = address(self.port), address(self.packets.peer_name)
        if name.kind and name.port == self.packets.epoch >> 32 and not self.knows_peer:
            self.knows_peer = self.open() and not self.domain.introduce(port, name.bytes, name.size)
            if not self.knows_peer:
                self.failures = MAX_FAILURES
                self.restart()
                return
        code: cython.ssize_t = self.domain.connect(port) if self.knows_peer else 0
        if code and code != -ofi.FI_EAGAIN:
            self.fail()
            return
        self.tell()
        if self.is_dialling():
            spare, descriptor = self.packets.spare, self.packets.descriptor
            code = ofi.fi_send(port.ep, spare, 8, descriptor, port.peer, address(self.greeting))
            self.has_dialled = code == 0

    def tell(self) -> cython.void:
        kind: cython.int = READY if self.knows_peer and self.port.is_connected else NAME
        if not self.port.name_size or self.told == kind or self.failures >= MAX_FAILURES:
            return
        if self.packets.post(kind, self.port.name, self.port.name_size):
            self.told = kind

    def is_busy(self) -> bint:
        return self.pending or self.readable or self.refused_since != 0

    def is_dialling(self) -> bint:
        """Whether an FI_EP_RDM port has yet to send the message that makes it connect."""
        is_due: bint = self.dials and self.knows_peer and not self.has_dialled
        return is_due and not self.port.borrows_queue and self.is_busy()

    def is_connecting(self) -> bint:
        """Whether the port needs progress that no event will ask for."""
        if self.port.borrows_queue:
            return self.knows_peer and self.told != READY and self.is_busy()
        return self.is_dialling()

    def is_ready(self) -> bint:
        """Both sides must have sent READY, as EFA serves only peers whose address it has."""
        return self.told == READY and self.packets.peer_name.kind == READY

    def start(
        self,
        target: p_char,
        size: uint64_t,
        local: pointer[Registered],
        source: uint64_t,
        key: uint64_t,
    ) -> cython.int:
        """Returns 0, -EAGAIN, or -EIO once the epoch is over."""
        if self.failures >= MAX_FAILURES:
            return -errno.EIO
        if not self.is_ready():
            return self.refuse()
        if self.pending == MAX_READS or self.pending_bytes >= MAX_PENDING_BYTES:
            return -errno.EAGAIN
        read: pointer[Read] = self.reads
        while read.busy:
            read += 1
        request = cython.declare(ofi.MrRequest)
        descriptor: p_void = NULL if local == NULL else local.descriptor
        code: cython.ssize_t = -errno.EIO if fires(address(self.errors)) else 0
        if (self.asks or (local == NULL and self.domain.needs_local)) and not code:
            ofi.ask_for_span(address(request), cast(uint64_t, target), size)
            request.attr.access = ofi.FI_REMOTE_WRITE if self.asks else ofi.FI_READ
            code = self.domain.register(address(request), address(read.region))
            if code:
                read.region = NULL
            else:
                descriptor = ofi.fi_mr_desc(read.region)
        read.busy, read.size = True, size
        self.pending += 1
        self.pending_bytes += size
        port = address(self.port)
        if not code and self.asks:
            code = self.ask(read, target, source, key)
        elif not code:
            code = ofi.fi_read(port.ep, target, size, descriptor, port.peer, source, key, read)
        if not code:
            self.refused_since = 0
            return 0
        self.end(read)
        if code == -errno.ENOMEM and self.pending:  # their targets may be using up `ulimit -l`
            return -errno.EAGAIN
        if code == -ofi.FI_EAGAIN:
            return -errno.EAGAIN if self.pending else self.refuse()
        self.fail()
        return -errno.EIO

    def ask(
        self, read: pointer[Read], target: p_char, source: uint64_t, key: uint64_t
    ) -> cython.ssize_t:
        ask = ReadRequest(self.packets.epoch >> 32, read - self.reads, read.size, source, key, 0, 0)
        ask.target = cast(uint64_t, target) if self.domain.by_address else 0
        ask.target_key = ofi.fi_mr_key(read.region)
        sent = self.packets.post(ASK, cast(p_char, address(ask)), sizeof(ReadRequest))
        return 0 if sent else -ofi.FI_EAGAIN

    def end(self, read: pointer[Read]) -> cython.void:
        if not (self.reads <= read < self.reads + MAX_READS and read.busy):
            return
        if read.region != NULL:
            self.domain.deregister(read.region)
        read.region, read.busy = NULL, False
        self.pending -= 1
        self.pending_bytes -= read.size

    def refuse(self) -> cython.int:
        """Returns -EAGAIN, or fails after CONNECTING_NS, as the provider may never connect."""
        self.refused_since = self.refused_since or now()
        if now() - self.refused_since < CONNECTING_NS:
            return -errno.EAGAIN
        self.failures += 1
        self.restart()
        return -errno.EIO

    def fail(self) -> cython.void:
        self.failures += 1
        self.enter(((self.packets.epoch >> 32) + 1) << 32)

    def withdraw(self) -> cython.void:
        """Ends the epoch because a send was withdrawn.

        A new port takes up to 0.1 s to set up, so a sender that withdraws often streams for a
        while.
        """
        if self.told == READY:
            is_often: bint = now() < self.rests_until + MAX_REST_NS // 2
            self.rest = min(4 * self.rest + 50_000_000, MAX_REST_NS) if is_often else 0
            self.rests_until = now() + self.rest
        self.restart()

    def restart(self) -> cython.void:
        """Starts the next epoch, and keeps the port if no read can have used it yet.

        Only such a port may be accepting a connection, and closing it then would crash libfabric
        1.17.
        """
        epoch = self.packets.epoch
        self.enter(((epoch >> 32) + 1) << 32 if self.told == READY else epoch + 1)

    def enter(self, epoch: uint64_t) -> cython.void:
        if epoch >> 32 != self.packets.epoch >> 32:
            self.close()
        self.packets.epoch, self.readable, self.refused_since = epoch, 0, 0
        self.restarts += 1
        self.packets.tidy()

    def give_up(self) -> cython.void:
        """Disables reads permanently. No packet is sent: the peer finds out from the socket."""
        if self.told == READY:
            self.close()
        self.wait_set.remove(address(self.port))
        self.failures, self.readable, self.refused_since = MAX_FAILURES, 0, 0
        self.packets.epoch += 1
        self.packets.told_epoch = self.packets.epoch

    def close(self) -> cython.void:
        self.wait_set.remove(address(self.port))
        borrowed_queue = self.port.borrows_queue
        self.domain.close_port(address(self.port))
        while borrowed_queue and self.packets.reap():  # the closed port's reads end with errors
            pass
        self.packets.ended_read_count = self.packets.read_error = 0
        index: cython.int
        for index in range(MAX_READS):
            self.end(self.reads + index)
        self.told = self.knows_peer = self.has_dialled = 0
