"""The receiver's half of a rendezvous. It moves one payload at a time, and gives the verdict."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._protocol import match, match_queue, wire
from cython.cimports.pinwire._protocol.channel import (
    DEVICE_FAILED,
    MALFORMED,
    MISMATCH,
    OK,
    PATH_REFUSED,
    PEER_LOST,
    SENDER_WITHDREW,
    VIA_BOUNCE,
    VIA_IPC,
    Channel,
    count_fallback,
    fail,
    free_data,
    new_control,
    path_of_method,
    send_control,
)
from cython.cimports.pinwire._protocol.rndv import cma, device_ipc, stream, tuner
from cython.cimports.pinwire._protocol.rndv.receiver import COPY, STEP
from cython.cimports.pinwire._protocol.rndv.tuner import MIN_NONTEMPORAL
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT


def clear(channel: Channel, method: cython.int, fallback: cython.int) -> cython.void:
    """Tells the sender how the rest will move. Frames of earlier attempts are then ignored."""
    transfer = address(channel.transfer)
    op = transfer.op
    error: int64_t = 0
    if method == wire.GET or method == wire.SPLIT:
        error = cma.locate_source(channel) if transfer.peer_map.pieces == NULL else 0
    elif method == wire.PUT:
        size: uint64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
        error = cma.grant(channel, method, transfer.moved, size)
    if error == -errno.EBUSY:
        method = wire.STREAM
    elif error:
        on_cma_error(channel, -error)
        return
    transfer.method, op.path = method, path_of_method(method)
    if wire.is_split(method):
        transfer.split.dealt = transfer.split.share = transfer.split.awaited = 0
        cma.deal(channel)
        method = wire.GET if method == wire.SPLIT else wire.MAPPED  # if nothing was dealt
    if not transfer.granted:
        transfer.attempt += 1
        control = new_control(wire.CTS, op.envelope.slot, op.envelope.id, transfer.attempt)
        control.method, control.fallback, control.offset = method, fallback, transfer.moved
        send_control(channel, address(control))


def is_copying(channel: Channel) -> bint:
    """Whether the transfer in hand waits for this side alone."""
    method = channel.transfer.method
    if channel.transfer.op == NULL:
        return False
    if wire.is_split(method):
        return not channel.transfer.split.awaited
    return (method == wire.GET and not channel.remote) or method >= wire.MAPPED


def copy_step(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    op = transfer.op
    size: int64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
    if is_void(channel):
        return
    if transfer.route.taken:
        size = device_ipc.step(channel)
    elif transfer.method == wire.MAPPED and op.on_device:
        channel.inbound.copy(address(op.cursor), address(transfer.remote), size)
    elif transfer.method == COPY and op.on_device:  # it was salvaged after the receive took it
        channel.inbound.scatter(address(op.cursor), op.envelope.data + transfer.moved, size)
    elif transfer.method == COPY:
        layout.copy(address(op.cursor), op.envelope.data + transfer.moved, size, layout.SCATTER)
    elif transfer.method == wire.MAPPED:
        too_large: bint = op.nbytes >= MIN_NONTEMPORAL
        layout.copy_between(address(op.cursor), address(transfer.remote), size, too_large)
    elif transfer.method == wire.GET:
        size = cma.pull(channel, address(op.cursor), address(transfer.remote), size)
    else:
        size = cma.pull_share(channel)
    if size < 0:
        on_cma_error(channel, -size)
    else:
        advance(channel, size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_void(channel: Channel) -> bint:
    """Drops an offer that has been withdrawn, so that no more of it lands."""
    envelope = channel.transfer.op.envelope
    if not envelope.at_sender or channel.link.is_rndv_open(envelope.slot, envelope.id):
        return False
    match.drop_message(channel, envelope, SENDER_WITHDREW)
    return True


def read_stream(channel: Channel, chunks: cython.int) -> cython.void:
    transfer = address(channel.transfer)
    control = cython.declare(ControlFrame)
    size: uint32_t = 0
    for _ in range(chunks):
        frame = channel.link.peek(BULK, address(size))
        if frame == NULL:
            return
        control.kind = 0
        if size > FRAME_ALIGNMENT or (size == FRAME_ALIGNMENT and channel.remote):
            memcpy(address(control), frame, sizeof(ControlFrame))
        barrier()
        op, part = transfer.op, size - FRAME_ALIGNMENT
        if channel.link.zcopy_left:
            part = channel.link.zcopy_left
            control.offset += control.value - part
        current: bint = (
            op != NULL and transfer.method < wire.GET and control.attempt == transfer.attempt
        )
        if control.kind != wire.DATA or (
            current and (control.offset != transfer.moved or part > transfer.end - transfer.moved)
        ):
            fail(channel, MALFORMED, b"streamed data out of place")
            return
        if current and op.space == wire.WINDOWS and is_void(channel):
            current = False
        if channel.link.zcopy_left:
            part = stream.recv_zcopy(channel, op if current else NULL)
            if current and part:
                advance(channel, part)
            if part > STEP // 4:
                break
            continue
        if current and op.on_device:
            channel.inbound.scatter(address(op.cursor), frame + FRAME_ALIGNMENT, part)
        elif current:
            to_memory: bint = transfer.method == wire.STREAM_NONTEMPORAL_TARGET
            how = layout.SCATTER_NONTEMPORAL if to_memory else layout.SCATTER
            layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, part, how)
        channel.link.consume(BULK, size)
        if current:
            advance(channel, part)


def on_pushed(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    transfer = address(channel.transfer)
    if control.attempt != transfer.attempt:
        return
    if transfer.route.asked:
        device_ipc.on_staged(channel, control)
    if not transfer.granted:
        return
    if control.value > cast(int64_t, transfer.granted):
        fail(channel, MALFORMED, b"a put of more than was granted")
        return
    channel.link.revoke()
    transfer.granted = 0
    if wire.is_split(transfer.method):
        cma.on_share_pushed(channel, control.value)
        advance(channel, max(control.value, 0))
        return
    if control.value <= 0:
        on_cma_error(channel, -control.value)
        return
    layout.skip(address(transfer.op.cursor), control.value)
    advance(channel, control.value)
    if transfer.op != NULL:
        clear(channel, wire.PUT, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_cma_error(channel: Channel, code: int64_t) -> cython.void:
    transfer = address(channel.transfer)
    if transfer.method == wire.SPLIT:  # what has landed is not one stretch, so it starts again
        if transfer.granted:
            channel.link.revoke()
        transfer.granted = transfer.moved = 0
        layout.start(address(transfer.op.cursor), transfer.op.cursor.first)
    if is_void(channel):
        return  # the sender gave up and freed its array, which says nothing against CMA
    if channel.link.peer_state() >= link.CLOSED:
        clear(channel, wire.STREAM, 0)  # the pump is about to drop the offer
    else:
        channel.cma_obstacle = wire.CMA_FAILED
        if code == errno.EPERM or code == errno.EACCES:
            channel.cma_obstacle = wire.CMA_DENIED
        elif code == errno.ENOSYS:
            channel.cma_obstacle = wire.CMA_ABSENT
        elif code == errno.ESRCH:
            channel.cma_obstacle = wire.CMA_UNSEEN
        fall_back(channel, channel.cma_obstacle)


def fall_back(channel: Channel, reason: cython.int) -> cython.void:
    """Streams the rest, unless a side that asked for CMA by name is strict."""
    op = channel.transfer.op
    flags = op.envelope.flags
    channel.transfer.began = 0
    if (channel.strict and channel.cma != wire.CMA_AUTO) or (
        flags & wire.STRICT and flags & wire.CMA_BITS != wire.CMA_AUTO
    ):
        op.fallback = reason
        conclude(channel, PATH_REFUSED)
    else:
        count_fallback(channel, reason, True)
        clear(channel, wire.STREAM, reason)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def advance(channel: Channel, size: uint64_t) -> cython.void:
    transfer = address(channel.transfer)
    transfer.moved += size
    if transfer.op.on_device and not check_devices(channel):
        return
    if transfer.moved < transfer.op.nbytes:
        if transfer.moved == transfer.end:
            transfer.method, transfer.end, channel.has_work = wire.MAPPED, transfer.op.nbytes, True
        return
    if transfer.began:
        tuner.measure(
            address(channel.tuner), transfer.moved, transfer.method, now() - transfer.began
        )
    conclude(channel, OK)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def check_devices(channel: Channel) -> bint:
    """Waits for the last copies, if all have been started. False if the transfer is off."""
    transfer = address(channel.transfer)
    op = transfer.op
    if transfer.moved < op.nbytes and not has_failed(channel.inbound.failure):
        return True
    op.failure = channel.inbound.finish()
    if transfer.route.taken:
        op.path = VIA_IPC if transfer.route.by_ipc > op.nbytes // 2 else VIA_BOUNCE
        if (
            channel.link.peer_state() >= link.CLOSED
        ):  # what a dead exporter's memory held is unknown
            match.drop_message(channel, op.envelope, PEER_LOST)
            return False
    if not has_failed(op.failure):
        return True
    if is_void(channel):
        return False
    if op.space == wire.WINDOWS:
        conclude(channel, DEVICE_FAILED)
    else:
        match.end_receive(channel, op, DEVICE_FAILED)
    return False


def conclude(channel: Channel, error: cython.int) -> cython.void:
    """Gives the verdict. If the sender withdrew first, the bytes may be torn and do not count."""
    op = channel.transfer.op
    envelope = op.envelope
    if op == address(channel.salvage):
        match.account(channel, envelope)
        return
    # A remote sender has given its own verdict, unless it waits to hear of a refusal or a window.
    if envelope.at_sender and (not channel.remote or error or envelope.space == wire.WINDOWS):
        outcome: link.RndvOutcome = link.TAKEN
        if error == DEVICE_FAILED:
            outcome = link.REFUSED_DEVICE
        elif error:
            outcome = link.REFUSED_MISMATCH if error == MISMATCH else link.REFUSED_PATH
        if channel.link.resolve(False, envelope.slot, envelope.id, outcome) != outcome:
            match.drop_message(channel, envelope, SENDER_WITHDREW)
            return
        if envelope.flags & wire.LENT:
            free_data(envelope)  # so that the sender finds its cells free
        control = new_control(wire.FIN, envelope.slot, envelope.id, 0)
        control.fallback, control.method = op.fallback, wire.STAGE if op.path == VIA_IPC else 0
        control.outcome = outcome
        send_control(channel, address(control))
    match.stop_transfer(channel)
    match_queue.remove(address(channel.transfers), address(op.node))
    match.complete(channel, op, error)
