"""Makes one bounded pass of progress on a channel. Any thread may do so."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._protocol import (
    cancel,
    credit,
    match,
    receive,
    replace,
    rma,
    send,
    wire,
)
from cython.cimports.pinwire._protocol.channel import Channel, fail, slot_holder, write_controls
from cython.cimports.pinwire._protocol.local import shared_arrays
from cython.cimports.pinwire._protocol.op import (
    CLOSED_HERE,
    MALFORMED,
    PEER_CLOSED,
    PEER_LOST,
    RTS_SENT,
    SENDER_WITHDREW,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.progress import channel_set, deferred, ready_fd
from cython.cimports.pinwire._protocol.progress.engine import (
    CALL_POLL_INTERVAL,
    HEAVY,
    MIN_USER_STREAK,
    POSTED_ONLY,
)
from cython.cimports.pinwire._protocol.rndv import (
    device_export,
    device_import,
    receiver,
    sender,
    stream,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, CONTROL


def progress(channel: Channel, goal: pointer[Op], effort: cython.int) -> cython.void:
    """Makes one pass. Leaves `channel.has_work` set if another could do more without the peer."""
    if channel.shut:
        return
    channel.has_work = False
    peer_state: link.PeerState = link.OPEN
    drained: bint = False
    if channel.devices.deferred:
        deferred.poll(channel)
    if not channel.error:
        peer_state = channel.link.refresh()
        if peer_state == link.GARBLED:
            fail(channel, MALFORMED, b"a frame that does not fit its ring or stream")
        read_control(channel)
        if peer_state != link.OPEN:
            send.end_sends(channel, send_error(channel, peer_state))
        elif channel.sending.outbox.first != NULL or channel.sending.owes_abort:
            send.write_messages(channel)
        if (
            channel.sending.borrower != NULL
            and channel.sending.borrower.has_freed
            and peer_state == link.OPEN
        ):
            shared_arrays.write_freed(channel)
        if channel.devices.wanted.size and peer_state == link.OPEN:
            device_export.write_handles(channel)
        if channel.devices.unmap_owed:
            device_import.answer_unmap(channel)
        if channel.devices.audit_due and peer_state == link.OPEN:
            device_export.audit(channel)
        drained = receive.read_messages(channel, goal, effort == POSTED_ONLY)
        if channel.remote and drained:
            drained = read_on(channel, goal, effort)
    if not channel.pending_error or channel.error:
        move_payloads(channel, effort)
        if (
            channel.rma.rma_op_count
            or channel.receiving.matchers[wire.WINDOWS].messages.nodes.first != NULL
        ):
            rma.serve(channel)
    if channel.pending_error and not channel.error:
        end_channel(channel, channel.pending_error)
        channel.link.announce(link.LOST)
    elif drained and peer_state >= link.CLOSED:
        end_channel(channel, send_error(channel, peer_state))
    elif channel.abandoned and not channel.pending and not channel.error:
        end_channel(channel, CLOSED_HERE)
        channel.link.announce(link.CLOSED)
    elif drained and peer_state == link.CLOSING:
        rma.fail_reads(channel)
        if channel.receiving.has_replacements and not channel.receiving.fetches_replacements:
            replace.fetch_all(channel)
    flush(channel)
    if effort == HEAVY and goal != NULL and goal.state == RTS_SENT and not channel.has_work:
        stream.prefill(channel, goal)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_on(channel: Channel, goal: pointer[Op], effort: cython.int) -> bint:
    """Reads control frames and messages in turn, since a remote link has one order for both.

    Returns True if the message lane was left empty.
    """
    size: uint32_t = 0
    for _ in range(16):
        if channel.link.peek(CONTROL, address(size)) == NULL:
            break
        read_control(channel)
        if not receive.read_messages(channel, goal, effort == POSTED_ONLY):
            return False
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_control(channel: Channel) -> cython.void:
    control = cython.declare(ControlFrame)
    size: uint32_t = 0
    for _ in range(512):  # more than a full lane
        frame = channel.link.peek(CONTROL, address(size))
        if frame == NULL or channel.pending_error:
            return
        control.kind = 0
        if size == sizeof(ControlFrame):
            memcpy(address(control), frame, sizeof(ControlFrame))
        barrier()
        channel.link.consume(CONTROL, size)
        on_control(channel, address(control))
    channel.has_work = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_control(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    if channel.remote and control.kind > wire.CREDIT:
        control.kind = 0  # later kinds are valid only between processes on one host
    if wire.CTS <= control.kind <= wire.FIN:
        sender.on_answer(channel, control)
    elif control.kind == wire.CANCEL:
        envelope = cast(
            pointer[Envelope], slot_holder(address(channel.receiving.envelopes), control.slot)
        )
        if envelope != NULL and envelope.id == control.id:
            match.drop_message(channel, envelope, SENDER_WITHDREW)
    elif control.kind == wire.PUSHED:
        receiver.on_pushed(channel, control)
    elif control.kind == wire.WANT:
        device_export.on_want(channel, control)
    elif control.kind == wire.OPENED:
        device_export.on_opened(channel, control)
    elif control.kind == wire.RELEASED:
        device_import.on_released(channel, control)
    elif control.kind == wire.UNMAP:
        device_import.on_unmap(channel, control)
    elif control.kind == wire.UNMAPPED:
        channel.devices.unmaps_answered = control.offset
    elif control.kind == wire.ACK:
        channel.sending.awaits_ack = False
    elif control.kind == wire.CREDIT and control.value > 0:
        channel.sending.credit += control.value
    else:
        fail(channel, MALFORMED, b"a control frame of the wrong kind or size")


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def move_payloads(channel: Channel, effort: cython.int) -> cython.void:
    size: uint32_t = 0
    chunks: cython.int = 16
    if channel.receiving.held_back != NULL and credit.is_due(channel):
        credit.start(channel)
    copying: bint = False
    if channel.receiving.may_start or channel.receiving.transfers != NULL:
        copying = receiver.take_light_steps(channel)
    streamed: bint = not channel.error and channel.link.peek(BULK, address(size)) != NULL
    if not (streamed or copying or channel.sending.streams.first != NULL):
        return
    if effort != HEAVY:
        channel.has_work = True
        return
    flush(channel)  # so that the peer does not wait for our copy
    if (
        channel.sending.streams.first != NULL
        and channel.receiving.transfers != NULL
        and not channel.remote
    ):
        chunks = 1  # short turns, as a halo exchange reads and writes the same cache lines
    if channel.sending.streams.first != NULL:
        moved = sender.write_streams(channel, chunks)
        channel.has_work |= moved
    if streamed:
        receiver.read_stream(channel, chunks)
    if copying:
        receiver.take_copy_steps(channel)


def flush(channel: Channel) -> cython.void:
    """Sends the queued control frames, and wakes the waiters on both sides."""
    if channel.shut:
        return
    if channel.control_queue.size and not channel.error:
        write_controls(channel)
    channel.woke_peer |= channel.link.flush(channel.urgent)
    channel.urgent = False
    if channel.ready.is_open:
        ready_fd.update(channel)
    if channel.wake_local:
        channel.wake_local = False
        channel.link.wake_waiters()
    if channel.wake_handlers:
        channel.wake_handlers = False
        channel.link.wake_handlers()


def leave_to_async(channel: Channel) -> cython.void:
    """Makes sure that pending work goes on after the calling thread leaves the channel."""
    if channel.shut:
        return
    if not channel.pending:
        channel.link.set_busy(False)
    if channel.link.was_called:  # a caller has read the socket, to take a descriptor from it
        channel.peer_called, channel.link.was_called = True, False
    channel.has_work |= (channel.link.retry or channel.peer_called) and not channel.error
    channel.has_work |= (
        channel.devices.needs_memory.first != NULL and not channel.devices.allocating
    )
    if channel.waiters:
        if channel.has_work:
            channel.link.wake_waiters()
    else:
        if channel.ready.is_open:
            ready_fd.watch(channel)
        polls = is_polled_for_calls(channel)
        for turn in range(4):
            needed: bint = (
                (channel.pending and not polls)
                or channel.control_queue.size != 0
                or channel.sending.owes_abort
            )
            # A remote peer cannot wake the progress thread unless that is armed.
            if channel.remote and not channel.receiving.stalled:
                needed |= channel.is_unread or channel.rma.windows.size != 0
                needed |= channel.ready.is_open or channel.receiving.has_replacements
            needed |= channel.link.is_unfinished
            needed &= not channel.error
            if not needed and not channel.async_armed:
                break
            channel.async_armed = needed
            # Frames that arrived before the progress thread was armed have woken nobody.
            if not channel.link.arm_async(needed) or channel.has_work or not channel.link.poll():
                break
            if turn == 3 or not channel.pending:
                channel.has_work = True
            else:
                channel.link.arm_async(False)
                progress(channel, NULL, POSTED_ONLY)
        if channel.has_work or (channel.abandoned and not channel.pending and not channel.error):
            channel_set.kick(channel)
        elif channel.devices.deferred:
            channel_set.kick_after(channel, deferred.poll_interval(channel))
        elif polls:
            channel_set.kick_after(channel, CALL_POLL_INTERVAL)
    if channel.sending.outbox.first != NULL or channel.sending.streams.first != NULL:
        channel.link.call_for_room()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_polled_for_calls(channel: Channel) -> bint:
    """Whether the progress thread is to look for calls soon, in place of listening for them.

    A remote link would wake that thread for every frame, and not for calls alone. That is wasted
    while the user is receiving message after message, and so reads any call that comes between.
    """
    if not channel.remote or channel.is_unread or channel.receiving.user_streak < MIN_USER_STREAK:
        return False
    return channel.pending != 0 and channel.pending == channel.receiving.handler_receives


def send_error(channel: Channel, peer_state: link.PeerState) -> cython.int:
    if channel.pending_error or peer_state == link.GARBLED:
        return channel.pending_error or MALFORMED
    return PEER_LOST if peer_state == link.LOST else PEER_CLOSED


def end_channel(channel: Channel, error: cython.int) -> cython.void:
    """Ends all traffic. Messages that have fully arrived can still be received."""
    channel.error, channel.wake_local = error, True
    send.end_sends(channel, error)
    # Unmatched RTS messages are dropped first, so a receive that loses its own takes no other.
    for matched in range(2):
        for slot in range(channel.receiving.envelopes.size // sizeof(pointer[Envelope])):
            envelope = cast(
                pointer[Envelope], slot_holder(address(channel.receiving.envelopes), slot)
            )
            if envelope != NULL and (matched or envelope.queued or envelope.op == NULL):
                match.drop_message(channel, envelope, error)
    if channel.receiving.arriving != NULL:
        match.drop_message(channel, channel.receiving.arriving, error)
    cancel.end_posted(channel, error)
    rma.end(channel)
    shared_arrays.end(channel)
    device_import.end(channel)
