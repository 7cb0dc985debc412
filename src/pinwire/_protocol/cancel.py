"""Withdraws receives without losing their messages.

A payload that is still with its sender waits there for the next receive. Bytes that exist only in
the withdrawn receive's target are copied back to the envelope.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._protocol import credit, match, match_index, wire
from cython.cimports.pinwire._protocol.channel import Channel, Matcher, fail, finish, free_envelope
from cython.cimports.pinwire._protocol.op import (
    DEVICE_FAILED,
    NO_MEMORY,
    POSTED,
    RECEIVING_EAGER,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.rndv import transfers


def end_receive(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Withdraws a receive at any stage. Its message, if it has one, is not lost."""
    if op.state == POSTED:
        match.unpost(channel, op)
        finish(channel, op, error)
        return
    envelope = op.recv.envelope
    is_arriving: bint = op.state == RECEIVING_EAGER
    if is_arriving and not read_back(
        channel, op, envelope, channel.receiving.arrived - envelope.header_size
    ):
        channel.receiving.arriving = NULL
    if transfers.must_go_on(channel, op):
        keep_rest(channel, op)
    match.unbind(channel, op)
    finish(channel, op, error)
    if is_arriving and channel.receiving.arriving == NULL:
        free_envelope(envelope)
    elif not is_arriving and not envelope.claimed:
        match.deliver(channel, envelope)


def end_posted(channel: Channel, error: cython.int) -> cython.void:
    """Fails every receive that has no message."""
    space: cython.int
    for space in range(wire.SPACES):
        matcher: pointer[Matcher] = channel.receiving.matchers + space
        while match_index.any_receive(matcher) != NULL:
            end_receive(channel, match_index.any_receive(matcher), error)


def end_transfers(channel: Channel, error: cython.int) -> cython.void:
    """Fails every receive that is moving a payload or waiting to, when the channel is closing."""
    while channel.receiving.matched.last != NULL:
        end_receive(channel, cast(pointer[Op], channel.receiving.matched.last), error)
    while channel.receiving.transfers != NULL:
        transfer = transfers.newest(channel)
        if transfers.is_salvage(transfer):
            transfers.stop(channel, transfer)
        else:
            end_receive(channel, transfer.op, error)


def give_back(channel: Channel, op: pointer[Op]) -> cython.void:
    """Undoes a finished receive whose caller was interrupted before it could take the result."""
    envelope = op.recv.envelope
    if envelope.data == NULL and not read_back(channel, op, envelope, envelope.nbytes):
        return
    channel.counters.received[op.path].messages -= 1
    channel.counters.received[op.path].nbytes -= op.nbytes + op.viewed
    op.recv.envelope = NULL
    if not envelope.claimed:
        match.deliver(channel, envelope)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def keep_rest(channel: Channel, op: pointer[Op]) -> cython.void:
    """Salvages a transfer that cannot be restarted, so that it goes on without its receive."""
    envelope, transfer = op.recv.envelope, transfers.of(op)
    if op.on_device and (has_failed(op.failure) or has_failed(channel.inbound.finish())):
        fail(channel, DEVICE_FAILED, b"a message that cannot be sent again")
    elif envelope.data != NULL or read_back(channel, op, envelope, transfer.moved):
        if envelope.next_held != NULL:
            credit.unhold(channel, envelope)
        transfers.salvage(channel, transfer)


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
    earlier = channel.inbound.finish()  # a failure so far belongs to a transfer under way
    channel.inbound.gather(address(op.cursor), envelope.data, size, size)
    failed = has_failed(channel.inbound.finish())
    channel.inbound.failure = earlier
    if failed:
        fail(channel, DEVICE_FAILED, b"the message of a withdrawn receive")
    return not failed
