"""Moves a payload by the receiver's own reads, over a remote link that has them.

The offer's chart is the link's epoch, and then a `RemoteRun` for each run. When all has landed the
receiver asks for the empty rest to be streamed, and that frame is the sender's verdict as ever:
bytes that were read from a withdrawn offer never count. Until then a withdrawn receive leaves the
offer standing, and a failure starts it again as a stream.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    MALFORMED,
    Channel,
    Op,
    arrays_size,
    fail,
    header_of,
    new_control,
    send_control,
)
from cython.cimports.pinwire._protocol.rndv import receiver
from cython.cimports.pinwire._protocol.rndv.rdma_read import MAX_READ, MAX_SOURCES
from cython.cimports.pinwire._protocol.wire import RemoteRun
from cython.cimports.pinwire._transport import mr_set
from cython.cimports.pinwire._transport.mr_set import MrTable
from cython.cimports.pinwire._util.buffer import Buffer, extend
from cython.cimports.posix.uio import iovec


def pays(channel: Channel, pieces: pointer[Piece], nbytes: uint64_t) -> bint:
    """Whether the runs are long enough, on average, to be read one by one."""
    least = channel.link.min_read
    if not least or nbytes < least:
        return False
    return layout.count_runs(pieces, nbytes) <= min(nbytes // least, cast(uint64_t, MAX_SOURCES))


# The sender


def write_source_map(
    header: pointer[Buffer], pieces: pointer[Piece], nbytes: uint64_t, reach: pointer[MrTable]
) -> bint:
    """False, with the table as it was, without memory or without a key for every byte."""
    cursor = cython.declare(Cursor)
    run = cython.declare(iovec)
    layout.start(address(cursor), pieces)
    old_size = header.size
    written: bint = old_size % 8 == 0 and extend(header, sizeof(int64_t)) != NULL
    while written and nbytes:
        count: uint64_t = 1
        size: uint64_t = min(nbytes, layout.left_in_piece(address(cursor)))
        size = layout.list_runs(cursor, size, address(run), address(count))
        start = cast(uint64_t, run.iov_base)
        entry = mr_set.find(reach, start, size)
        source = cast(pointer[RemoteRun], extend(header, sizeof(RemoteRun)))
        written = entry != NULL and source != NULL
        if written:
            source[0] = RemoteRun(start - entry.origin, size, entry.key)
        layout.skip(address(cursor), size)
        nbytes -= size
    if not written:
        header.size = old_size
    return written


def allow_reads(channel: Channel, op: pointer[Op]) -> cython.void:
    """Comes before the first frame of a charted offer."""
    epoch = channel.link.allow_reads()
    cast(pointer[int64_t], op.header + op.header_size - op.map_size)[0] = epoch
    op.epoch, op.reads_allowed = epoch, epoch >= 0


def end_reads(channel: Channel, op: pointer[Op], may_be_read: bint) -> cython.void:
    """When it returns the link no longer touches the payload for the peer."""
    if op.reads_allowed:
        op.reads_allowed = False
        channel.link.end_reads(op.epoch, may_be_read)


# The receiver


def begin(channel: Channel) -> bint:
    """Starts to read the transfer in hand. False if it is to be streamed."""
    transfer = address(channel.transfer)
    op = transfer.op
    envelope = op.envelope
    if not envelope.flags & wire.HAS_SOURCE_MAP:
        return False
    peer_map = cast(pointer[int64_t], header_of(envelope) + arrays_size(envelope))
    sources, size = cast(pointer[RemoteRun], peer_map + 1), envelope.address - sizeof(int64_t)
    fits: bint = envelope.address >= sizeof(int64_t) and size % sizeof(RemoteRun) == 0
    if not (fits and is_sound(sources, size // sizeof(RemoteRun), op.nbytes)):
        transfer.method = wire.STREAM
        fail(channel, MALFORMED, b"a chart that makes no sense")
        return True
    if not pays(channel, op.cursor.first, op.nbytes) or channel.link.count_reads(peer_map[0]) < 0:
        return False
    transfer.reading.epoch, transfer.reading.source = peer_map[0], sources
    transfer.reading.within = transfer.reading.posted = 0
    transfer.method = wire.GET
    step(channel)
    if transfer.method == wire.GET:  # so that a sender who will not wait knows that it is taken
        control = new_control(wire.CTS, envelope.slot, envelope.id, 0)
        control.method = wire.GET
        send_control(channel, address(control))
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_sound(sources: pointer[RemoteRun], count: uint64_t, nbytes: uint64_t) -> bint:
    for index in range(count):
        if not 0 < sources[index].size <= nbytes:
            return False
        nbytes -= sources[index].size
    return nbytes == 0


def step(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    op = transfer.op
    error = post(channel)
    pending = channel.link.count_reads(transfer.reading.epoch)
    if pending < 0 or (error and error != -errno.EAGAIN):
        channel.link.stop_reading(transfer.reading.epoch)
        layout.start(address(op.cursor), op.cursor.first)
    elif error or pending:
        return
    else:
        transfer.moved = op.nbytes
    receiver.clear(channel, wire.STREAM, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def post(channel: Channel) -> cython.int:
    """Posts reads until the link has enough, or fails. Returns 0 once all have been posted."""
    op, reading = channel.transfer.op, address(channel.transfer.reading)
    run = cython.declare(iovec)
    while reading.posted < op.nbytes:
        source = reading.source
        count: uint64_t = 1
        size: uint64_t = min(source.size - reading.within, cast(uint64_t, MAX_READ))
        size = min(size, layout.left_in_piece(address(op.cursor)))
        size = layout.list_runs(op.cursor, size, address(run), address(count))
        local = mr_set.find(op.reach, cast(uint64_t, run.iov_base), size)
        if local == NULL and op.cursor.piece.device:
            return -errno.EFAULT
        target, start = cast(p_char, run.iov_base), source.address + reading.within
        error = channel.link.read(reading.epoch, target, size, local, start, source.key)
        if error:
            return error
        layout.skip(address(op.cursor), size)
        reading.posted += size
        reading.within += size
        if reading.within == source.size:
            reading.source, reading.within = source + 1, 0
    return 0
