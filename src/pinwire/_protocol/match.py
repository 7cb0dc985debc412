"""Pairs messages with receives, and separates them again when either side withdraws.

A message takes the oldest matching receive, and a receive the oldest matching message. When one of
a pair is withdrawn, the other goes back to its old place in its queue.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import UINT64_MAX
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._linux.syscalls import coarse_now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import credit, match_index, match_queue, wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    defer,
    fail,
    finish,
    free_envelope,
    hold_slot,
    send_control,
    succeed,
    undefer,
)
from cython.cimports.pinwire._protocol.match import MAX_QUICK_COPY
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.op import (
    CANCELLED,
    DEFERRED_RECEIVE,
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
    SENDER_WITHDREW,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.rndv import transfers
from cython.cimports.pinwire._protocol.rndv.method import RndvTransfer
from cython.cimports.pinwire._protocol.wire import new_control, space_has
from cython.cimports.pinwire._transport import link


def seek_message(channel: Channel, op: pointer[Op]) -> cython.void:
    """Gives the receive a queued message, or else posts it."""
    envelope = find_message(channel, op.space, address(op.recv.selector))
    if envelope != NULL:
        unqueue(channel, envelope)
        if not start_receiving(channel, op, envelope):
            deliver(channel, envelope)
        return
    if channel.error:
        finish(channel, op, channel.error)
        return
    op.state = POSTED
    if match_index.post(channel.receiving.matchers + op.space, op):
        channel.receiving.handler_receives += space_has(op.space, wire.HANDLED)
    else:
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
    if space_has(envelope.space, wire.EXPECTED):
        discard(channel, envelope, link.TAKEN)
        free_envelope(envelope)
        return
    match_index.enqueue(channel.receiving.matchers + envelope.space, envelope)
    envelope.queued = channel.wake_local = True
    channel.receiving.queued += 1
    envelope.queued_at = envelope.queued_at or coarse_now()
    if envelope.space == wire.USER:
        channel.receiving.requeued += envelope.node.order <= channel.receiving.newest_queued
        channel.receiving.newest_queued = max(channel.receiving.newest_queued, envelope.node.order)


def take_receive(channel: Channel, space: cython.int, tag: Tag) -> pointer[Op]:
    op = match_index.oldest_receive(channel.receiving.matchers + space, tag)
    if op != NULL:
        unpost(channel, op)
    return op


def unpost(channel: Channel, op: pointer[Op]) -> cython.void:
    match_index.unpost(channel.receiving.matchers + op.space, op)
    channel.receiving.handler_receives -= space_has(op.space, wire.HANDLED)


def bind(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    """Binds a receive to a message, and finds where the payload will go.

    If that fails, it finishes the receive with the error, leaves the message unbound and returns
    False.
    """
    op.node.tag, op.nbytes, op.path = envelope.node.tag, envelope.nbytes, envelope.path
    max_kept = channel.settings.max_queued if envelope.at_sender else UINT64_MAX
    op.viewed = envelope.viewed
    error: cython.int = MOVED
    if not storages.have_moved(op.storages):
        error = op.recv.place(op, envelope, max_kept)
    if error != OK and error != MISMATCH and error != NO_DEVICE_TARGET:
        if error == MALFORMED:
            fail(channel, error, b"a header that makes no sense")
        finish(channel, op, error)
        return False
    op.recv.refusal = error
    op.recv.envelope, envelope.op = envelope, op
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_receiving(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    if not bind(channel, op, envelope):
        return False
    if op.event != NULL:
        defer(channel, op, DEFERRED_RECEIVE)
    elif op.recv.refusal == NO_DEVICE_TARGET:
        op.state, channel.wake_local, channel.has_work = NEEDS_DEVICE_MEMORY, True, True
        match_queue.append(address(channel.devices.needs_memory), address(op.node))
    elif envelope.at_sender or envelope.nbytes > MAX_QUICK_COPY:
        transfers.enqueue(channel, op)
    else:
        layout.copy(address(op.cursor), envelope.data, envelope.nbytes, layout.SCATTER)
        complete(channel, op, OK)
    return True


def resume(channel: Channel, op: pointer[Op]) -> cython.void:
    """Resumes a receive that now has its device memory, or whose events have completed."""
    envelope = op.recv.envelope
    unbind(channel, op)
    if not start_receiving(channel, op, envelope) and not envelope.claimed:
        deliver(channel, envelope)


def complete(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Finishes a receive that has consumed its message. The receive now owns the envelope."""
    envelope = op.recv.envelope
    account(channel, envelope)
    envelope.op = NULL
    if op == address(channel.receiving.fetch):
        size = envelope.header_size + envelope.nbytes
        envelope.cost = wire.cost(size, envelope.viewed, channel.settings.max_queued)
        channel.receiving.owed -= envelope.cost
        finish(channel, op, error)
    elif error:
        finish(channel, op, error)
    else:
        envelope.path = op.path
        succeed(channel, op, channel.counters.received)


def account(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Frees the slot or the credit that a message took."""
    if envelope.at_sender:
        hold_slot(address(channel.receiving.envelopes), envelope.slot, NULL)
        channel.receiving.rts_bytes_received -= envelope.header_size
        envelope.at_sender = False
        if envelope.next_held != NULL:
            credit.unhold(channel, envelope)
        if envelope.transfer != NULL:  # it was being salvaged
            transfers.stop(channel, cast(pointer[RndvTransfer], envelope.transfer))
    credit.return_credit(channel, envelope.cost)
    envelope.cost = 0


def find_message(
    channel: Channel, space: cython.int, selector: pointer[Selector]
) -> pointer[Envelope]:
    messages = address(channel.receiving.matchers[space].messages)
    while messages.nodes.first != NULL:
        envelope = match_index.oldest_message(channel.receiving.matchers + space, selector)
        if envelope == NULL or not envelope.at_sender:
            return envelope
        if channel.link.is_rndv_open(envelope.slot, envelope.id):
            return envelope
        drop_message(channel, envelope, SENDER_WITHDREW)
    return NULL


def unqueue(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    match_index.dequeue(channel.receiving.matchers + envelope.space, envelope)
    envelope.queued = False
    channel.receiving.queued -= 1
    if envelope.op != NULL:
        stop_fetch(channel)


def stop_fetch(channel: Channel) -> cython.void:
    op = address(channel.receiving.fetch)
    if op.state != FINISHED:
        if transfers.must_go_on(channel, op):
            transfers.salvage(channel, transfers.of(op))
        else:
            free(op.recv.envelope.data)
            op.recv.envelope.data, op.recv.envelope.owns_data = NULL, False
        unbind(channel, op)
        finish(channel, op, CANCELLED)


def drop_message(channel: Channel, envelope: pointer[Envelope], error: cython.int) -> cython.void:
    """Drops a message that will never be complete. A receive bound to it looks for another."""
    if envelope.queued:
        unqueue(channel, envelope)
    op = envelope.op
    if op != NULL:
        unbind(channel, op)
    if channel.receiving.arriving == envelope:
        channel.receiving.arriving = NULL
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
    """Ends a message that is in no queue without moving its payload. The caller frees it."""
    if envelope.at_sender:
        decided = channel.link.resolve(False, envelope.slot, envelope.id, outcome)
        if decided == link.TAKEN and envelope.viewed:
            imported.confirm(address(channel.receiving.imports), envelope.bundle)
        control = new_control(wire.FIN, envelope.slot, envelope.id, 0)
        control.outcome = outcome
        send_control(channel, address(control))
    account(channel, envelope)


def unbind(channel: Channel, op: pointer[Op]) -> cython.void:
    """Separates a receive from its message. The caller decides what becomes of each."""
    envelope = op.recv.envelope
    transfer = transfers.of(op)
    if transfer != NULL:
        if envelope.at_sender:
            control = new_control(wire.STOP, envelope.slot, envelope.id, 0)
            send_control(channel, address(control))
        transfers.stop(channel, transfer)
    elif op.state == MATCHED:
        match_queue.remove(address(channel.receiving.matched), address(op.node))
        # Another receive may have been waiting behind this one.
        channel.receiving.may_start = channel.receiving.matched.first != NULL
        channel.has_work |= channel.receiving.may_start
    elif op.state == NEEDS_DEVICE_MEMORY:
        match_queue.remove(address(channel.devices.needs_memory), address(op.node))
    elif op.state == DEFERRED_RECEIVE:
        undefer(channel, op)
    op.recv.envelope, envelope.op = NULL, NULL
