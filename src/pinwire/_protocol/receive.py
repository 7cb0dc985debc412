"""Reads the message lane. Every field is untrusted input, so it is copied and then checked."""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, uint32_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import cancel, credit, match, replace, wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    fail,
    free_envelope,
    hold_slot,
    path_of_eager,
    send_control,
    slot_holder,
)
from cython.cimports.pinwire._protocol.local import descriptors, shared_arrays
from cython.cimports.pinwire._protocol.match_queue import Tag
from cython.cimports.pinwire._protocol.op import (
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
    Envelope,
    Op,
    header_of,
)
from cython.cimports.pinwire._protocol.receive import MAX_READ_PER_PASS
from cython.cimports.pinwire._protocol.rndv import device_import
from cython.cimports.pinwire._protocol.wire import Head, Label, new_control, space_has
from cython.cimports.pinwire._transport.link import FRAME_ALIGNMENT, MESSAGES, SLOTS


def read_messages(channel: Channel, goal: pointer[Op], for_receives: bint) -> bint:
    """Reads frames from the message lane. Returns True if it left the lane empty.

    A message that stays in the lane can later go straight to its target. So reading stops when
    `goal` has finished or, with `for_receives`, when no operation is pending.
    """
    size: uint32_t = 0
    read: uint64_t = 0
    channel.receiving.stalled = False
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
    """Handles one frame. Returns False if the frame must stay in the lane."""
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
    if kind == wire.DESCRIPTOR:
        return descriptors.on_frame(channel)
    if kind == wire.HANDLE:
        verdict = device_import.on_handle(channel, frame, size)
        if verdict == device_import.HANDLE_REFUSED:
            cancel.end_posted(channel, NO_FILES)
        channel.has_work |= verdict == device_import.HANDLE_POSTPONED
        return verdict == device_import.HANDLE_TAKEN
    if kind == wire.ABORT:
        if channel.receiving.arriving != NULL:
            match.drop_message(channel, channel.receiving.arriving, SENDER_WITHDREW)
        imported.free_bundle(channel.receiving.bundle)
        channel.receiving.bundle = NULL
        return True
    if channel.receiving.arriving != NULL:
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
    if head.label.flags & wire.REPLACES and not channel.receiving.has_replacements:
        channel.receiving.has_replacements = True
        if channel.receiving.is_posting:  # the receive must first see what follows in the lane
            channel.has_work = True
            return False
    is_rndv: bint = head.label.flags & wire.RTS
    if not is_rndv and size >= head.header_size and receive_directly(channel, head, body):
        body += head.header_size
        size -= head.header_size
    else:
        capacity = head.header_size + (0 if is_rndv else head.nbytes)
        envelope = new_envelope(channel, head, capacity, NULL)
        if envelope == NULL:
            # The message stays in the lane and blocks those behind it, so posted receives fail.
            channel.receiving.stalled_bytes, channel.receiving.stalled = capacity, True
            cancel.end_posted(channel, NO_ROOM)
            return False
        if not is_rndv:
            envelope.data = header_of(envelope) + head.header_size
        channel.receiving.arriving, channel.receiving.arrived = envelope, 0
    channel.receiving.arriving.bundle, channel.receiving.bundle = channel.receiving.bundle, NULL
    channel.order += 1
    channel.receiving.arriving.node.order = channel.order
    channel.receiving.charged += channel.receiving.arriving.cost
    if head.label.flags & wire.WANTS_ACK:
        control = new_control(wire.ACK, 0, 0, 0)
        send_control(channel, address(control))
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
    lent: uint64_t = 0 if channel.receiving.bundle == NULL else channel.receiving.bundle.nbytes
    is_rndv: bint = head.label.flags & wire.RTS
    if head.label.flags & wire.HAS_SOURCE_MAP:
        if not is_rndv or head.address >= head.header_size or (head.address | head.header_size) % 8:
            return b"a source map that does not fit its header"
        if not (channel.link.is_local or channel.link.rdma is not None):
            return b"a source map from another host"
    elif head.label.flags & wire.LENT:  # noqa: SIM102
        if lent != head.nbytes or not is_rndv:
            return b"a payload that its loans do not add up to"
    if not is_rndv:
        cost = wire.cost(head.header_size + head.nbytes, lent, channel.settings.max_queued)
        if channel.receiving.charged + cost > channel.settings.max_queued:
            return b"more eager data than max_queued_bytes allows"
    elif head.slot >= SLOTS or channel.receiving.rts_bytes_received > wire.MAX_HEADER:
        return b"more RTS frames than are allowed"
    elif head.runs > max(head.nbytes // wire.MIN_RUN, 1):
        return b"an RTS with too many runs"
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
        envelope = new_envelope(channel, head, head.header_size, op.recv.spare)
    if envelope == NULL:
        match.seek_message(channel, op)
        return False
    if envelope == op.recv.spare:
        op.recv.spare = NULL
    memcpy(header_of(envelope), body, head.header_size)
    envelope.bundle = channel.receiving.bundle
    bound = match.bind(channel, op, envelope)
    if bound and op.recv.refusal != NO_DEVICE_TARGET:
        op.state = RECEIVING_EAGER
        channel.receiving.arriving, channel.receiving.arrived = envelope, head.header_size
        return True
    envelope.bundle = NULL
    free_envelope(envelope)
    if bound:
        op.recv.envelope = NULL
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
    if channel.receiving.bundle != NULL and not head.label.flags & wire.LENT:
        envelope.viewed = channel.receiving.bundle.nbytes
    envelope.at_sender = envelope.queued = envelope.claimed = envelope.owns_data = False
    envelope.error, envelope.next_held, envelope.node.order = OK, NULL, 0
    envelope.queued_at, envelope.transfer = 0, NULL
    if head.label.flags & wire.RTS:
        envelope.cost, envelope.path = 0, VIA_STREAM
    else:
        size = head.header_size + head.nbytes
        envelope.cost = wire.cost(size, envelope.viewed, channel.settings.max_queued)
        envelope.path = path_of_eager(channel, head.nbytes)
    return envelope


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_body(channel: Channel, body: p_char, size: uint64_t) -> cython.void:
    envelope = channel.receiving.arriving
    is_rndv: bint = envelope.flags & wire.RTS
    total = envelope.header_size + (0 if is_rndv else envelope.nbytes)
    if size > total - channel.receiving.arrived:
        fail(channel, MALFORMED, b"a message longer than it said")
        return
    op = envelope.op
    if op != NULL:
        layout.copy(address(op.cursor), body, size, layout.SCATTER)
    elif envelope.owns_data:
        memcpy(envelope.data + channel.receiving.arrived - envelope.header_size, body, size)
    else:
        memcpy(header_of(envelope) + channel.receiving.arrived, body, size)
    channel.receiving.arrived += size
    if channel.receiving.arrived < total:
        return
    channel.receiving.arriving = NULL
    if op != NULL:
        match.complete(channel, op, OK)
        return
    if is_rndv and not on_rts(channel, envelope):
        return
    if envelope.flags & wire.REPLACES:
        replace.drop_earlier(channel, envelope)
    queued, space = channel.receiving.queued, envelope.space
    match.deliver(channel, envelope)
    channel.counters.unexpected += channel.receiving.queued > queued and space_has(
        space, wire.COUNTED
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_rts(channel: Channel, envelope: pointer[Envelope]) -> bint:
    """Gives the envelope its slot. Otherwise frees it, and returns False."""
    # A CANCEL travels in another lane, so a withdrawn RTS may still hold the slot.
    old = cast(pointer[Envelope], slot_holder(address(channel.receiving.envelopes), envelope.slot))
    if old != NULL:
        match.drop_message(channel, old, SENDER_WITHDREW)
    if not channel.link.is_rndv_open(envelope.slot, envelope.id):
        free_envelope(envelope)
        return False
    if not hold_slot(address(channel.receiving.envelopes), envelope.slot, envelope):
        free_envelope(envelope)
        fail(channel, NO_MEMORY, b"a table of at most 256 KiB")
        return False
    envelope.at_sender = True
    channel.receiving.rts_bytes_received += envelope.header_size
    is_last: bint = envelope.flags & wire.REPLACES and channel.receiving.fetches_replacements
    if envelope.flags & wire.HELD or is_last:
        credit.hold(channel, envelope)
    return True
