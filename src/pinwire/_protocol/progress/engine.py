"""One bounded pass over a channel's work, by whichever thread is at hand."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._protocol import credit, match, receive, rma, send, shared_arrays, wire
from cython.cimports.pinwire._protocol.channel import (
    CLOSED_HERE,
    MALFORMED,
    PEER_CLOSED,
    PEER_LOST,
    SENDER_WITHDREW,
    Channel,
    Envelope,
    Op,
    break_off,
    slot_holder,
    write_notes,
)
from cython.cimports.pinwire._protocol.progress import channel_set, deferred
from cython.cimports.pinwire._protocol.progress.engine import HEAVY, POSTED_ONLY
from cython.cimports.pinwire._protocol.rndv import (
    device_export,
    device_ipc,
    rdma_read,
    receiver,
    select,
    sender,
    stream,
)
from cython.cimports.pinwire._protocol.wire import Note
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, CONTROL


def pump(channel: Channel, goal: pointer[Op], effort: cython.int) -> cython.void:
    """Leaves `channel.behind` set if another pass could do more without the peer."""
    if channel.shut:
        return
    channel.behind = False
    fate: link.Fate = link.OPEN
    drained: bint = False
    if channel.deferred:
        deferred.poll(channel)
    if not channel.error:
        fate = channel.link.refresh()
        if fate == link.GARBLED:
            break_off(channel, MALFORMED, b"a frame that does not fit its ring or stream")
        read_control(channel)
        if fate != link.OPEN:
            send.end_sends(channel, send_error(channel, fate))
        elif channel.outbox.first != NULL or channel.owes_abort:
            send.write_messages(channel)
        if channel.ledger != NULL and channel.ledger.has_freed and fate == link.OPEN:
            shared_arrays.write_freed(channel)
        if channel.wanted.kind and fate == link.OPEN:
            device_export.write_handle(channel)
        if channel.audit_due and fate == link.OPEN:
            device_export.audit(channel)
        drained = receive.read_messages(channel, goal, effort == POSTED_ONLY)
        if channel.remote and drained:
            drained = read_on(channel, goal, effort)
    if not channel.trouble or channel.error:
        move_payloads(channel, effort)
        if channel.job_count or channel.matchers[wire.WINDOWS].messages.nodes.first != NULL:
            rma.serve(channel)
    if channel.trouble and not channel.error:
        end_channel(channel, channel.trouble)
        channel.link.announce(link.LOST)
    elif drained and fate >= link.CLOSED:
        end_channel(channel, send_error(channel, fate))
    elif channel.abandoned and not channel.pending and not channel.error:
        end_channel(channel, CLOSED_HERE)
        channel.link.announce(link.CLOSED)
    elif drained and fate == link.CLOSING:
        rma.end_reads(channel)
    publish(channel)


def read_on(channel: Channel, goal: pointer[Op], effort: cython.int) -> bint:
    """The lanes of a remote link take turns. True if the message lane was left empty."""
    size: uint32_t = 0
    for _ in range(16):
        if channel.link.peek(CONTROL, address(size)) == NULL:
            break
        read_control(channel)
        if not receive.read_messages(channel, goal, effort == POSTED_ONLY):
            return False
    return True


def read_control(channel: Channel) -> cython.void:
    note = cython.declare(Note)
    size: uint32_t = 0
    for _ in range(512):  # more than a full lane
        frame = channel.link.peek(CONTROL, address(size))
        if frame == NULL or channel.trouble:
            return
        note.kind = 0
        if size == sizeof(Note):
            memcpy(address(note), frame, sizeof(Note))
        barrier()
        channel.link.consume(CONTROL, size)
        on_note(channel, address(note))
    channel.behind = True


def on_note(channel: Channel, note: pointer[Note]) -> cython.void:
    if channel.remote and note.kind > wire.CREDIT:
        note.kind = 0  # those are for device memory on this host
    if wire.CLEAR <= note.kind <= wire.DONE:
        sender.on_answer(channel, note)
    elif note.kind == wire.CANCEL:
        offer = cast(pointer[Envelope], slot_holder(address(channel.envelopes), note.slot))
        if offer != NULL and offer.id == note.id:
            match.drop_message(channel, offer, SENDER_WITHDREW)
    elif note.kind == wire.PUSHED:
        receiver.on_pushed(channel, note)
    elif note.kind == wire.WANT:
        channel.wanted = note[0]
    elif note.kind == wire.OPENED:
        device_export.on_opened(channel, note)
    elif note.kind == wire.RELEASED:
        device_ipc.on_released(channel, note)
    elif note.kind == wire.CREDIT and note.value > 0:
        channel.credit += note.value
    else:
        break_off(channel, MALFORMED, b"a control frame of the wrong kind or size")


def move_payloads(channel: Channel, effort: cython.int) -> cython.void:
    size: uint32_t = 0
    if channel.held_back != NULL and credit.is_due(channel):
        credit.start(channel)
    if channel.remote and channel.transfer.op != NULL and channel.transfer.way == wire.GET:
        rdma_read.step(channel)
    if channel.transfers.first != NULL:
        select.start_transfers(channel)
    streamed: bint = not channel.error and channel.link.peek(BULK, address(size)) != NULL
    copying: bint = channel.transfer.op != NULL and receiver.is_copying(channel)
    if not (streamed or copying or channel.streaming != NULL):
        return
    if effort != HEAVY:
        channel.behind = True
        return
    publish(channel)  # so that the peer does not wait for our copy
    # The two directions take short turns: an exchange of faces reads and writes the same lines.
    both: bint = channel.streaming != NULL and channel.transfer.op != NULL and not channel.remote
    chunks: cython.int = 1 if both else 16
    if channel.streaming != NULL and channel.remote:
        channel.behind |= stream.write_stream(channel)
    elif channel.streaming != NULL:
        channel.behind |= sender.write_stream(channel, chunks)
    if streamed:
        receiver.read_stream(channel, chunks)
    if copying and receiver.is_copying(channel):
        receiver.copy_step(channel)
        channel.behind |= receiver.is_copying(channel)


def publish(channel: Channel) -> cython.void:
    """Sends the queued notes, and wakes whoever waits for what was done, there or here."""
    if channel.shut:
        return
    if channel.notes.size and not channel.error:
        write_notes(channel)
    channel.woke_peer |= channel.link.flush(channel.urgent)
    channel.urgent = False
    if channel.news:
        channel.news = False
        channel.link.wake_own()


def hand_over(channel: Channel) -> cython.void:
    """For a thread that is leaving: makes sure that pending work goes on without it."""
    if channel.shut:
        return
    if not channel.pending:
        channel.link.set_busy(False)
    channel.behind |= (channel.link.retry or channel.summoned) and not channel.error
    channel.behind |= channel.needy.first != NULL and not channel.providing
    if channel.attending:
        if channel.behind:
            channel.link.wake_own()
    else:
        for turn in range(4):
            needed: bint = channel.pending or channel.notes.size != 0 or channel.owes_abort
            if channel.remote and not channel.stalled:  # where the peer cannot call the thread
                needed |= channel.neglected or channel.windows.size != 0
            needed |= channel.link.is_unfinished
            needed &= not channel.error
            if not needed and not channel.delegated:
                break
            channel.delegated = needed
            # What came while nobody was delegated has called nobody.
            if not channel.link.delegate(needed) or channel.behind or not channel.link.has_news():
                break
            if turn == 3 or not channel.pending:
                channel.behind = True
            else:
                channel.link.delegate(False)
                pump(channel, NULL, POSTED_ONLY)
        if channel.behind or (channel.abandoned and not channel.pending and not channel.error):
            channel_set.kick(channel)
        elif channel.deferred:
            channel_set.kick_later(channel, deferred.nap(channel))
    if channel.outbox.first != NULL:
        channel.link.call_for_room()


def send_error(channel: Channel, fate: link.Fate) -> cython.int:
    if channel.trouble or fate == link.GARBLED:
        return channel.trouble or MALFORMED
    return PEER_LOST if fate == link.LOST else PEER_CLOSED


def end_channel(channel: Channel, error: cython.int) -> cython.void:
    """Nothing more will move. Messages that are wholly here can still be received."""
    channel.error, channel.news = error, True
    send.end_sends(channel, error)
    # Unmatched offers go first, so that a receive which loses its own does not take another.
    for matched in range(2):
        for slot in range(channel.envelopes.size // sizeof(pointer[Envelope])):
            offer = cast(pointer[Envelope], slot_holder(address(channel.envelopes), slot))
            if offer != NULL and (matched or offer.queued or offer.op == NULL):
                match.drop_message(channel, offer, error)
    if channel.arriving != NULL:
        match.drop_message(channel, channel.arriving, error)
    match.end_posted(channel, error)
    rma.end(channel)
    shared_arrays.end(channel)
    device_ipc.end(channel)
