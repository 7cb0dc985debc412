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
from cython.cimports.pinwire._protocol import fetching, frames, masks, routes, salvage, state, tags
from cython.cimports.pinwire._protocol.matching import LARGEST_QUICK_COPY
from cython.cimports.pinwire._protocol.state import Channel, Envelope, Matcher, Op
from cython.cimports.pinwire._protocol.tags import Selector, Tag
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
        state.finish(channel, op, channel.error)
        return
    op.state = state.POSTED
    if not masks.post(channel.matchers + op.space, op):
        state.finish(channel, op, state.NO_MEMORY)


def receive_claimed(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> cython.void:
    if envelope.error:
        state.finish(channel, op, envelope.error)
    else:
        start_receiving(channel, op, envelope)


def deliver(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Gives a whole message to a posted receive, or else queues it."""
    op = take_receive(channel, envelope.space, envelope.node.tag)
    while op != NULL:
        if start_receiving(channel, op, envelope):
            return
        op = take_receive(channel, envelope.space, envelope.node.tag)
    if envelope.space == frames.ANSWERS:
        discard(channel, envelope, link.TAKEN)
        state.free_envelope(envelope)
        return
    masks.enqueue(channel.matchers + envelope.space, envelope)
    envelope.queued = channel.news = True
    channel.queued += 1
    envelope.queued_at = envelope.queued_at or coarse_now()
    if envelope.space == frames.USER:
        channel.requeued += envelope.node.order <= channel.newest_queued
        channel.newest_queued = max(channel.newest_queued, envelope.node.order)


def take_receive(channel: Channel, space: cython.int, tag: Tag) -> pointer[Op]:
    op = masks.oldest_receive(channel.matchers + space, tag)
    if op != NULL:
        masks.unpost(channel.matchers + space, op)
    return op


def bind(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    """Finds the payload a place. If there is none the receive fails and the message is free."""
    op.node.tag, op.nbytes, op.path = envelope.node.tag, envelope.nbytes, envelope.path
    most_kept = channel.max_queued if envelope.offered else UINT64_MAX
    op.viewed = envelope.viewed
    error: cython.int = state.MOVED
    if not storages.have_moved(op.storages):
        error = op.place(op, envelope, most_kept)
    if error != state.OK and error != state.MISMATCH and error != state.UNPROVIDED:
        if error == state.MALFORMED:
            state.break_off(channel, error, b"a table of arrays that makes no sense")
        state.finish(channel, op, error)
        return False
    op.refusal = error
    op.envelope, envelope.op = envelope, op
    return True


def start_receiving(channel: Channel, op: pointer[Op], envelope: pointer[Envelope]) -> bint:
    if not bind(channel, op, envelope):
        return False
    if op.event != NULL:
        state.defer(channel, op, state.DEFERRED_RECEIVE)
    elif op.refusal == state.UNPROVIDED:
        op.state, channel.news, channel.behind = state.NEEDY, True, True
        tags.append(address(channel.needy), address(op.node))
    elif envelope.offered or envelope.nbytes > LARGEST_QUICK_COPY:
        op.state = state.MATCHED
        tags.append(address(channel.transfers), address(op.node))
        channel.behind = True
    else:
        layout.copy(address(op.cursor), envelope.data, envelope.nbytes, layout.SCATTER)
        complete(channel, op, state.OK)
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
        size = envelope.meta_size + envelope.nbytes
        envelope.cost = frames.cost(size, envelope.viewed, channel.max_queued)
        channel.owed -= envelope.cost
        state.finish(channel, op, error)
    elif error:
        state.finish(channel, op, error)
    else:
        envelope.path = op.path
        state.succeed(channel, op, channel.received)


def account(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Frees the slot or the credit that a message took."""
    if envelope.offered:
        state.hold_slot(address(channel.envelopes), envelope.slot, NULL)
        channel.envelope_meta -= envelope.meta_size
        envelope.offered = False
        if envelope.next_held != NULL:
            fetching.unhold(channel, envelope)
        if channel.salvage.envelope == envelope:
            salvage.end(channel)
    repay(channel, envelope.cost)
    envelope.cost = 0


def repay(channel: Channel, cost: uint64_t) -> cython.void:
    channel.owed += cost
    channel.behind |= channel.held_back != NULL and fetching.is_due(channel)
    if channel.owed > cast(int64_t, channel.max_queued // 16):
        note = state.new_note(frames.CREDIT, 0, 0, 0)
        note.value = channel.owed
        state.add_note(channel, address(note))
        channel.charged -= channel.owed
        channel.owed = 0


def find_message(
    channel: Channel, space: cython.int, selector: pointer[Selector]
) -> pointer[Envelope]:
    messages = address(channel.matchers[space].messages)
    while messages.nodes.first != NULL:
        envelope = masks.oldest_message(channel.matchers + space, selector)
        if envelope == NULL or not envelope.offered:
            return envelope
        if channel.link.still_offered(envelope.slot, envelope.id):
            return envelope
        drop_message(channel, envelope, state.SENDER_WITHDREW)
    return NULL


def unqueue(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    masks.dequeue(channel.matchers + envelope.space, envelope)
    envelope.queued = False
    channel.queued -= 1
    if envelope.op != NULL:
        stop_fetch(channel)


def stop_fetch(channel: Channel) -> cython.void:
    op = address(channel.fetch)
    if op.state != state.FINISHED:
        if not keep_rest(channel, op):
            free(op.envelope.data)
            op.envelope.data, op.envelope.owns_data = NULL, False
        unbind(channel, op)
        state.finish(channel, op, state.CANCELLED)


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
            state.finish(channel, op, error)
        return
    state.free_envelope(envelope)
    if op != NULL:
        seek_message(channel, op)


def discard(channel: Channel, envelope: pointer[Envelope], verdict: link.Verdict) -> cython.void:
    """Has done with a message that is in no queue, without its payload. The caller frees it."""
    if envelope.offered:
        channel.link.settle(False, envelope.slot, envelope.id, verdict)
        note = state.new_note(frames.DONE, envelope.slot, envelope.id, 0)
        note.verdict = verdict
        state.add_note(channel, address(note))
    account(channel, envelope)


def unbind(channel: Channel, op: pointer[Op]) -> cython.void:
    envelope = op.envelope
    if channel.transfer.op == op:
        if envelope.offered:
            note = state.new_note(frames.STOP, envelope.slot, envelope.id, 0)
            state.add_note(channel, address(note))
        stop_transfer(channel)
    if op.state == state.MATCHED:
        tags.remove(address(channel.transfers), address(op.node))
    elif op.state == state.NEEDY:
        tags.remove(address(channel.needy), address(op.node))
    elif op.state == state.DEFERRED_RECEIVE:
        state.undefer(channel, op)
    op.envelope, envelope.op = NULL, NULL


def stop_transfer(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    if transfer.granted:
        channel.link.revoke()
    if channel.remote and transfer.way == frames.GET:
        channel.link.stop_reading(transfer.reading.epoch)
    if transfer.op.on_device:
        channel.inbound.finish()
    if transfer.route.taken:
        routes.stop(channel)
    transfer.op, transfer.granted = NULL, 0
    empty_buffer(address(transfer.remote_pieces))
    channel.behind |= channel.transfers.first != channel.transfers.last


def end_receive(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Withdraws a receive at any stage. Its message, if it has one, is not lost."""
    if op.state == state.POSTED:
        masks.unpost(channel.matchers + op.space, op)
        state.finish(channel, op, error)
        return
    envelope = op.envelope
    landing: bint = op.state == state.LANDING
    if landing and not read_back(channel, op, envelope, channel.arrived - envelope.meta_size):
        channel.arriving = NULL
    keep_rest(channel, op)
    unbind(channel, op)
    state.finish(channel, op, error)
    if landing and channel.arriving == NULL:
        state.free_envelope(envelope)
    elif not landing and not envelope.claimed:
        deliver(channel, envelope)


def keep_rest(channel: Channel, op: pointer[Op]) -> bint:
    """Has a remote transfer go on without its receive, if anyone may still want the message."""
    envelope = op.envelope
    if not (channel.remote and channel.transfer.op == op and envelope.offered):
        return False
    if channel.transfer.way == frames.GET:  # the sender waits, and the offer stands
        return False
    if channel.closing or channel.error or channel.trouble or envelope.space >= frames.WINDOWS:
        return False
    if op.on_device and (has_failed(op.failure) or has_failed(channel.inbound.finish())):
        state.break_off(channel, state.DEVICE_FAILED, b"a message that cannot be sent again")
        return False
    if envelope.data == NULL and not read_back(channel, op, envelope, channel.transfer.moved):
        return False
    salvage.start(channel, envelope)
    return True


def end_posted(channel: Channel, error: cython.int) -> cython.void:
    """Fails every receive that has no message."""
    space: cython.int
    for space in range(frames.SPACES):
        matcher: pointer[Matcher] = channel.matchers + space
        while masks.any_receive(matcher) != NULL:
            end_receive(channel, masks.any_receive(matcher), error)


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


def read_back(
    channel: Channel, op: pointer[Op], envelope: pointer[Envelope], size: uint64_t
) -> bint:
    """Gives the envelope its own copy of the payload, of which `size` bytes are in the target."""
    envelope.data = cast(p_char, malloc(envelope.nbytes + 1))
    if envelope.data == NULL:
        state.break_off(channel, state.NO_MEMORY, b"the message of a withdrawn receive")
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
        state.break_off(channel, state.DEVICE_FAILED, b"the message of a withdrawn receive")
    return not failed
