"""Pairs messages with receives, and parts them again when either side gives up.

A message takes the oldest matching receive, and a receive the oldest matching message. Whichever
is left when a pair is parted goes back to its old place.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.pinwire._linux.syscalls import coarse_now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._protocol import cancel, credit, match_index, match_queue, wire
from cython.cimports.pinwire._protocol.channel import (
    CANCELLED,
    DEFERRED_RECEIVE,
    DEVICE_FAILED,
    FINISHED,
    MALFORMED,
    MATCHED,
    MISMATCH,
    MOVED,
    NEEDS_DEVICE_MEMORY,
    NO_DEVICE_TARGET,
    NO_MEMORY,
    OK,
    POSTED,
    RECEIVING_EAGER,
    SENDER_WITHDREW,
    Channel,
    Envelope,
    Matcher,
    Op,
    defer,
    fail,
    finish,
    free_envelope,
    hold_slot,
    new_control,
    send_control,
    succeed,
    undefer,
)
from cython.cimports.pinwire._protocol.match import MAX_QUICK_COPY
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.rndv import device_ipc
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import empty_buffer


def seek_message(channel: Channel, op: pointer[Op]) -> cython.void:
    """Gives the receive a queued message, or else posts it."""
    envelope = find_message(channel, op.space, address(op.selector))
    if envelope != NULL:
        unqueue(channel, envelope)
        if not start_receiving(channel, op, envelope):
            deliver(channel, envelope)
        return
    if channel.error:
        finish(channel, op, channel.error)
        return
    op.state = POSTED
    if not match_index.post(channel.matchers + op.space, op):
        finish(channel, op, NO_MEMORY)


def receive_claimed(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> cython.void:
    if envelope.error:
        finish(channel, op, envelope.error)
    else:
        start_receiving(channel, op, envelope)


def deliver(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Gives a whole message to a posted receive, or else queues it."""
    op = take_receive(channel, envelope.space, envelope.node.tag)
    while op != NULL:
        if start_receiving(channel, op, envelope):
            return
        op = take_receive(channel, envelope.space, envelope.node.tag)
    if envelope.space == wire.ANSWERS:
        discard(channel, envelope, link.TAKEN)
        free_envelope(envelope)
        return
    match_index.enqueue(channel.matchers + envelope.space, envelope)
    envelope.queued = channel.wake_local = True
    channel.queued += 1
    envelope.queued_at = envelope.queued_at or coarse_now()
    if envelope.space == wire.USER:
        channel.requeued += envelope.node.order <= channel.newest_queued
        channel.newest_queued = max(channel.newest_queued, envelope.node.order)


def take_receive(channel: Channel, space: cython.int, tag: Tag) -> pointer[Op]:
    op = match_index.oldest_receive(channel.matchers + space, tag)
    if op != NULL:
        match_index.unpost(channel.matchers + space, op)
    return op


def bind(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    """Finds the payload a place. If there is none the receive fails and the message is free."""
    op.node.tag, op.nbytes, op.path = envelope.node.tag, envelope.nbytes, envelope.path
    max_kept = channel.max_queued if envelope.at_sender else UINT64_MAX
    op.viewed = envelope.viewed
    error: cython.int = MOVED
    if not storages.have_moved(op.storages):
        error = op.place(op, envelope, max_kept)
    if error != OK and error != MISMATCH and error != NO_DEVICE_TARGET:
        if error == MALFORMED:
            fail(channel, error, b"a table of arrays that makes no sense")
        finish(channel, op, error)
        return False
    op.refusal = error
    op.envelope, envelope.op = envelope, op
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_receiving(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    if not bind(channel, op, envelope):
        return False
    if op.event != NULL:
        defer(channel, op, DEFERRED_RECEIVE)
    elif op.refusal == NO_DEVICE_TARGET:
        op.state, channel.wake_local, channel.has_work = NEEDS_DEVICE_MEMORY, True, True
        match_queue.append(address(channel.needs_memory), address(op.node))
    elif envelope.at_sender or envelope.nbytes > MAX_QUICK_COPY:
        op.state = MATCHED
        match_queue.append(address(channel.transfers), address(op.node))
        channel.has_work = True
    else:
        layout.copy(address(op.cursor), envelope.data, envelope.nbytes, layout.SCATTER)
        complete(channel, op, OK)
    return True


def resume(channel: Channel, op: pointer[Op]) -> cython.void:
    """Goes on with a needy receive that now has its memory, or a deferred one that is due."""
    envelope = op.envelope
    unbind(channel, op)
    if not start_receiving(channel, op, envelope) and not envelope.claimed:
        deliver(channel, envelope)


def complete(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Ends a receive that has used up its message. The envelope now belongs to it."""
    envelope = op.envelope
    account(channel, envelope)
    envelope.op = NULL
    if op == address(channel.fetch):
        size = envelope.header_size + envelope.nbytes
        envelope.cost = wire.cost(size, envelope.viewed, channel.max_queued)
        channel.owed -= envelope.cost
        finish(channel, op, error)
    elif error:
        finish(channel, op, error)
    else:
        envelope.path = op.path
        succeed(channel, op, channel.received)


def account(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Frees the slot or the credit that a message took."""
    if envelope.at_sender:
        hold_slot(address(channel.envelopes), envelope.slot, NULL)
        channel.rts_bytes_received -= envelope.header_size
        envelope.at_sender = False
        if envelope.next_held != NULL:
            credit.unhold(channel, envelope)
        if channel.salvage.envelope == envelope:
            cancel.end(channel)
    return_credit(channel, envelope.cost)
    envelope.cost = 0


def return_credit(channel: Channel, cost: uint64_t) -> cython.void:
    channel.owed += cost
    channel.has_work |= channel.held_back != NULL and credit.is_due(channel)
    if channel.owed > cast(int64_t, channel.max_queued // 16):
        control = new_control(wire.CREDIT, 0, 0, 0)
        control.value = channel.owed
        send_control(channel, address(control))
        channel.charged -= channel.owed
        channel.owed = 0


def find_message(
    channel: Channel, space: cython.int, selector: pointer[Selector]
) -> pointer[Envelope]:
    messages = address(channel.matchers[space].messages)
    while messages.nodes.first != NULL:
        envelope = match_index.oldest_message(channel.matchers + space, selector)
        if envelope == NULL or not envelope.at_sender:
            return envelope
        if channel.link.is_rndv_open(envelope.slot, envelope.id):
            return envelope
        drop_message(channel, envelope, SENDER_WITHDREW)
    return NULL


def unqueue(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    match_index.dequeue(channel.matchers + envelope.space, envelope)
    envelope.queued = False
    channel.queued -= 1
    if envelope.op != NULL:
        stop_fetch(channel)


def stop_fetch(channel: Channel) -> cython.void:
    op = address(channel.fetch)
    if op.state != FINISHED:
        if not keep_rest(channel, op):
            free(op.envelope.data)
            op.envelope.data, op.envelope.owns_data = NULL, False
        unbind(channel, op)
        finish(channel, op, CANCELLED)


def drop_message(channel: Channel, envelope: pointer[Envelope], error: cython.int) -> cython.void:
    """Forgets a message that will never be whole. A receive that had it looks for another."""
    if envelope.queued:
        unqueue(channel, envelope)
    op = envelope.op
    if op != NULL:
        unbind(channel, op)
    if channel.arriving == envelope:
        channel.arriving = NULL
    account(channel, envelope)
    if envelope.claimed:
        envelope.error = error
        if op != NULL:
            finish(channel, op, error)
        return
    free_envelope(envelope)
    if op != NULL:
        seek_message(channel, op)


def discard(
    channel: Channel, envelope: pointer[Envelope], outcome: link.RndvOutcome
) -> cython.void:
    """Has done with a message that is in no queue, without its payload. The caller frees it."""
    if envelope.at_sender:
        channel.link.resolve(False, envelope.slot, envelope.id, outcome)
        control = new_control(wire.FIN, envelope.slot, envelope.id, 0)
        control.outcome = outcome
        send_control(channel, address(control))
    account(channel, envelope)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unbind(channel: Channel, op: pointer[Op]) -> cython.void:
    envelope = op.envelope
    if channel.transfer.op == op:
        if envelope.at_sender:
            control = new_control(wire.STOP, envelope.slot, envelope.id, 0)
            send_control(channel, address(control))
        stop_transfer(channel)
    if op.state == MATCHED:
        match_queue.remove(address(channel.transfers), address(op.node))
    elif op.state == NEEDS_DEVICE_MEMORY:
        match_queue.remove(address(channel.needs_memory), address(op.node))
    elif op.state == DEFERRED_RECEIVE:
        undefer(channel, op)
    op.envelope, envelope.op = NULL, NULL


def stop_transfer(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    if transfer.granted:
        channel.link.revoke()
    if channel.remote and transfer.method == wire.GET:
        channel.link.stop_reading(transfer.reading.epoch)
    if transfer.op.on_device:
        channel.inbound.finish()
    if transfer.route.taken:
        device_ipc.stop(channel)
    transfer.op, transfer.granted = NULL, 0
    empty_buffer(address(transfer.remote_pieces))
    channel.has_work |= channel.transfers.first != channel.transfers.last


def end_receive(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Withdraws a receive at any stage. Its message, if it has one, is not lost."""
    if op.state == POSTED:
        match_index.unpost(channel.matchers + op.space, op)
        finish(channel, op, error)
        return
    envelope = op.envelope
    is_arriving: bint = op.state == RECEIVING_EAGER
    if is_arriving and not read_back(channel, op, envelope, channel.arrived - envelope.header_size):
        channel.arriving = NULL
    keep_rest(channel, op)
    unbind(channel, op)
    finish(channel, op, error)
    if is_arriving and channel.arriving == NULL:
        free_envelope(envelope)
    elif not is_arriving and not envelope.claimed:
        deliver(channel, envelope)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def keep_rest(channel: Channel, op: pointer[Op]) -> bint:
    """Has a remote transfer go on without its receive, if anyone may still want the message."""
    envelope = op.envelope
    if not (channel.remote and channel.transfer.op == op and envelope.at_sender):
        return False
    if channel.transfer.method == wire.GET:  # the sender waits, and the offer stands
        return False
    if channel.closing or channel.error or channel.pending_error or envelope.space >= wire.WINDOWS:
        return False
    if op.on_device and (has_failed(op.failure) or has_failed(channel.inbound.finish())):
        fail(channel, DEVICE_FAILED, b"a message that cannot be sent again")
        return False
    if envelope.data == NULL and not read_back(channel, op, envelope, channel.transfer.moved):
        return False
    cancel.start(channel, envelope)
    return True


def end_posted(channel: Channel, error: cython.int) -> cython.void:
    """Fails every receive that has no message."""
    space: cython.int
    for space in range(wire.SPACES):
        matcher: pointer[Matcher] = channel.matchers + space
        while match_index.any_receive(matcher) != NULL:
            end_receive(channel, match_index.any_receive(matcher), error)


def give_back(channel: Channel, op: pointer[Op]) -> cython.void:
    """Undoes a finished receive whose caller was interrupted before it could take the result."""
    envelope = op.envelope
    if envelope.data == NULL and not read_back(channel, op, envelope, envelope.nbytes):
        return
    channel.received[op.path].messages -= 1
    channel.received[op.path].nbytes -= op.nbytes + op.viewed
    op.envelope = NULL
    if not envelope.claimed:
        deliver(channel, envelope)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_back(
    channel: Channel, op: pointer[Op], envelope: pointer[Envelope], size: uint64_t
) -> bint:
    """Gives the envelope its own copy of the payload, of which `size` bytes are in the target."""
    envelope.data = cast(p_char, malloc(envelope.nbytes + 1))
    if envelope.data == NULL:
        fail(channel, NO_MEMORY, b"the message of a withdrawn receive")
        return False
    envelope.owns_data = True
    layout.start(address(op.cursor), op.cursor.first)
    if not op.on_device:
        layout.copy(address(op.cursor), envelope.data, size, layout.GATHER)
        return True
    earlier = channel.inbound.finish()  # that belongs to the transfer in hand
    channel.inbound.gather(address(op.cursor), envelope.data, size, size)
    failed = has_failed(channel.inbound.finish())
    channel.inbound.failure = earlier
    if failed:
        fail(channel, DEVICE_FAILED, b"the message of a withdrawn receive")
    return not failed
