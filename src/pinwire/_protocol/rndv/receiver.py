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
    add_note,
    break_off,
    count_fallback,
    free_data,
    new_note,
    path_of_way,
)
from cython.cimports.pinwire._protocol.rndv import cma, device_ipc, stream, tuner
from cython.cimports.pinwire._protocol.rndv.receiver import COPY, STEP
from cython.cimports.pinwire._protocol.rndv.tuner import LEAST_PAST_CACHE
from cython.cimports.pinwire._protocol.wire import Note
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT


def clear(channel: Channel, way: cython.int, fallback: cython.int) -> cython.void:
    """Tells the sender how the rest will move. Frames of earlier attempts are then ignored."""
    transfer = address(channel.transfer)
    op = transfer.op
    error: int64_t = 0
    if way == wire.GET or way == wire.SPLIT:
        error = cma.locate_source(channel) if transfer.chart.pieces == NULL else 0
    elif way == wire.PUT:
        size: uint64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
        error = cma.grant(channel, way, transfer.moved, size)
    if error == -errno.EBUSY:
        way = wire.STREAM
    elif error:
        on_cma_error(channel, -error)
        return
    transfer.way, op.path = way, path_of_way(way)
    if wire.is_split(way):
        transfer.split.dealt = transfer.split.share = transfer.split.awaited = 0
        cma.deal(channel)
        way = wire.GET if way == wire.SPLIT else wire.MAPPED  # if nothing was dealt
    if not transfer.granted:
        transfer.attempt += 1
        note = new_note(wire.CLEAR, op.envelope.slot, op.envelope.id, transfer.attempt)
        note.way, note.fallback, note.offset = way, fallback, transfer.moved
        add_note(channel, address(note))


def is_copying(channel: Channel) -> bint:
    """Whether the transfer in hand waits for this side alone."""
    way = channel.transfer.way
    if channel.transfer.op == NULL:
        return False
    if wire.is_split(way):
        return not channel.transfer.split.awaited
    return (way == wire.GET and not channel.remote) or way >= wire.MAPPED


def copy_step(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    op = transfer.op
    size: int64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
    if is_void(channel):
        return
    if transfer.route.taken:
        size = device_ipc.step(channel)
    elif transfer.way == wire.MAPPED and op.on_device:
        channel.inbound.copy(address(op.cursor), address(transfer.remote), size)
    elif transfer.way == COPY and op.on_device:  # it was salvaged after the receive took it
        channel.inbound.scatter(address(op.cursor), op.envelope.data + transfer.moved, size)
    elif transfer.way == COPY:
        layout.copy(address(op.cursor), op.envelope.data + transfer.moved, size, layout.SCATTER)
    elif transfer.way == wire.MAPPED:
        too_large: bint = op.nbytes >= LEAST_PAST_CACHE
        layout.copy_between(address(op.cursor), address(transfer.remote), size, too_large)
    elif transfer.way == wire.GET:
        size = cma.pull(channel, address(op.cursor), address(transfer.remote), size)
    else:
        size = cma.pull_share(channel)
    if size < 0:
        on_cma_error(channel, -size)
    else:
        advance(channel, size)


def is_void(channel: Channel) -> bint:
    """Drops an offer that has been withdrawn, so that no more of it lands."""
    envelope = channel.transfer.op.envelope
    if not envelope.offered or channel.link.still_offered(envelope.slot, envelope.id):
        return False
    match.drop_message(channel, envelope, SENDER_WITHDREW)
    return True


def read_stream(channel: Channel, chunks: cython.int) -> cython.void:
    transfer = address(channel.transfer)
    note = cython.declare(Note)
    size: uint32_t = 0
    for _ in range(chunks):
        frame = channel.link.peek(BULK, address(size))
        if frame == NULL:
            return
        note.kind = 0
        if size > FRAME_ALIGNMENT or (size == FRAME_ALIGNMENT and channel.remote):
            memcpy(address(note), frame, sizeof(Note))
        barrier()
        op, part = transfer.op, size - FRAME_ALIGNMENT
        if channel.link.unpoured:
            part = channel.link.unpoured
            note.offset += note.value - part
        current: bint = op != NULL and transfer.way < wire.GET and note.attempt == transfer.attempt
        if note.kind != wire.DATA or (
            current and (note.offset != transfer.moved or part > transfer.end - transfer.moved)
        ):
            break_off(channel, MALFORMED, b"streamed data out of place")
            return
        if current and op.space == wire.WINDOWS and is_void(channel):
            current = False
        if channel.link.unpoured:
            part = stream.take_poured(channel, op if current else NULL)
            if current and part:
                advance(channel, part)
            if part > STEP // 4:
                break
            continue
        if current and op.on_device:
            channel.inbound.scatter(address(op.cursor), frame + FRAME_ALIGNMENT, part)
        elif current:
            to_memory: bint = transfer.way == wire.STREAM_TO_MEMORY
            how = layout.SCATTER_PAST_CACHE if to_memory else layout.SCATTER
            layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, part, how)
        channel.link.consume(BULK, size)
        if current:
            advance(channel, part)


def on_pushed(channel: Channel, note: pointer[Note]) -> cython.void:
    transfer = address(channel.transfer)
    if note.attempt != transfer.attempt:
        return
    if transfer.route.asked:
        device_ipc.on_staged(channel, note)
    if not transfer.granted:
        return
    if note.value > cast(int64_t, transfer.granted):
        break_off(channel, MALFORMED, b"a put of more than was granted")
        return
    channel.link.revoke()
    transfer.granted = 0
    if wire.is_split(transfer.way):
        cma.on_share_pushed(channel, note.value)
        advance(channel, max(note.value, 0))
        return
    if note.value <= 0:
        on_cma_error(channel, -note.value)
        return
    layout.skip(address(transfer.op.cursor), note.value)
    advance(channel, note.value)
    if transfer.op != NULL:
        clear(channel, wire.PUT, 0)


def on_cma_error(channel: Channel, code: int64_t) -> cython.void:
    transfer = address(channel.transfer)
    if transfer.way == wire.SPLIT:  # what has landed is not one stretch, so it starts again
        if transfer.granted:
            channel.link.revoke()
        transfer.granted = transfer.moved = 0
        layout.start(address(transfer.op.cursor), transfer.op.cursor.first)
    if is_void(channel):
        return  # the sender gave up and freed its array, which says nothing against CMA
    if channel.link.fate() >= link.CLOSED:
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


def advance(channel: Channel, size: uint64_t) -> cython.void:
    transfer = address(channel.transfer)
    transfer.moved += size
    if transfer.op.on_device and not check_devices(channel):
        return
    if transfer.moved < transfer.op.nbytes:
        if transfer.moved == transfer.end:
            transfer.way, transfer.end, channel.behind = wire.MAPPED, transfer.op.nbytes, True
        return
    if transfer.began:
        tuner.measure(address(channel.ways), transfer.moved, transfer.way, now() - transfer.began)
    conclude(channel, OK)


def check_devices(channel: Channel) -> bint:
    """Waits for the last copies, if all have been started. False if the transfer is off."""
    transfer = address(channel.transfer)
    op = transfer.op
    if transfer.moved < op.nbytes and not has_failed(channel.inbound.failure):
        return True
    op.failure = channel.inbound.finish()
    if transfer.route.taken:
        op.path = VIA_IPC if transfer.route.by_ipc > op.nbytes // 2 else VIA_BOUNCE
        if channel.link.fate() >= link.CLOSED:  # what a dead exporter's memory held is unknown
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
    if envelope.offered and (not channel.remote or error or envelope.space == wire.WINDOWS):
        verdict: link.Verdict = link.TAKEN
        if error == DEVICE_FAILED:
            verdict = link.REFUSED_DEVICE
        elif error:
            verdict = link.REFUSED_MISMATCH if error == MISMATCH else link.REFUSED_PATH
        if channel.link.settle(False, envelope.slot, envelope.id, verdict) != verdict:
            match.drop_message(channel, envelope, SENDER_WITHDREW)
            return
        if envelope.flags & wire.LENT:
            free_data(envelope)  # so that the sender finds its cells free
        note = new_note(wire.DONE, envelope.slot, envelope.id, 0)
        note.fallback, note.way = op.fallback, wire.STAGE if op.path == VIA_IPC else 0
        note.verdict = verdict
        add_note(channel, address(note))
    match.stop_transfer(channel)
    match_queue.remove(address(channel.transfers), address(op.node))
    match.complete(channel, op, error)
