"""The sender's half of a rendezvous: it does what the receiver asks of an offer."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    ANSWERED,
    DEVICE_FAILED,
    MALFORMED,
    MOVED,
    OFFERED,
    VIA_BOUNCE,
    VIA_IPC,
    WAITING,
    Channel,
    Op,
    add_note,
    break_off,
    count_fallback,
    new_note,
    path_of_way,
    slot_holder,
)
from cython.cimports.pinwire._protocol.rndv import device_export, rdma_read
from cython.cimports.pinwire._protocol.send import decide, end_send, stop_streaming
from cython.cimports.pinwire._protocol.wire import Note
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT
from cython.cimports.posix.uio import iovec


def on_answer(channel: Channel, note: pointer[Note]) -> cython.void:
    op = cast(pointer[Op], slot_holder(address(channel.offers), note.slot))
    if op == NULL or op.id != note.id:
        return  # it has ended here already
    if op.state == WAITING:
        break_off(channel, MALFORMED, b"an answer to an offer not yet made")
    elif note.kind == wire.CLEAR and not note.offset and storages.have_moved(op.storages):
        end_send(channel, op, MOVED)
    elif note.kind == wire.CLEAR:
        on_clear(channel, op, note)
    elif note.kind == wire.DONE:
        op.fallback = note.fallback if note.fallback < wire.FALLBACKS else 0
        if op.on_device:
            op.path = VIA_IPC if note.way == wire.STAGE else VIA_BOUNCE
        if channel.remote:
            rdma_read.hide(channel, op, False)
            decide(channel, op, note.verdict, MALFORMED)
        else:
            end_send(channel, op, MALFORMED)
    else:  # STOP
        op.state = OFFERED
        if channel.streaming == op:
            stop_streaming(channel)


def on_clear(channel: Channel, op: pointer[Op], note: pointer[Note]) -> cython.void:
    if note.way >= wire.WAYS or note.fallback >= wire.FALLBACKS or note.offset > op.nbytes:
        break_off(channel, MALFORMED, b"a clear-to-send out of range")
        return
    if channel.remote and note.way == wire.GET and op.chart_size:
        op.state = ANSWERED
        return
    in_place: bint = not note.offset or (op.chart_size != 0 and note.offset == op.nbytes)
    if channel.remote and (note.way != wire.STREAM or note.value or not in_place):
        break_off(channel, MALFORMED, b"a way that needs the same host")
        return
    rdma_read.hide(channel, op, False)
    if note.fallback:
        count_fallback(channel, note.fallback, channel.cma != wire.CMA_AUTO)
    stop_streaming(channel)
    # Some ways come in many steps, each of which starts where the last one ended, or later.
    if op.state != ANSWERED or not is_streamed(channel, op) or note.offset < channel.stream.offset:
        layout.start(address(op.cursor), op.cursor.first)
        channel.stream.offset = 0
    layout.skip(address(op.cursor), note.offset - channel.stream.offset)
    op.state, op.path = ANSWERED, path_of_way(note.way)
    channel.stream = note[0]
    size: uint64_t = note.value
    if note.way == wire.GET or note.way == wire.MAPPED:
        if op.on_device:
            op.path = VIA_IPC
    elif size > op.nbytes - note.offset or (note.way > wire.GET and not size):
        break_off(channel, MALFORMED, b"a put past the end of the message")
    elif not suits(note.way, op):
        break_off(channel, MALFORMED, b"a way that does not suit the memory")
    else:
        channel.streaming, channel.stream_end = op, note.offset + size if size else op.nbytes


def is_streamed(channel: Channel, op: pointer[Op]) -> bint:
    return channel.stream.slot == op.slot and channel.stream.id == op.id


def suits(way: cython.int, op: pointer[Op]) -> bint:
    """Only host memory can be put, and only device memory staged."""
    if way == wire.PUT or wire.is_split(way):
        return not op.on_device
    return way != wire.STAGE or op.on_device


def write_stream(channel: Channel, chunks: cython.int) -> bint:
    """Moves some of the payload that the receiver has asked for. True if it moved any."""
    op = channel.streaming
    note = address(channel.stream)
    if note.way > wire.GET:
        channel.streaming = NULL
        if note.way == wire.STAGE:
            stage(channel, op, note)
        else:
            push(channel, op, note)
        return True
    how = layout.GATHER_PAST_CACHE if note.way == wire.STREAM_PAST_CACHE else layout.GATHER
    note.kind = wire.DATA
    for turn in range(chunks):
        left = channel.stream_end - note.offset
        size: uint32_t = min(left, cast(uint64_t, wire.CHUNK))
        if size == 0:
            stop_streaming(channel)
            return turn > 0
        frame = channel.link.reserve(BULK, FRAME_ALIGNMENT + size)
        if frame == NULL:
            return turn > 0
        if not write_data(channel, op, frame, size, how):
            return True
        note.offset += size
    return True


def write_data(
    channel: Channel, op: pointer[Op], frame: p_char, size: uint64_t, how: layout.Copy
) -> bint:
    """Fills and sends a reserved frame. False if a device failed, which has ended the send."""
    if not op.on_device:
        layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, size, how)
    else:
        left = channel.stream_end - channel.stream.offset
        channel.outbound.gather(address(op.cursor), frame + FRAME_ALIGNMENT, size, left)
        if has_device_failed(channel, op):
            return False
    memcpy(frame, address(channel.stream), sizeof(Note))
    channel.link.commit(BULK, FRAME_ALIGNMENT + size)
    channel.urgent = True
    return True


def has_device_failed(channel: Channel, op: pointer[Op]) -> bint:
    """If so, the send is withdrawn."""
    if not has_failed(channel.outbound.failure):
        return False
    op.failure = channel.outbound.finish()
    end_send(channel, op, DEVICE_FAILED)
    return True


def stage(channel: Channel, op: pointer[Op], note: pointer[Note]) -> cython.void:
    if not device_export.stage(channel, op, note.value):
        break_off(channel, MALFORMED, b"a request to stage what cannot be")
    elif not has_device_failed(channel, op):
        reply = new_note(wire.PUSHED, op.slot, op.id, note.attempt)
        reply.value = note.value
        add_note(channel, address(reply))
        note.offset += note.value


def push(channel: Channel, op: pointer[Op], note: pointer[Note]) -> cython.void:
    runs = cython.declare(iovec[256])
    count: uint64_t = 256
    layout.list_runs(op.cursor, min(note.value, 4 << 20), runs, address(count))
    reply = new_note(wire.PUSHED, op.slot, op.id, note.attempt)
    reply.value = channel.link.push(note.attempt, runs, count)
    add_note(channel, address(reply))
    if reply.value > 0:
        layout.skip(address(op.cursor), reply.value)
        note.offset += reply.value
