"""Streams a payload to or from a peer that shares no memory with this side.

The sender gives the verdict. A send has succeeded once its last DATA frame is with the link, and
the receiver completes on that frame alone, so neither waits for a stopped peer to agree. Only a
request to a window waits for the receiver's FIN.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import send, wire
from cython.cimports.pinwire._protocol.channel import OK, Channel, Op
from cython.cimports.pinwire._protocol.rndv import sender
from cython.cimports.pinwire._protocol.rndv.stream import MIN_ZCOPY, NO_ROOM
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT, MAX_ZCOPY_RUNS, TAKEN
from cython.cimports.posix.uio import iovec


def write_stream(channel: Channel) -> bint:
    """Moves some of the payload that the receiver has asked for. True if more could go now."""
    op, control = channel.streaming, address(channel.stream)
    control.kind = wire.DATA
    for turn in range(16):
        left = op.nbytes - control.offset
        size = send_zcopy(channel, op, left) or write_chunk(channel, op, left)
        if size == NO_ROOM:
            return turn > 0
        control.offset += size
        if control.offset == op.nbytes:
            send.stop_streaming(channel)
            if op.space != wire.WINDOWS:
                send.decide(channel, op, TAKEN, OK)
        if channel.streaming == NULL or size > wire.CHUNK:
            break
    return channel.streaming != NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def send_zcopy(channel: Channel, op: pointer[Op], left: uint64_t) -> int64_t:
    """Sends from the caller's own memory. Returns the bytes, NO_ROOM, or 0 if it would not pay."""
    size: uint64_t = min(left, channel.link.max_zcopy)
    if op.on_device or size < MIN_ZCOPY:
        return 0
    runs = cython.declare(iovec[MAX_ZCOPY_RUNS])
    count: uint64_t = MAX_ZCOPY_RUNS
    size = layout.list_runs(op.cursor, size, runs, address(count))
    if size < MIN_ZCOPY:
        return 0
    frame = cython.declare(cython.char[FRAME_ALIGNMENT])
    control = channel.stream
    control.value = size
    memset(frame, 0, FRAME_ALIGNMENT)
    memcpy(frame, address(control), sizeof(ControlFrame))
    if not channel.link.send_zcopy(frame, runs, count, size):
        return NO_ROOM
    layout.skip(address(op.cursor), size)
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_chunk(channel: Channel, op: pointer[Op], left: uint64_t) -> int64_t:
    """Returns the bytes, or NO_ROOM. An empty payload gets a frame too."""
    size: uint64_t = min(left, cast(uint64_t, wire.CHUNK))
    frame = channel.link.reserve(BULK, FRAME_ALIGNMENT + size)
    if frame == NULL or not sender.write_data(channel, op, frame, size, layout.GATHER):
        return NO_ROOM
    return size


def recv_zcopy(channel: Channel, op: pointer[Op]) -> uint64_t:
    """Lands some of the poured bytes, or drops them if `op` is NULL. Returns how many."""
    runs = cython.declare(iovec[MAX_ZCOPY_RUNS])
    count: uint64_t = MAX_ZCOPY_RUNS
    between = cython.declare(cython.char[MIN_ZCOPY])
    size: uint64_t = min(channel.link.zcopy_left, sizeof(between))
    if op != NULL and not op.on_device:  # noqa: SIM102
        if layout.list_runs(op.cursor, channel.link.zcopy_left, runs, address(count)) >= size:
            size = channel.link.recv_zcopy(runs, count)
            layout.skip(address(op.cursor), size)
            return size
    runs[0] = iovec(address(between[0]), size)
    size = channel.link.recv_zcopy(runs, 1)
    if op != NULL and op.on_device:
        channel.inbound.scatter(address(op.cursor), between, size)
    elif op != NULL:
        layout.copy(address(op.cursor), between, size, layout.SCATTER)
    return size
