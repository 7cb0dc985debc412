"""Reads the message lane. Every field is the peer's word, and is copied and checked first."""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, uint32_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import credit, match, shared_arrays, wire
from cython.cimports.pinwire._protocol.channel import (
    FINISHED,
    MALFORMED,
    NO_DEVICE_TARGET,
    NO_FILES,
    NO_MEMORY,
    NO_ROOM,
    OK,
    RECEIVING_EAGER,
    SENDER_WITHDREW,
    VIA_STREAM,
    Channel,
    Envelope,
    Op,
    fail,
    free_envelope,
    header_of,
    hold_slot,
    path_of_eager,
    slot_holder,
)
from cython.cimports.pinwire._protocol.match_queue import Tag
from cython.cimports.pinwire._protocol.receive import MAX_READ_PER_PASS
from cython.cimports.pinwire._protocol.rndv import device_ipc
from cython.cimports.pinwire._protocol.wire import Head, Label
from cython.cimports.pinwire._transport.link import FRAME_ALIGNMENT, MESSAGES, SLOTS


def read_messages(channel: Channel, goal: pointer[Op], for_receives: bint) -> bint:
    """True if the lane was left empty.

    A message that stays in the lane can later go straight to its target, so reading stops when
    `goal` has finished or, if it is only `for_receives`, when nothing is pending.
    """
    size: uint32_t = 0
    read: uint64_t = 0
    channel.stalled = False
    while not channel.pending_error and (goal == NULL or goal.state != FINISHED):
        if for_receives and not channel.pending:
            break
        frame = channel.link.peek(MESSAGES, address(size))
        if frame == NULL:
            channel.peer_called = False
            return True
        if read > MAX_READ_PER_PASS:
            channel.has_work = True
            break
        if not on_frame(channel, frame, size):
            break
        channel.link.consume(MESSAGES, size)
        read += max(size, 64)
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_frame(channel: Channel, frame: p_char, size: uint32_t) -> bint:
    """False if the frame must stay in the lane."""
    head = cython.declare(Head)
    memset(address(head), 0, sizeof(Head))
    if size >= sizeof(Label):
        memcpy(address(head.label), frame, sizeof(Label))
    barrier()
    kind = head.label.kind
    if kind >= wire.ARENA and channel.remote:
        kind = 0
    if kind >= wire.ARENA and kind <= wire.LEND:
        return shared_arrays.on_frame(channel, kind, frame, size)
    if kind == wire.HANDLE:
        if device_ipc.on_handle(channel, frame, size):
            return True
        match.end_posted(channel, NO_FILES)
        return False
    if kind == wire.ABORT:
        if channel.arriving != NULL:
            match.drop_message(channel, channel.arriving, SENDER_WITHDREW)
        imported.free_bundle(channel.bundle)
        channel.bundle = NULL
        return True
    if channel.arriving != NULL:
        if kind == wire.MORE and size >= FRAME_ALIGNMENT:
            on_body(channel, frame + FRAME_ALIGNMENT, size - FRAME_ALIGNMENT)
            return True
    elif kind == wire.WHOLE and head.label.flags <= size - sizeof(Label):
        head.header_size, head.label.flags = head.label.flags, 0
        head.nbytes = size - sizeof(Label) - head.header_size
        return on_start(channel, address(head), frame + sizeof(Label), size - sizeof(Label))
    elif kind == wire.START and size >= sizeof(Head):
        memcpy(address(head), frame, sizeof(Head))
        barrier()
        return on_start(channel, address(head), frame + sizeof(Head), size - sizeof(Head))
    fail(channel, MALFORMED, b"a message frame of the wrong kind or size")
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_start(channel: Channel, head: pointer[Head], body: p_char, size: uint64_t) -> bint:
    fault = check_head(channel, head)
    if fault != NULL:
        fail(channel, MALFORMED, fault)
        return False
    is_rndv: bint = head.label.flags & wire.RTS
    if not is_rndv and size >= head.header_size and receive_directly(channel, head, body):
        body += head.header_size
        size -= head.header_size
    else:
        capacity = head.header_size + (0 if is_rndv else head.nbytes)
        envelope = new_envelope(channel, head, capacity, NULL)
        if envelope == NULL:
            # The message waits in the lane, and the receives cannot see past it.
            channel.stalled_bytes, channel.stalled = capacity, True
            match.end_posted(channel, NO_ROOM)
            return False
        if not is_rndv:
            envelope.data = header_of(envelope) + head.header_size
        channel.arriving, channel.arrived = envelope, 0
    channel.arriving.bundle, channel.bundle = channel.bundle, NULL
    channel.order += 1
    channel.arriving.node.order = channel.order
    channel.charged += channel.arriving.cost
    on_body(channel, body, size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def check_head(channel: Channel, head: pointer[Head]) -> p_const_char:
    if head.label.space >= wire.SPACES:
        return b"a message in an unknown space"
    if not 0 < head.header_size <= wire.MAX_HEADER or head.nbytes > INT64_MAX // 2:
        return b"a message of an impossible size"
    lent: uint64_t = 0 if channel.bundle == NULL else channel.bundle.nbytes
    is_rndv: bint = head.label.flags & wire.RTS
    if head.label.flags & wire.HAS_SOURCE_MAP:
        if not is_rndv or head.address >= head.header_size or (head.address | head.header_size) % 8:
            return b"a chart that does not fit its table"
        if not (channel.link.is_local or channel.link.min_read):
            return b"a chart from another host"
    elif head.label.flags & wire.LENT:  # noqa: SIM102
        if lent != head.nbytes or not is_rndv:
            return b"a payload that its loans do not add up to"
    if not is_rndv:
        cost = wire.cost(head.header_size + head.nbytes, lent, channel.max_queued)
        if channel.charged + cost > channel.max_queued:
            return b"more eager data than max_queued_bytes allows"
    elif head.slot >= SLOTS or channel.rts_bytes_received > wire.MAX_HEADER:
        return b"more offers than are allowed"
    elif head.runs > max(head.nbytes // wire.MIN_RUN, 1):
        return b"an offer with too many runs"
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def receive_directly(channel: Channel, head: pointer[Head], body: p_char) -> bint:
    """Starts an eager message straight into a posted receive, if one is ready for it."""
    tag = Tag(head.label.tag_low, head.label.tag_high)
    op = match.take_receive(channel, head.label.space, tag)
    if op == NULL:
        return False
    envelope: pointer[Envelope] = NULL
    if op.event == NULL:
        envelope = new_envelope(channel, head, head.header_size, op.spare)
    if envelope == NULL:
        match.seek_message(channel, op)
        return False
    if envelope == op.spare:
        op.spare = NULL
    memcpy(header_of(envelope), body, head.header_size)
    envelope.bundle = channel.bundle
    bound = match.bind(channel, op, envelope)
    if bound and op.refusal != NO_DEVICE_TARGET:
        op.state = RECEIVING_EAGER
        channel.arriving, channel.arrived = envelope, head.header_size
        return True
    envelope.bundle = NULL
    free_envelope(envelope)
    if bound:
        op.envelope = NULL
        match.seek_message(channel, op)
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def new_envelope(
    channel: Channel, head: pointer[Head], capacity: uint64_t, spare: pointer[Envelope]
) -> pointer[Envelope]:
    envelope = spare
    if spare != NULL and spare.capacity >= capacity:
        capacity = spare.capacity
    else:
        envelope = cast(pointer[Envelope], malloc(sizeof(Envelope) + capacity))
        if envelope == NULL:
            return NULL
    envelope.node.tag.low, envelope.node.tag.high = head.label.tag_low, head.label.tag_high
    envelope.space, envelope.flags = head.label.space, head.label.flags
    envelope.header_size, envelope.nbytes, envelope.capacity = (
        head.header_size,
        head.nbytes,
        capacity,
    )
    envelope.slot, envelope.id = head.slot, head.id
    envelope.address, envelope.runs = head.address, head.runs
    envelope.data, envelope.op, envelope.bundle, envelope.viewed = NULL, NULL, NULL, 0
    if channel.bundle != NULL and not head.label.flags & wire.LENT:
        envelope.viewed = channel.bundle.nbytes
    envelope.at_sender = envelope.queued = envelope.claimed = envelope.owns_data = False
    envelope.error, envelope.next_held, envelope.node.order = OK, NULL, 0
    envelope.queued_at = 0
    if head.label.flags & wire.RTS:
        envelope.cost, envelope.path = 0, VIA_STREAM
    else:
        size = head.header_size + head.nbytes
        envelope.cost = wire.cost(size, envelope.viewed, channel.max_queued)
        envelope.path = path_of_eager(channel, head.nbytes)
    return envelope


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_body(channel: Channel, body: p_char, size: uint64_t) -> cython.void:
    envelope = channel.arriving
    is_rndv: bint = envelope.flags & wire.RTS
    total = envelope.header_size + (0 if is_rndv else envelope.nbytes)
    if size > total - channel.arrived:
        fail(channel, MALFORMED, b"a message longer than it said")
        return
    op = envelope.op
    if op != NULL:
        layout.copy(address(op.cursor), body, size, layout.SCATTER)
    elif envelope.owns_data:
        memcpy(envelope.data + channel.arrived - envelope.header_size, body, size)
    else:
        memcpy(header_of(envelope) + channel.arrived, body, size)
    channel.arrived += size
    if channel.arrived < total:
        return
    channel.arriving = NULL
    if op != NULL:
        match.complete(channel, op, OK)
        return
    queued, space = channel.queued, envelope.space
    if is_rndv:
        on_rts(channel, envelope)
    else:
        match.deliver(channel, envelope)
    channel.unexpected += channel.queued > queued and space < wire.WINDOWS


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_rts(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    # Its CANCEL travels in another lane, so a withdrawn offer may still hold the slot.
    old = cast(pointer[Envelope], slot_holder(address(channel.envelopes), envelope.slot))
    if old != NULL:
        match.drop_message(channel, old, SENDER_WITHDREW)
    if not channel.link.is_rndv_open(envelope.slot, envelope.id):
        free_envelope(envelope)
    elif not hold_slot(address(channel.envelopes), envelope.slot, envelope):
        free_envelope(envelope)
        fail(channel, NO_MEMORY, b"a table of at most 256 KiB")
    else:
        envelope.at_sender = True
        channel.rts_bytes_received += envelope.header_size
        if envelope.flags & wire.HELD and not envelope.flags & (wire.LENT | wire.HAS_SOURCE_MAP):
            credit.hold(channel, envelope)
        match.deliver(channel, envelope)
