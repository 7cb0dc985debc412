"""The sender's driver of rendezvous (rndv): it writes the RTS, serves each CTS and takes the FIN.

Each rendezvous send has a slot, by which the receiver's frames name it.
"""

import cython
from cython import NULL, address, bint, cast, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import match_queue, wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    count_fallback,
    fail,
    finish,
    hold_slot,
    send_control,
    slot_holder,
    succeed,
    write_controls,
)
from cython.cimports.pinwire._protocol.local import shared_arrays
from cython.cimports.pinwire._protocol.op import (
    CTS_RECEIVED,
    DEVICE_FAILED,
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
    VIA_BOUNCE,
    VIA_IPC,
    VIA_STREAM,
    WAITING,
    Op,
)
from cython.cimports.pinwire._protocol.rndv import device_export
from cython.cimports.pinwire._protocol.rndv.method import (
    BLOCKED,
    SEND_FAILED,
    SENT_ALL,
    Method,
    methods,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame, Head, new_control, space_has
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.pinwire._util.debug import check
from cython.cimports.posix.uio import iovec


def take_slot(channel: Channel, op: pointer[Op]) -> bint:
    """Makes the send a rendezvous. Returns False while too many are outstanding.

    The outbox is tried again when one of them ends.
    """
    if (
        channel.sending.rts_bytes
        and channel.sending.rts_bytes + op.send.header_size > wire.MAX_RTS_BYTES
    ):
        return False
    free_slots = address(channel.sending.free_slots)
    if free_slots.size:
        free_slots.size -= sizeof(uint32_t)
        op.send.slot = cast(pointer[uint32_t], free_slots.data + free_slots.size)[0]
    else:
        op.send.slot = channel.sending.rndv_sends.size // sizeof(pointer[Op])
        if op.send.slot == link.SLOTS:
            return False
    if not hold_slot(address(channel.sending.rndv_sends), op.send.slot, op):
        fail(channel, NO_MEMORY, b"a table of at most 256 KiB")
        return False
    channel.sending.last_id = (channel.sending.last_id + 1) & link.ID_MASK
    channel.sending.rts_bytes += op.send.header_size
    op.send.id, op.send.is_rndv, op.path = channel.sending.last_id, True, VIA_STREAM
    channel.link.open_rndv(op.send.slot, op.send.id)
    op.send.cts.offset = 0
    if op.send.map_size and channel.remote:
        op.send.epoch = channel.link.rdma.allow_reads()
        op.send.reads_allowed = op.send.epoch >= 0
        cast(pointer[int64_t], op.send.header + op.send.header_size - op.send.map_size)[0] = (
            op.send.epoch
        )
    return True


def describe_rts(channel: Channel, op: pointer[Op], head: pointer[Head]) -> cython.int:
    """Fills in where the payload lies, and returns the frame's flags."""
    small: bint = op.nbytes <= channel.settings.eager_limit
    flags: cython.int = wire.RTS | (wire.CMA_OFF if op.on_device else channel.settings.cma)
    flags |= wire.STRICT if channel.settings.strict else 0
    if small and not op.on_device:
        flags |= wire.SMALL if op.send.sync else wire.SMALL | wire.HELD
    head.slot, head.id, head.address, head.runs = op.send.slot, op.send.id, 0, 0
    if op.send.lent_count and not op.viewed:
        flags |= wire.LENT
    if op.send.map_size:
        flags |= wire.HAS_SOURCE_MAP
        head.address = op.send.map_size
    elif not (small or op.on_device or flags & wire.LENT):
        describe_source(channel, op, head)
    return flags


def on_answer(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    """Takes a CTS, a STOP or a FIN."""
    op = cast(pointer[Op], slot_holder(address(channel.sending.rndv_sends), control.slot))
    if op == NULL or op.send.id != control.id:
        return  # the send has already ended on this side
    if op.state == WAITING:
        fail(channel, MALFORMED, b"an answer to an RTS not yet sent")
    elif control.kind == wire.CTS:
        on_cts(channel, op, control)
    elif control.kind == wire.FIN:
        on_fin(channel, op, control)
    else:
        op.state = RTS_SENT
        stop_streaming(channel, op)


def write_streams(channel: Channel, chunks: cython.int) -> bint:
    """Serves the oldest CTS and one that may overtake it. True if any bytes moved.

    The two share a lane, so they take turns to go first.
    """
    small = find_overtaker(channel)
    oldest = cast(pointer[Op], channel.sending.streams.first)
    if small == NULL:
        return serve(channel, oldest, chunks)
    channel.sending.small_first = not channel.sending.small_first
    moved = serve(channel, small if channel.sending.small_first else oldest, chunks)
    return serve(channel, oldest if channel.sending.small_first else small, chunks) or moved


def withdraw(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Ends a send that is in no queue with `error`, unless the receiver has decided first."""
    outcome: link.RndvOutcome = link.WITHDRAWN
    if op.send.is_rndv:
        outcome = channel.link.resolve(True, op.send.slot, op.send.id, link.WITHDRAWN)
    decide(channel, op, outcome, error)


def withdraw_all(channel: Channel, error: cython.int) -> cython.void:
    slot: uint32_t = 0
    while channel.sending.rts_bytes and slot < link.SLOTS:
        op = cast(pointer[Op], slot_holder(address(channel.sending.rndv_sends), slot))
        if op != NULL:
            withdraw(channel, op, error)
        slot += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_cts(channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]) -> cython.void:
    if not cts.offset and storages.have_moved(op.storages):
        withdraw(channel, op, MOVED)
        return
    if cts.method >= wire.METHODS or cts.fallback >= wire.FALLBACKS or cts.offset > op.nbytes:
        fail(channel, MALFORMED, b"a CTS out of range")
        return
    method, size = methods[cts.method], cast(uint64_t, cts.value)
    fault: p_const_char = cast(Method, method).check_cts(channel, op, cts)
    if fault == NULL and size > op.nbytes - cts.offset:
        fault = b"a put past the end of the message"
    if fault != NULL:
        fail(channel, MALFORMED, fault)
        return
    if not cast(Method, method).reads_source:
        end_reads(channel, op, False)
    if cts.fallback:
        count_fallback(channel, cts.fallback, channel.settings.cma != wire.CMA_AUTO)
    stop_streaming(channel, op)
    # Some methods send many CTS frames, each of which starts where the last one ended, or later.
    if op.state != CTS_RECEIVED or cts.offset < op.send.cts.offset:
        layout.start(address(op.cursor), op.cursor.first)
        op.send.cts.offset = 0
    layout.skip(address(op.cursor), cts.offset - op.send.cts.offset)
    op.state, op.path = CTS_RECEIVED, cast(Method, method).path
    op.send.cts, op.send.cts_end = cts[0], cts.offset + size if size else op.nbytes
    if cast(Method, method).sends(cts):
        op.send.is_streaming = True
        match_queue.append(address(channel.sending.streams), address(op.node))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_fin(channel: Channel, op: pointer[Op], fin: pointer[ControlFrame]) -> cython.void:
    op.fallback = fin.fallback if fin.fallback < wire.FALLBACKS else 0
    if op.on_device:
        op.path = VIA_IPC if fin.value == VIA_IPC else VIA_BOUNCE
    outcome: link.RndvOutcome = fin.outcome
    if channel.remote:
        end_reads(channel, op, False)
    else:  # the outcome in shared memory is authoritative, and `resolve` reads it
        outcome = channel.link.resolve(True, op.send.slot, op.send.id, link.WITHDRAWN)
    decide(channel, op, outcome, MALFORMED)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_overtaker(channel: Channel) -> pointer[Op]:
    """The oldest send in `streams` that is much smaller than the first, and may pass it."""
    first = cast(pointer[Op], channel.sending.streams.first)
    limit: uint64_t = (first.nbytes - first.send.cts.offset) // wire.OVERTAKING_RATIO
    op = cast(pointer[Op], first.node.next)
    # The search is bounded, since the peer controls the length of the list. A send from device
    # memory never overtakes, because the first send may be using the copier.
    for _ in range(64):
        if op == NULL or (
            op.nbytes - op.send.cts.offset <= limit and not op.on_device and may_pass(op)
        ):
            return op
        op = cast(pointer[Op], op.node.next)
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def may_pass(op: pointer[Op]) -> bint:
    other = cast(pointer[Op], op.node.prev)
    while other != NULL and not wire.keep_order(op.space, op.node.tag, other.space, other.node.tag):
        other = cast(pointer[Op], other.node.prev)
    return other == NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def serve(channel: Channel, op: pointer[Op], chunks: cython.int) -> bint:
    check(op.send.is_streaming and op.state == CTS_RECEIVED, "only a send with a CTS is served")
    result = cast(Method, methods[op.send.cts.method]).send(channel, op, chunks)
    if result == SEND_FAILED:
        op.failure = channel.outbound.finish()
        withdraw(channel, op, DEVICE_FAILED)
    elif result == SENT_ALL:
        stop_streaming(channel, op)
        if channel.remote and not space_has(op.space, wire.SERVED_BY_THREAD):
            decide(channel, op, link.TAKEN, OK)
        # A remote link has just been written to, and another pass would only cost system calls.
        return not channel.remote or channel.sending.streams.first != NULL
    return result != BLOCKED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stop_streaming(channel: Channel, op: pointer[Op]) -> cython.void:
    if not op.send.is_streaming:
        return
    if op.on_device and channel.sending.streams.first == address(op.node):
        channel.outbound.finish()  # the read-ahead is discarded, so its failure is ignored
    op.send.is_streaming = False
    match_queue.remove(address(channel.sending.streams), address(op.node))
    channel.has_work |= channel.sending.streams.first != NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def end_reads(channel: Channel, op: pointer[Op], may_be_read: bint) -> cython.void:
    """Ends the peer's RDMA reads. Afterwards the link no longer touches the payload."""
    if op.send.reads_allowed:
        op.send.reads_allowed = False
        channel.link.rdma.end_reads(op.send.epoch, may_be_read)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def describe_source(channel: Channel, op: pointer[Op], head: pointer[Head]) -> cython.void:
    """Tells the receiver where to read the payload, if its runs are long enough for that."""
    count = layout.count_runs(op.cursor.first, op.nbytes)
    if channel.settings.cma == wire.CMA_OFF or (count > 1 and count > op.nbytes // wire.MIN_RUN):
        return
    only = cython.declare(iovec)
    if count == 1:
        layout.list_runs(op.cursor, op.nbytes, address(only), address(count))
        head.address, head.runs = cast(uint64_t, only.iov_base), 1
        return
    op.send.runs = cast(pointer[iovec], malloc(count * sizeof(iovec)))
    if op.send.runs != NULL:
        layout.list_runs(op.cursor, op.nbytes, op.send.runs, address(count))
        addr = cast(cython.p_void, op.send.runs) if count > 1 else op.send.runs.iov_base
        head.address, head.runs = cast(uint64_t, addr), count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_slot(channel: Channel, op: pointer[Op]) -> cython.void:
    hold_slot(address(channel.sending.rndv_sends), op.send.slot, NULL)
    added = cast(pointer[uint32_t], extend(address(channel.sending.free_slots), sizeof(uint32_t)))
    if added != NULL:
        added[0] = op.send.slot
    channel.sending.rts_bytes -= op.send.header_size
    end_reads(channel, op, op.state != WAITING)
    channel.has_work |= channel.sending.outbox.first != NULL
    free(op.send.runs)
    op.send.runs = NULL
    if channel.sending.prefilled == op:
        channel.sending.prefilled = NULL
    stop_streaming(channel, op)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def decide(
    channel: Channel, op: pointer[Op], outcome: link.RndvOutcome, error: cython.int
) -> cython.void:
    """Finishes a send that is in no queue. `error` applies if it was neither taken nor refused."""
    if op.send.is_rndv:
        free_slot(channel, op)
        if op.on_device:
            device_export.wait_for_own_reads()
        if outcome != link.TAKEN and shared_arrays.is_provisional(op):
            shared_arrays.revoke_loans(channel, op)
    if outcome == link.TAKEN:
        succeed(channel, op, channel.counters.sent)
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
            fail(channel, error, b"a FIN without an outcome")
        elif op.send.is_rndv and op.state != WAITING:
            control = new_control(wire.CANCEL, op.send.slot, op.send.id, 0)
            send_control(channel, address(control))
            # An idle peer would keep the loans and descriptors.
            if (op.viewed or op.send.descriptor_count) and not channel.error:
                write_controls(channel)
                channel.link.wake_peer_thread()
        if error == PEER_LOST and channel.closing and space_has(op.space, wire.REPORTS_LOSS):
            channel.counters.lost_sends += not channel.peer_was_lost
        finish(channel, op, error)
