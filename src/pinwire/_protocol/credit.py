"""Flow control of eager messages, on the receiver's side.

Each eager message costs its sender credit, which returns when the message leaves the queue. Without
credit a small message is sent as an RTS and held back. When there is room again the receiver
fetches it into the queue, so that its sender goes on.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, begin, send_control
from cython.cimports.pinwire._protocol.op import FINISHED, MATCHED, Envelope
from cython.cimports.pinwire._protocol.rndv import transfers
from cython.cimports.pinwire._protocol.wire import new_control


def return_credit(channel: Channel, cost: uint64_t) -> cython.void:
    channel.receiving.owed += cost
    channel.has_work |= channel.receiving.held_back != NULL and is_due(channel)
    if channel.receiving.owed > cast(int64_t, channel.settings.max_queued // 16):
        control = new_control(wire.CREDIT, 0, 0, 0)
        control.value = channel.receiving.owed
        send_control(channel, address(control))
        channel.receiving.charged -= channel.receiving.owed
        channel.receiving.owed = 0


def hold(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Lists an RTS to be fetched into the queue, if its payload can be."""
    if envelope.flags & (wire.LENT | wire.HAS_SOURCE_MAP):
        return
    cost = wire.cost(
        envelope.header_size + envelope.nbytes, envelope.viewed, channel.settings.max_queued
    )
    if cost > channel.settings.max_queued:
        return  # it could never fit in the queue
    first = channel.receiving.held_back
    if first == NULL:
        channel.receiving.held_back = envelope.prev_held = envelope.next_held = envelope
    else:
        envelope.prev_held, envelope.next_held = first.prev_held, first
        first.prev_held.next_held = envelope
        first.prev_held = envelope


def unhold(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    after = envelope.next_held
    envelope.prev_held.next_held, after.prev_held = after, envelope.prev_held
    if channel.receiving.held_back == envelope:
        channel.receiving.held_back = NULL if after == envelope else after
    envelope.next_held = NULL


def is_due(channel: Channel) -> bint:
    """Whether there is room to fetch the oldest held-back message.

    The room must also reach the threshold at which credit is returned. Otherwise the sender would
    get no credit, and would send every later message as an RTS too.
    """
    envelope = channel.receiving.held_back
    if envelope == NULL or channel.receiving.fetch.state != FINISHED or channel.closing:
        return False
    cost = wire.cost(
        envelope.header_size + envelope.nbytes, envelope.viewed, channel.settings.max_queued
    )
    used: uint64_t = channel.receiving.charged - channel.receiving.owed
    return used + max(cost, channel.settings.max_queued // 16) <= channel.settings.max_queued


def start(channel: Channel) -> cython.void:
    """Starts to fetch the oldest held-back message.

    The message stays in the queue meanwhile, and a receive that takes it stops the fetch.
    """
    envelope, op = channel.receiving.held_back, address(channel.receiving.fetch)
    unhold(channel, envelope)
    channel.has_work = True
    if not envelope.queued:
        return
    envelope.data = cast(p_char, malloc(envelope.nbytes + 1))
    if envelope.data == NULL:
        return
    envelope.owns_data, envelope.op, op.recv.envelope = True, op, envelope
    op.nbytes = envelope.nbytes
    layout.set_flat(address(channel.receiving.fetch_piece), envelope.data, envelope.nbytes)
    layout.start(address(op.cursor), address(channel.receiving.fetch_piece))
    begin(channel, op, MATCHED)
    transfers.enqueue(channel, op)
