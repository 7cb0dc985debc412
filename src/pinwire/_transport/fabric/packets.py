"""A stream of bytes each way, sent as packets between registered buffers.

A packet is sent only when the peer has posted a buffer for it, because some providers stall on an
unexpected message and others buffer them without limit. The caller holds the domain's mutex.
"""

import os

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._transport.fabric import library, ofi
from cython.cimports.pinwire._transport.fabric.domain import MAX_NAME, FabricDomain, complete
from cython.cimports.pinwire._transport.fabric.packets import (
    ASK,
    BYTES,
    INBOUND,
    KEPT,
    MAX_ASKS,
    MAX_INJECTED,
    MAX_READS,
    NAME,
    NOTHING,
    OUTBOUND,
    PACKET,
    PINNED_PACKET,
    READY,
    WINDOW,
    PacketHeader,
    ReadRequest,
    Slot,
)
from cython.cimports.pinwire._util.fault import fires
from cython.cimports.posix import mman

from pinwire.errors import ProtocolError


@cython.final
@cython.cclass
class Packets:
    def __init__(self, domain: FabricDomain, dials: bint) -> None:
        """Takes no lock, because no other thread can be using the domain yet.

        `dials` is true on one of the two sides.
        """
        self.domain = domain
        self.token = int.from_bytes(os.urandom(8))
        # Only a completion shows that a card's path works, and an injected packet has none.
        if not domain.by_hardware:
            most = domain.choice.info.tx_attr.inject_size
            self.most_injected = min(most, cast(cython.size_t, MAX_INJECTED))
        self.packet_size = PINNED_PACKET if domain.by_hardware else PACKET
        size = self.memory_size = (INBOUND + OUTBOUND + 1) * self.packet_size
        access = mman.PROT_READ | mman.PROT_WRITE
        memory = mman.mmap(NULL, size, access, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
        if memory == mman.MAP_FAILED:
            raise MemoryError(f"cannot allocate {size} bytes for a connection's packets")
        self.memory = cast(p_char, memory)
        self.spare = self.memory + size - self.packet_size
        if domain.by_hardware:  # a fork would have to copy these pages, or share them with the card
            mman.madvise(memory, size, mman.MADV_DONTFORK)
        index: cython.int
        for index in range(INBOUND):
            self.inbound[index].data = self.memory + index * self.packet_size
        for index in range(OUTBOUND):
            self.outbound[index].data = self.memory + (INBOUND + index) * self.packet_size
        request = cython.declare(ofi.MrRequest)
        ofi.ask_for_span(address(request), cast(uint64_t, memory), size)
        request.attr.access = ofi.FI_SEND | ofi.FI_RECV
        code = domain.register(address(request), address(self.region))
        if code:
            self.region = NULL
            raise library.error_of("fi_mr_regattr", code)
        self.descriptor = ofi.fi_mr_desc(self.region)
        with cython.nogil:
            code = domain.open_port(address(self.port), dials, NULL)
        if code:
            raise library.error_of(self.port.failed_call.decode(), code)

    def __dealloc__(self) -> None:
        if self.domain is not None and self.domain.generation == fork.generation:
            self.close()

    def close(self) -> cython.void:
        self.domain.close_port(address(self.port))
        if self.region != NULL:
            self.domain.deregister(self.region)
        if self.memory != NULL:
            mman.munmap(self.memory, self.memory_size)
        self.region, self.memory = NULL, NULL

    @property
    def card(self) -> bytes:
        """The token and the address that the peer needs in order to send to this side."""
        return int(self.token).to_bytes(8) + self.port.name[: self.port.name_size]

    def set_peer(self, card: bytes) -> None:
        self.peer_token, name = int.from_bytes(card[:8]), card[8:]
        start: p_char = name
        size: cython.size_t = len(name)
        with cython.nogil:
            code = self.domain.introduce(address(self.port), start, size)
        if code and self.domain.shared == NULL:
            raise ProtocolError("the peer sent an address that libfabric does not accept")
        self.error = -code

    def greet(self) -> bool:
        """Advances the first exchange of packets, and returns True once it is done.

        Providers connect on demand, and only while both sides drive progress.
        """
        with cython.nogil:
            code = -self.error or self.domain.connect(address(self.port))
            if not code:
                self.poll()
                if not self.others:
                    self.post(NOTHING, b"", 0)
            elif code == -ofi.FI_EAGAIN and self.port.ep != NULL:
                self.tidy()  # a card that finds no receive posted retries only much later
        if code and code != -ofi.FI_EAGAIN:
            raise library.error_of("fi_connect", code)
        if self.error:
            raise library.error_of("first message", self.error)
        is_done: bint = self.has_heard and self.others and not self.in_flight
        self.port.is_connected |= is_done
        return bool(is_done)

    def write(self, data: p_char, size: uint64_t) -> uint64_t:
        """Returns how many of the bytes it took, perhaps 0."""
        done: uint64_t = 0
        if not self.is_writable():
            self.poll()
        while done < size and self.is_writable():
            part: uint64_t = min(size - done, self.packet_size - sizeof(PacketHeader))
            if not self.post(BYTES, data + done, part):
                break
            self.sent += 1
            done += part
        self.written += done
        if self.in_flight:
            self.poll()  # most sends have completed by now, and then need no later progress
        return done

    def post(self, kind: cython.int, data: p_char, size: cython.size_t) -> bint:
        """Sends one packet. Returns False if it must be retried, or if the provider has failed."""
        slot: pointer[Slot] = self.outbound + self.sent % KEPT
        if kind != BYTES:
            slot = self.outbound + KEPT + self.others % (OUTBOUND - KEPT)
        if slot.busy or self.error:
            return False
        cast(pointer[PacketHeader], slot.data)[0] = PacketHeader(
            self.peer_token, self.epoch, self.taken, self.sent, kind
        )
        memcpy(slot.data + sizeof(PacketHeader), data, size)
        size += sizeof(PacketHeader)
        slot.start, slot.end = sizeof(PacketHeader), size
        # An injected packet has no completion to wait for, so it must be sure to find room.
        injects: bint = size <= self.most_injected and not self.large_unread and self.others
        port = address(self.port)
        code: cython.ssize_t = 0
        if kind == BYTES and fires(address(self.losses)):
            injects = True  # so that nothing waits for its completion
        elif injects:
            code = ofi.fi_inject(port.ep, slot.data, size, port.peer)
        else:
            code = ofi.fi_send(port.ep, slot.data, size, self.descriptor, port.peer, slot)
        self.refused = code == -ofi.FI_EAGAIN
        if code:
            self.error = 0 if self.refused else -code
            return False
        if not injects:
            slot.busy = True
            self.in_flight += 1
        self.others += kind != BYTES
        if kind == BYTES and size > self.most_injected:
            self.large_unread = cast(uint16_t, self.sent - self.acknowledged) + 1
        self.reported, self.told_epoch = self.taken, self.epoch
        return True

    def copy_unread(self, end: p_char) -> p_char:
        """Copies the unacknowledged bytes to just before `end`, and returns where they start."""
        number: uint16_t = self.sent
        while number != self.acknowledged:
            number -= 1
            slot: pointer[Slot] = self.outbound + number % KEPT
            end -= slot.end - slot.start
            memcpy(end, slot.data + slot.start, slot.end - slot.start)
        return end

    def read(self, into: p_char, size: uint64_t) -> uint64_t:
        """Copies out bytes that `poll` has already received, and returns how many, perhaps 0."""
        done: uint64_t = 0
        while done < size and self.is_readable():
            slot: pointer[Slot] = self.inbound + self.first % INBOUND
            length: uint64_t = min(size - done, cast(uint64_t, slot.end - slot.start))
            memcpy(into + done, slot.data + slot.start, length)
            slot.start += length
            done += length
            self.tidy()
        self.read_so_far += done
        return done

    def poll(self) -> cython.void:
        self.reap()
        self.tidy()

    def reap(self) -> cython.int:
        """Handles some completions, and returns how many."""
        entries = cython.declare(ofi.fi_cq_data_entry[32])
        error: cython.int = 0
        is_connected: bint = self.domain.shared != NULL
        count = complete(address(self.port), entries, 32, address(error))
        for index in range(count):
            slot = cast(pointer[Slot], entries[index].op_context)
            self.completions += 1
            if self.inbound <= slot < self.inbound + INBOUND:
                # On an FI_EP_RDM endpoint anyone can make a receive fail, so that is ignored.
                self.error = self.error or (error if is_connected else 0)
                self.arrive(slot, entries[index].len)
            elif self.outbound <= slot < self.outbound + OUTBOUND:
                self.error = self.error or error
                self.in_flight -= slot.busy
                self.sends_ended += 1
                slot.busy = False
            elif is_connected and slot != NULL and self.ended_read_count < MAX_READS:
                self.read_error = self.read_error or error
                self.ended_reads[self.ended_read_count] = entries[index]
                self.ended_read_count += 1
            else:
                self.error = self.error or error
        return count

    def arrive(self, slot: pointer[Slot], size: cython.size_t) -> cython.void:
        header = cast(pointer[PacketHeader], slot.data)
        slot.busy = slot.counted = slot.start = slot.end = 0
        if not sizeof(PacketHeader) <= size <= self.packet_size or header.token != self.token:
            return
        self.has_heard, self.peer_epoch = True, max(self.peer_epoch, header.epoch)
        freed: uint16_t = header.taken - self.acknowledged
        if freed <= cast(uint16_t, self.sent - self.acknowledged):  # completions may be reordered
            self.acknowledged = header.taken
            self.large_unread -= min(self.large_unread, cast(uint32_t, freed))
        name = address(self.peer_name)
        if header.kind == BYTES:
            slot.start, slot.end, slot.counted = sizeof(PacketHeader), size, True
            slot.number = header.sent
        elif header.kind == ASK and size == sizeof(PacketHeader) + sizeof(ReadRequest):
            memcpy(self.asks + self.asks_heard % MAX_ASKS, header + 1, sizeof(ReadRequest))
            self.asks_heard += 1
            # A peer has at most MAX_ASKS requests outstanding, so any older one was for a port that
            # has since closed.
            if self.asks_heard - self.asks_served > MAX_ASKS:
                self.asks_served += 1
        elif NAME <= header.kind <= READY and size - sizeof(PacketHeader) <= MAX_NAME:
            port: uint64_t = header.epoch >> 32
            if port > name.port or (port == name.port and header.kind == READY):
                name.kind = 0
            if port >= name.port and not name.kind:
                name.port, name.kind, name.size = port, header.kind, size - sizeof(PacketHeader)
                memcpy(name.bytes, header + 1, name.size)

    def tidy(self) -> cython.void:
        """Reposts the buffers that have been read, and reports credit or a new epoch when due."""
        slot: pointer[Slot] = self.inbound + self.first % INBOUND
        while self.first < self.posted and not slot.busy and slot.start == slot.end:
            self.taken += slot.counted
            self.first += 1
            slot = self.inbound + self.first % INBOUND
        if self.first < self.posted and not (slot.busy or self.is_readable()):
            self.error = self.error or errno.EILSEQ  # a packet was lost or overtaken
        size = self.packet_size
        while self.posted < self.first + INBOUND and not self.error:
            slot = self.inbound + self.posted % INBOUND
            code = ofi.fi_recv(
                self.port.ep, slot.data, size, self.descriptor, ofi.FI_ADDR_UNSPEC, slot
            )
            if code:
                self.error = 0 if code == -ofi.FI_EAGAIN else -code
                break
            slot.busy = True
            self.posted += 1
        unreported: uint16_t = self.taken - self.reported
        if unreported >= WINDOW // 4 or self.epoch != self.told_epoch or self.refused:
            self.post(NOTHING, b"", 0)

    def is_readable(self) -> bint:
        slot: pointer[Slot] = self.inbound + self.first % INBOUND
        if self.first == self.posted or slot.busy:
            return False
        return not slot.counted or slot.number == self.taken

    def is_writable(self) -> bint:
        unread: uint16_t = self.sent - self.acknowledged
        return unread < WINDOW and not self.outbound[self.sent % KEPT].busy
