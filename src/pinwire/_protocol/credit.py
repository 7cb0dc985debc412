"""Small messages that found the queue full, and were only offered.

When there is room again the receiver fetches them into the queue, so that their senders go on.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import match_queue, wire
from cython.cimports.pinwire._protocol.channel import FINISHED, MATCHED, Channel, Envelope, begin


def hold(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    cost = wire.cost(envelope.header_size + envelope.nbytes, envelope.viewed, channel.max_queued)
    if cost > channel.max_queued:
        return  # there will never be room
    first = channel.held_back
    if first == NULL:
        channel.held_back = envelope.prev_held = envelope.next_held = envelope
    else:
        envelope.prev_held, envelope.next_held = first.prev_held, first
        first.prev_held.next_held = envelope
        first.prev_held = envelope


def unhold(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    after = envelope.next_held
    envelope.prev_held.next_held, after.prev_held = after, envelope.prev_held
    if channel.held_back == envelope:
        channel.held_back = NULL if after == envelope else after
    envelope.next_held = NULL


def is_due(channel: Channel) -> bint:
    """It waits for as much room as makes credit return, or every later message would be offered."""
    envelope = channel.held_back
    if envelope == NULL or channel.fetch.state != FINISHED or channel.closing:
        return False
    cost = wire.cost(envelope.header_size + envelope.nbytes, envelope.viewed, channel.max_queued)
    used: uint64_t = channel.charged - channel.owed
    return used + max(cost, channel.max_queued // 16) <= channel.max_queued


def start(channel: Channel) -> cython.void:
    """The message stays in the queue meanwhile, and a receive that takes it stops the fetch."""
    envelope, op = channel.held_back, address(channel.fetch)
    unhold(channel, envelope)
    channel.has_work = True
    if not envelope.queued:
        return
    envelope.data = cast(p_char, malloc(envelope.nbytes + 1))
    if envelope.data == NULL:
        return
    envelope.owns_data, envelope.op, op.envelope = True, op, envelope
    op.nbytes = envelope.nbytes
    layout.set_flat(address(channel.fetch_piece), envelope.data, envelope.nbytes)
    layout.start(address(op.cursor), address(channel.fetch_piece))
    begin(channel, op, MATCHED)
    match_queue.append(address(channel.transfers), address(op.node))
