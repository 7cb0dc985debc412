"""Writes the outbox, as eager messages and offers, and ends sends."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import shared_arrays, wire
from cython.cimports.pinwire._protocol.channel import (
    DEFERRED,
    MALFORMED,
    MISMATCH,
    MOVED,
    NO_MEMORY,
    OK,
    PATH_REFUSED,
    PEER_FAILED,
    PEER_LOST,
    REVOKED,
    RTS_SENT,
    VIA_STREAM,
    WAITING,
    Channel,
    Op,
    fail,
    finish,
    hold_slot,
    new_control,
    path_of_eager,
    send_control,
    slot_holder,
    succeed,
    undefer,
    write_controls,
)
from cython.cimports.pinwire._protocol.match_queue import remove
from cython.cimports.pinwire._protocol.rndv import device_ipc, rdma_read, tuner
from cython.cimports.pinwire._protocol.send import MAX_TIMED, MIN_TIMED
from cython.cimports.pinwire._protocol.wire import Head, Label
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import FRAME_ALIGNMENT, MESSAGES
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.posix.uio import iovec


def cost_of(channel: Channel, op: pointer[Op]) -> uint64_t:
    return wire.cost(op.header_size + op.nbytes, op.viewed, channel.peer_max_queued)


def write_messages(channel: Channel) -> cython.void:
    """Writes the outbox, in order, for as long as there is room."""
    if channel.remote and channel.control_queue.size:
        write_controls(channel)  # a CANCEL goes before what was posted after it
        if channel.control_queue.size:
            return
    if channel.owes_abort:
        label = cast(pointer[Label], channel.link.reserve(MESSAGES, sizeof(Label)))
        if label == NULL:
            return
        label.kind = wire.ABORT
        channel.link.commit(MESSAGES, sizeof(Label))
        channel.owes_abort = False
        if channel.ledger != NULL:
            channel.link.wake_peer_thread()  # an idle peer would keep the message's loans
    for _ in range(64):
        op = cast(pointer[Op], channel.outbox.first)
        if op != NULL and storages.have_moved(op.storages):
            end_send(channel, op, MOVED)
            return
        if op == NULL or not (op.written or write_first(channel, op)):
            return
        if op.written < body_size(op) and not write_rest(channel, op):
            return
        remove(address(channel.outbox), address(op.node))
        if op.space == wire.WINDOWS:
            channel.link.wake_peer_thread()
        if op.is_rndv:
            op.state = RTS_SENT
            channel.urgent = True
            if op.nbytes <= channel.eager_limit and not op.sync:
                channel.link.wake_peer_thread()  # there may be room by now
        else:
            op.path = path_of_eager(channel, op.nbytes)
            succeed(channel, op, channel.sent)
    channel.has_work = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_first(channel: Channel, op: pointer[Op]) -> bint:
    small: bint = op.nbytes <= channel.eager_limit
    must_wait: bint = op.sync or not small or op.on_device or cost_of(channel, op) > channel.credit
    if must_wait and not op.is_rndv and not take_slot(channel, op):
        return False
    op.error = OK
    if op.lent_written < op.lent_count and not shared_arrays.write_loans(channel, op):
        if op.error:
            end_send(channel, op, op.error)
        return False
    if not op.is_rndv and body_size(op) <= wire.MAX_WHOLE:
        return write_whole(channel, op)
    # The table goes ahead of a long payload, so that the receiver finds its target meanwhile.
    first: uint64_t = op.header_size if op.nbytes >= MIN_TIMED else body_size(op)
    size: uint32_t = min(first, cast(uint64_t, wire.FRAGMENT))
    head = cast(pointer[Head], channel.link.reserve(MESSAGES, sizeof(Head) + size))
    if head == NULL:
        return False
    head.header_size, head.nbytes = op.header_size, op.nbytes
    flags: cython.int = 0
    if op.is_rndv:
        flags = wire.RTS | (wire.CMA_OFF if op.on_device else channel.cma)
        flags |= wire.STRICT if channel.strict else 0
        if small and not op.on_device:
            flags |= wire.SMALL if op.sync else wire.SMALL | wire.HELD
        head.slot, head.id, head.address, head.runs = op.slot, op.id, 0, 0
        if op.lent_count and not op.viewed:
            flags |= wire.LENT
        if op.map_size:
            flags |= wire.HAS_SOURCE_MAP
            head.address = op.map_size
        elif not (small or op.on_device or flags & wire.LENT):
            describe_source(channel, op, head)
    else:
        channel.credit -= cost_of(channel, op)
        if is_timed(channel, op):
            channel.eager_method = tuner.choose(
                address(channel.eager_tuner), op.nbytes, False, False
            )
            channel.eager_ns = 0
    fill_label(address(head.label), op, wire.START, flags)
    fill_body(op, cast(p_char, head + 1), size, layout.GATHER)
    channel.link.commit(MESSAGES, sizeof(Head) + size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_whole(channel: Channel, op: pointer[Op]) -> bint:
    size: uint32_t = body_size(op)
    label = cast(pointer[Label], channel.link.reserve(MESSAGES, sizeof(Label) + size))
    if label == NULL:
        return False
    channel.credit -= cost_of(channel, op)
    fill_body(op, cast(p_char, label + 1), size, layout.GATHER)
    fill_label(label, op, wire.WHOLE, op.header_size)
    channel.link.commit(MESSAGES, sizeof(Label) + size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_rest(channel: Channel, op: pointer[Op]) -> bint:
    """False if the lane is full, or it is time for other work."""
    if not is_timed(channel, op):
        return write_fragments(channel, op, layout.GATHER)
    nontemporal: bint = channel.eager_method == wire.STREAM_NONTEMPORAL
    began = now()
    done = write_fragments(channel, op, layout.GATHER_NONTEMPORAL if nontemporal else layout.GATHER)
    # Past the cache the receiver has to read from memory, so that way must win by a third.
    channel.eager_ns += (now() - began) * (3 if nontemporal else 2)
    if done:
        tuner.measure(
            address(channel.eager_tuner), op.nbytes, channel.eager_method, channel.eager_ns
        )
    return done


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_timed(channel: Channel, op: pointer[Op]) -> bint:
    return MIN_TIMED <= op.nbytes <= MAX_TIMED and not (op.is_rndv or channel.remote)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_fragments(channel: Channel, op: pointer[Op], how: layout.Copy) -> bint:
    for _ in range(64):
        size: uint32_t = min(body_size(op) - op.written, cast(uint64_t, wire.FRAGMENT))
        frame = channel.link.reserve(MESSAGES, FRAME_ALIGNMENT + size)
        if frame == NULL:
            return False
        fill_body(op, frame + FRAME_ALIGNMENT, size, how)
        cast(pointer[Label], frame).kind = wire.MORE
        channel.link.commit(MESSAGES, FRAME_ALIGNMENT + size)
        if op.written == body_size(op):
            return True
    channel.has_work = True
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill_label(
    label: pointer[Label], op: pointer[Op], kind: cython.int, flags: cython.int
) -> cython.void:
    label.kind, label.space, label.flags = kind, op.space, flags
    label.tag_high, label.tag_low = op.node.tag.high, op.node.tag.low


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill_body(op: pointer[Op], body: p_char, size: uint64_t, how: layout.Copy) -> cython.void:
    of_header: uint64_t = 0
    if op.written < op.header_size:
        of_header = min(size, op.header_size - op.written)
        memcpy(body, op.header + op.written, of_header)
    layout.copy(address(op.cursor), body + of_header, size - of_header, how)
    op.written += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def body_size(op: pointer[Op]) -> uint64_t:
    return op.header_size if op.is_rndv else op.header_size + op.nbytes


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def take_slot(channel: Channel, op: pointer[Op]) -> bint:
    """Makes the send an offer. False while too many are out; one that ends tries again."""
    if channel.rts_bytes and channel.rts_bytes + op.header_size > wire.MAX_RTS_BYTES:
        return False
    free_slots = address(channel.free_slots)
    if free_slots.size:
        free_slots.size -= sizeof(uint32_t)
        op.slot = cast(pointer[uint32_t], free_slots.data + free_slots.size)[0]
    else:
        op.slot = channel.rndv_sends.size // sizeof(pointer[Op])
        if op.slot == link.SLOTS:
            return False
    if not hold_slot(address(channel.rndv_sends), op.slot, op):
        fail(channel, NO_MEMORY, b"a table of at most 256 KiB")
        return False
    channel.last_id = (channel.last_id + 1) & link.ID_MASK
    channel.rts_bytes += op.header_size
    op.id, op.is_rndv, op.path = channel.last_id, True, VIA_STREAM
    channel.link.open_rndv(op.slot, op.id)
    if op.map_size and channel.remote:
        rdma_read.allow_reads(channel, op)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_slot(channel: Channel, op: pointer[Op]) -> cython.void:
    hold_slot(address(channel.rndv_sends), op.slot, NULL)
    place = cast(pointer[uint32_t], extend(address(channel.free_slots), sizeof(uint32_t)))
    if place != NULL:
        place[0] = op.slot
    channel.rts_bytes -= op.header_size
    rdma_read.end_reads(channel, op, op.state != WAITING)
    channel.has_work |= channel.outbox.first != NULL
    free(op.runs)
    op.runs = NULL
    if channel.streaming == op:
        stop_streaming(channel)


def stop_streaming(channel: Channel) -> cython.void:
    """A device may still be reading ahead. What it has read is not sent, so it cannot fail."""
    if channel.streaming != NULL and channel.streaming.on_device:
        channel.outbound.finish()
    channel.streaming = NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def describe_source(channel: Channel, op: pointer[Op], head: pointer[Head]) -> cython.void:
    """Tells the receiver where to read the payload, if its runs are long enough for that."""
    count = layout.count_runs(op.cursor.first, op.nbytes)
    if channel.cma == wire.CMA_OFF or (count > 1 and count > op.nbytes // wire.MIN_RUN):
        return
    only = cython.declare(iovec)
    if count == 1:
        layout.list_runs(op.cursor, op.nbytes, address(only), address(count))
        head.address, head.runs = cast(uint64_t, only.iov_base), 1
        return
    op.runs = cast(pointer[iovec], malloc(count * sizeof(iovec)))
    if op.runs != NULL:
        layout.list_runs(op.cursor, op.nbytes, op.runs, address(count))
        place = cast(cython.p_void, op.runs) if count > 1 else op.runs.iov_base
        head.address, head.runs = cast(uint64_t, place), count


def end_send(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Withdraws the send, which then ends with `error`, unless the receiver has decided first."""
    if op.state == DEFERRED:
        undefer(channel, op)
        channel.has_work = True  # those behind it may be due
    elif op.state == WAITING:
        remove(address(channel.outbox), address(op.node))
        channel.owes_abort |= op.written != 0 or op.lent_written != 0
        channel.has_work |= channel.owes_abort or channel.outbox.first != NULL
    outcome: link.RndvOutcome = link.WITHDRAWN
    if op.is_rndv:
        outcome = channel.link.resolve(True, op.slot, op.id, link.WITHDRAWN)
    decide(channel, op, outcome, error)


def decide(
    channel: Channel, op: pointer[Op], outcome: link.RndvOutcome, error: cython.int
) -> cython.void:
    """Ends a send that is not in the outbox. `error` is for one that nobody took or refused."""
    if op.is_rndv:
        free_slot(channel, op)
        if op.on_device:
            device_ipc.wait_for_own_reads()
    if outcome == link.TAKEN:
        succeed(channel, op, channel.sent)
    elif outcome == link.REFUSED_MISMATCH:
        finish(channel, op, MISMATCH)
    elif outcome == link.REFUSED_PATH:
        finish(channel, op, PATH_REFUSED)
    elif outcome == link.REFUSED_KEY:
        finish(channel, op, REVOKED)
    elif outcome == link.REFUSED_DEVICE:
        finish(channel, op, PEER_FAILED)
    else:
        if error == MALFORMED:
            fail(channel, error, b"an offer that is done but has no verdict")
        elif op.is_rndv and op.state != WAITING:
            control = new_control(wire.CANCEL, op.slot, op.id, 0)
            send_control(channel, address(control))
            if op.viewed and not channel.error:  # an idle peer would keep the loans
                write_controls(channel)
                channel.link.wake_peer_thread()
        if error == PEER_LOST and channel.closing and op.space <= wire.CALLS:
            channel.lost_sends += not channel.peer_was_lost
        finish(channel, op, error)


def end_sends(channel: Channel, error: cython.int) -> cython.void:
    space: cython.int
    for space in range(wire.SPACES):
        while channel.deferred_sends[space].first != NULL:
            end_send(channel, cast(pointer[Op], channel.deferred_sends[space].first), error)
    while channel.outbox.first != NULL:
        end_send(channel, cast(pointer[Op], channel.outbox.first), error)
    slot: uint32_t = 0
    while channel.rts_bytes and slot < link.SLOTS:
        op = cast(pointer[Op], slot_holder(address(channel.rndv_sends), slot))
        if op != NULL:
            end_send(channel, op, error)
        slot += 1
