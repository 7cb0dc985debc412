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
    CTS_RECEIVED,
    DEVICE_FAILED,
    MALFORMED,
    MOVED,
    RTS_SENT,
    VIA_BOUNCE,
    VIA_IPC,
    WAITING,
    Channel,
    Op,
    count_fallback,
    fail,
    new_control,
    path_of_method,
    send_control,
    slot_holder,
)
from cython.cimports.pinwire._protocol.rndv import device_export, rdma_read
from cython.cimports.pinwire._protocol.send import decide, end_send, stop_streaming
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT
from cython.cimports.posix.uio import iovec


def on_answer(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    op = cast(pointer[Op], slot_holder(address(channel.rndv_sends), control.slot))
    if op == NULL or op.id != control.id:
        return  # it has ended here already
    if op.state == WAITING:
        fail(channel, MALFORMED, b"an answer to an offer not yet made")
    elif control.kind == wire.CTS and not control.offset and storages.have_moved(op.storages):
        end_send(channel, op, MOVED)
    elif control.kind == wire.CTS:
        on_cts(channel, op, control)
    elif control.kind == wire.FIN:
        op.fallback = control.fallback if control.fallback < wire.FALLBACKS else 0
        if op.on_device:
            op.path = VIA_IPC if control.method == wire.STAGE else VIA_BOUNCE
        if channel.remote:
            rdma_read.end_reads(channel, op, False)
            decide(channel, op, control.outcome, MALFORMED)
        else:
            end_send(channel, op, MALFORMED)
    else:  # STOP
        op.state = RTS_SENT
        if channel.streaming == op:
            stop_streaming(channel)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_cts(channel: Channel, op: pointer[Op], control: pointer[ControlFrame]) -> cython.void:
    if (
        control.method >= wire.METHODS
        or control.fallback >= wire.FALLBACKS
        or control.offset > op.nbytes
    ):
        fail(channel, MALFORMED, b"a clear-to-send out of range")
        return
    if channel.remote and control.method == wire.GET and op.map_size:
        op.state = CTS_RECEIVED
        return
    in_place: bint = not control.offset or (op.map_size != 0 and control.offset == op.nbytes)
    if channel.remote and (control.method != wire.STREAM or control.value or not in_place):
        fail(channel, MALFORMED, b"a way that needs the same host")
        return
    rdma_read.end_reads(channel, op, False)
    if control.fallback:
        count_fallback(channel, control.fallback, channel.cma != wire.CMA_AUTO)
    stop_streaming(channel)
    # Some ways come in many steps, each of which starts where the last one ended, or later.
    if (
        op.state != CTS_RECEIVED
        or not is_streamed(channel, op)
        or control.offset < channel.stream.offset
    ):
        layout.start(address(op.cursor), op.cursor.first)
        channel.stream.offset = 0
    layout.skip(address(op.cursor), control.offset - channel.stream.offset)
    op.state, op.path = CTS_RECEIVED, path_of_method(control.method)
    channel.stream = control[0]
    size: uint64_t = control.value
    if control.method == wire.GET or control.method == wire.MAPPED:
        if op.on_device:
            op.path = VIA_IPC
    elif size > op.nbytes - control.offset or (control.method > wire.GET and not size):
        fail(channel, MALFORMED, b"a put past the end of the message")
    elif not suits(control.method, op):
        fail(channel, MALFORMED, b"a way that does not suit the memory")
    else:
        channel.streaming, channel.stream_end = op, control.offset + size if size else op.nbytes


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_streamed(channel: Channel, op: pointer[Op]) -> bint:
    return channel.stream.slot == op.slot and channel.stream.id == op.id


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def suits(method: cython.int, op: pointer[Op]) -> bint:
    """Only host memory can be put, and only device memory staged."""
    if method == wire.PUT or wire.is_split(method):
        return not op.on_device
    return method != wire.STAGE or op.on_device


def write_stream(channel: Channel, chunks: cython.int) -> bint:
    """Moves some of the payload that the receiver has asked for. True if it moved any."""
    op = channel.streaming
    control = address(channel.stream)
    if control.method > wire.GET:
        channel.streaming = NULL
        if control.method == wire.STAGE:
            stage(channel, op, control)
        else:
            push(channel, op, control)
        return True
    how = layout.GATHER_NONTEMPORAL if control.method == wire.STREAM_NONTEMPORAL else layout.GATHER
    control.kind = wire.DATA
    for turn in range(chunks):
        left = channel.stream_end - control.offset
        size: uint32_t = min(left, cast(uint64_t, wire.CHUNK))
        if size == 0:
            stop_streaming(channel)
            return turn > 0
        frame = channel.link.reserve(BULK, FRAME_ALIGNMENT + size)
        if frame == NULL:
            return turn > 0
        if not write_data(channel, op, frame, size, how):
            return True
        control.offset += size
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
    memcpy(frame, address(channel.stream), sizeof(ControlFrame))
    channel.link.commit(BULK, FRAME_ALIGNMENT + size)
    channel.urgent = True
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_device_failed(channel: Channel, op: pointer[Op]) -> bint:
    """If so, the send is withdrawn."""
    if not has_failed(channel.outbound.failure):
        return False
    op.failure = channel.outbound.finish()
    end_send(channel, op, DEVICE_FAILED)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stage(channel: Channel, op: pointer[Op], control: pointer[ControlFrame]) -> cython.void:
    if not device_export.stage(channel, op, control.value):
        fail(channel, MALFORMED, b"a request to stage what cannot be")
    elif not has_device_failed(channel, op):
        reply = new_control(wire.PUSHED, op.slot, op.id, control.attempt)
        reply.value = control.value
        send_control(channel, address(reply))
        control.offset += control.value


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def push(channel: Channel, op: pointer[Op], control: pointer[ControlFrame]) -> cython.void:
    runs = cython.declare(iovec[256])
    count: uint64_t = 256
    layout.list_runs(op.cursor, min(control.value, 4 << 20), runs, address(count))
    reply = new_control(wire.PUSHED, op.slot, op.id, control.attempt)
    reply.value = channel.link.push(control.attempt, runs, count)
    send_control(channel, address(reply))
    if reply.value > 0:
        layout.skip(address(op.cursor), reply.value)
        control.offset += reply.value
