"""The sender writes the payload into DATA frames, and the receiver copies it out of them.

This works on every link, and any other method can fall back to it. On a link without shared memory
a send has succeeded once its last DATA frame is with the link, and the receive completes on that
frame alone, so neither side waits for a stopped peer to agree.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._memory.storages import have_moved
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, send_control
from cython.cimports.pinwire._protocol.op import VIA_STREAM, Op
from cython.cimports.pinwire._protocol.rndv.method import (
    BLOCKED,
    IF_FASTEST,
    LIKELY_FASTEST,
    NO,
    NO_WORK,
    SEND_FAILED,
    SENT_ALL,
    SENT_SOME,
    SOURCE_SHARED,
    YES,
    Method,
    RndvTransfer,
    Step,
    install,
    landed,
    next_control,
)
from cython.cimports.pinwire._protocol.rndv.stream import FAILED, FULL, MIN_ZCOPY, zcopy_left
from cython.cimports.pinwire._protocol.rndv.tuner import MIN_LARGE, MIN_NONTEMPORAL
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT, MAX_ZCOPY_RUNS
from cython.cimports.posix.uio import iovec


@cython.final
@cython.cclass
class Stream(Method):
    """Streams in one of three variants, which differ in which copy, if any, is non-temporal."""

    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        if transfer.source == SOURCE_SHARED:
            return NO
        if not transfer.is_tuned:
            return YES if self.number == wire.STREAM else NO
        nbytes = transfer.op.nbytes
        if self.number == wire.STREAM:
            return LIKELY_FASTEST if nbytes < MIN_NONTEMPORAL else NO
        if self.number == wire.STREAM_NONTEMPORAL:
            return IF_FASTEST
        # A smaller target could stay in the cache for its reader, a gain that timing misses.
        return LIKELY_FASTEST if nbytes >= MIN_LARGE else NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        request(channel, transfer, self.number, 0, transfer.fallback)
        return landed(0)

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return NO_WORK

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        # After RDMA reads the receiver asks for an empty frame at the end of the payload.
        in_place: bint = not cts.offset or (op.send.map_size != 0 and cts.offset == op.nbytes)
        if channel.remote and (self.number != wire.STREAM or cts.value or not in_place):
            return b"a CTS for a method that needs the same host"
        return NULL

    def sends(self, cts: pointer[ControlFrame]) -> bint:
        return True

    def send(self, channel: Channel, op: pointer[Op], chunks: cython.int) -> cython.int:
        cts = address(op.send.cts)
        cts.kind = wire.DATA  # each DATA frame starts with a copy of this struct
        nontemporal: bint = self.number == wire.STREAM_NONTEMPORAL
        how = layout.GATHER_NONTEMPORAL if nontemporal else layout.GATHER
        for turn in range(chunks):
            left = op.send.cts_end - cts.offset
            if left == 0 and not channel.remote:  # only a remote peer needs an empty frame
                return SENT_ALL
            size: int64_t = 0 if channel.link.zcopy is None else send_zcopy(channel, op, left)
            size = size or send_chunk(channel, op, left, how)
            if size == FAILED:
                return SEND_FAILED
            if size == FULL:
                return SENT_SOME if turn else BLOCKED
            cts.offset += size
            if cts.offset == op.send.cts_end:
                return SENT_ALL
            if size > wire.CHUNK:
                break
        return SENT_SOME


def request(
    channel: Channel,
    transfer: pointer[RndvTransfer],
    method: cython.int,
    size: uint64_t,
    reason: cython.int,
) -> cython.void:
    """Asks for the next `size` bytes in DATA frames or, if that is 0, for all the rest."""
    transfer.streaming, transfer.is_committed = True, channel.remote != 0
    transfer.stream_end = transfer.moved + size if size else transfer.op.nbytes
    nontemporal: bint = method == wire.STREAM_NONTEMPORAL_TARGET
    transfer.scatter = layout.SCATTER_NONTEMPORAL if nontemporal else layout.SCATTER
    cts = next_control(channel, transfer, wire.CTS)
    cts.method, cts.offset, cts.value, cts.fallback = method, transfer.moved, size, reason
    send_control(channel, address(cts))


def prefill(channel: Channel, op: pointer[Op]) -> cython.void:
    """Copies a send's first chunk into the lane while its RTS is on the way.

    The receiver can then begin as soon as its CTS is answered. The frame is committed only if that
    CTS asks for a stream.
    """
    is_plain: bint = not (op.on_device or op.send.lent_count) and op.nbytes >= wire.CHUNK
    is_free: bint = channel.sending.prefilled == NULL and channel.sending.streams.first == NULL
    if not (is_plain and is_free and channel.link.keeps_reserved) or have_moved(op.storages):
        return
    frame = channel.link.reserve(BULK, FRAME_ALIGNMENT + wire.CHUNK)
    if frame != NULL:
        layout.start(address(op.cursor), op.cursor.first)
        layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, wire.CHUNK, layout.GATHER)
        channel.sending.prefilled = op


def take_data(
    channel: Channel, transfer: pointer[RndvTransfer], frame: p_char, size: uint32_t
) -> uint64_t:
    """Copies a DATA frame to the target, or drops it if `transfer` is NULL. Returns its bytes."""
    op: pointer[Op] = NULL if transfer == NULL else transfer.op
    if zcopy_left(channel):
        return recv_zcopy(channel, op)
    data, part = frame + FRAME_ALIGNMENT, size - FRAME_ALIGNMENT
    if op != NULL and op.on_device:
        channel.inbound.scatter(address(op.cursor), data, part)
    elif op != NULL:
        layout.copy(address(op.cursor), data, part, transfer.scatter)
    channel.link.consume(BULK, size)
    return part


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def send_chunk(channel: Channel, op: pointer[Op], left: uint64_t, how: layout.Copy) -> int64_t:
    """Copies some bytes into a frame. Returns how many, FULL or FAILED."""
    size: uint64_t = min(left, cast(uint64_t, wire.CHUNK))
    frame = channel.link.reserve(BULK, FRAME_ALIGNMENT + size)
    is_filled: bint = channel.sending.prefilled == op and left == op.nbytes
    channel.sending.prefilled = NULL
    if frame == NULL:
        return FULL
    if is_filled:
        layout.skip(address(op.cursor), size)
    elif op.on_device:
        channel.outbound.gather(address(op.cursor), frame + FRAME_ALIGNMENT, size, left)
        if has_failed(channel.outbound.failure):
            return FAILED
    else:
        layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, size, how)
    memcpy(frame, address(op.send.cts), sizeof(ControlFrame))
    channel.link.commit(BULK, FRAME_ALIGNMENT + size)
    channel.urgent = True
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def send_zcopy(channel: Channel, op: pointer[Op], left: uint64_t) -> int64_t:
    """Sends from the caller's memory. Returns the bytes sent, FULL, or 0 if a copy is better."""
    runs = cython.declare(iovec[MAX_ZCOPY_RUNS])
    count: uint64_t = MAX_ZCOPY_RUNS
    if op.on_device or left < MIN_ZCOPY:
        return 0
    if layout.list_runs(op.cursor, MIN_ZCOPY, runs, address(count)) < MIN_ZCOPY:
        return 0
    size: uint64_t = min(left, channel.link.zcopy.room())
    if not size:
        return FULL
    count = MAX_ZCOPY_RUNS
    size = layout.list_runs(op.cursor, size, runs, address(count))
    frame = cython.declare(cython.char[FRAME_ALIGNMENT])
    control = op.send.cts
    control.value = size
    memset(frame, 0, FRAME_ALIGNMENT)
    memcpy(frame, address(control), sizeof(ControlFrame))
    if not channel.link.zcopy.send(frame, runs, count, size):
        return FULL
    layout.skip(address(op.cursor), size)
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def recv_zcopy(channel: Channel, op: pointer[Op]) -> uint64_t:
    """Lands some bytes of a zero-copy send, or drops them if `op` is NULL. Returns how many."""
    runs = cython.declare(iovec[MAX_ZCOPY_RUNS])
    count: uint64_t = MAX_ZCOPY_RUNS
    between = cython.declare(cython.char[MIN_ZCOPY])
    size: uint64_t = min(zcopy_left(channel), sizeof(between))
    if op != NULL and not op.on_device:  # noqa: SIM102
        if layout.list_runs(op.cursor, zcopy_left(channel), runs, address(count)) >= size:
            size = channel.link.zcopy.recv(runs, count)
            layout.skip(address(op.cursor), size)
            return size
    runs[0] = iovec(address(between[0]), size)
    size = channel.link.zcopy.recv(runs, 1)
    if op != NULL and op.on_device:
        channel.inbound.scatter(address(op.cursor), between, size)
    elif op != NULL:
        layout.copy(address(op.cursor), between, size, layout.SCATTER)
    return size


install(Stream(), wire.STREAM, VIA_STREAM)
install(Stream(), wire.STREAM_NONTEMPORAL, VIA_STREAM)
install(Stream(), wire.STREAM_NONTEMPORAL_TARGET, VIA_STREAM)
