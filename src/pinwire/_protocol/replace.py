"""Lets a message take the place of earlier ones with its tag, for `send(replace=True)`.

Each side drops what it holds. The sender withdraws its unfinished sends, and the receiver discards
the message in its queue when the next arrives. Neither touches a message that a receive has begun
to take.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._protocol import credit, match, match_queue, send, wire
from cython.cimports.pinwire._protocol.channel import Channel, free_envelope
from cython.cimports.pinwire._protocol.match_queue import Node, Queue
from cython.cimports.pinwire._protocol.op import (
    CANCELLED,
    CTS_RECEIVED,
    RTS_SENT,
    Envelope,
    Op,
    Replaceable,
)
from cython.cimports.pinwire._protocol.replace import MAX_UNANSWERED, MAX_UNANSWERED_BYTES
from cython.cimports.pinwire._transport.link import TAKEN


def withdraw_earlier(channel: Channel, op: pointer[Op]) -> cython.void:
    """Withdraws the sends that `op` replaces, and lists `op` until it finishes.

    On a remote link a CTS may be on its way. If every RTS were withdrawn, a sender that is quicker
    than the round trip would never deliver anything. So there the receiver drops them, and the
    sender only limits how many are out.
    """
    sends: pointer[Queue] = address(channel.sending.replaceable)
    oldest: pointer[Node] = match_queue.oldest_with(sends, op.node.tag)
    node: pointer[Node] = NULL if oldest == NULL else oldest.twin_prev
    count: cython.int = 0
    nbytes: uint64_t = 0
    while node != NULL:
        earlier: pointer[Op] = cast(pointer[Replaceable], node).op
        node = NULL if node == oldest else node.twin_prev
        has_room: bint = count < MAX_UNANSWERED and nbytes < MAX_UNANSWERED_BYTES
        if channel.remote and earlier.state == RTS_SENT and has_room:
            count += 1
            nbytes += earlier.nbytes
        elif earlier.state != CTS_RECEIVED:
            send.end_send(channel, earlier, CANCELLED)
    entry: pointer[Replaceable] = address(op.send.replaceable)
    entry.op, entry.node.tag, entry.node.order = op, op.node.tag, op.node.order
    match_queue.enqueue(sends, address(entry.node))


def drop_earlier(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Discards the queued message that `envelope` replaces, if there is one."""
    messages: pointer[Queue] = address(channel.receiving.matchers[envelope.space].messages)
    oldest: pointer[Node] = match_queue.oldest_with(messages, envelope.node.tag)
    node: pointer[Node] = NULL if oldest == NULL else oldest.twin_prev
    while node != NULL:
        earlier = cast(pointer[Envelope], node)
        if earlier.flags & wire.REPLACES:
            match.unqueue(channel, earlier)
            match.discard(channel, earlier, TAKEN)
            free_envelope(earlier)
            return
        node = NULL if node == oldest else node.twin_prev


def fetch_all(channel: Channel) -> cython.void:
    """Has the payloads fetched into the queue, so that a closing sender waits for no receive."""
    channel.receiving.fetches_replacements = channel.has_work = True
    node: pointer[Node] = channel.receiving.matchers[wire.USER].messages.nodes.first
    while node != NULL:
        envelope = cast(pointer[Envelope], node)
        is_idle: bint = envelope.op == NULL and envelope.transfer == NULL
        is_left: bint = envelope.at_sender and is_idle and envelope.next_held == NULL
        if is_left and envelope.flags & wire.REPLACES:
            credit.hold(channel, envelope)
        node = node.next
