"""Closing a channel from this side. Each function takes the lock itself."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._linux.atomics import load, lock, unlock
from cython.cimports.pinwire._protocol import cancel, match, rma, wire
from cython.cimports.pinwire._protocol.channel import CLOSED_HERE, Channel, Envelope, Op
from cython.cimports.pinwire._protocol.progress import channel_set, engine
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import free_buffer
from cython.cimports.posix.unistd import usleep


def stop_receiving(channel: Channel) -> bint:
    """The first step: only the sends already posted go on. False if another caller took it."""
    lock(address(channel.mutex))
    first: bint = not channel.closing
    if first:
        channel.closing = channel.wake_local = True
        channel.peer_was_lost = channel.error or channel.link.peer_state() >= link.CLOSED
        match.end_posted(channel, CLOSED_HERE)
        match.stop_fetch(channel)
        cancel.end(channel)
        rma.end(channel)
        while channel.needs_memory.last != NULL:
            match.end_receive(channel, cast(pointer[Op], channel.needs_memory.last), CLOSED_HERE)
        while channel.deferred_receives.last != NULL:
            op = cast(pointer[Op], channel.deferred_receives.last)
            match.end_receive(channel, op, CLOSED_HERE)
        while channel.transfers.last != NULL:
            op = cast(pointer[Op], channel.transfers.last)
            match.end_receive(channel, op, CLOSED_HERE)
        if channel.arriving != NULL and channel.arriving.op != NULL:
            match.end_receive(channel, channel.arriving.op, CLOSED_HERE)
        if channel.pending and not channel.error:
            # Or two sides that close with sends outstanding would wait for each other.
            channel.link.announce(link.CLOSING)
        engine.flush(channel)
    unlock(address(channel.mutex))
    return first


def part(channel: Channel, patience: int64_t) -> link.Delivery:
    """Says that the stream is complete, and sleeps once, if need be, for the peer to have it."""
    lock(address(channel.mutex))
    delivery: link.Delivery = link.DELIVERED
    if not channel.shut:
        if not channel.error:
            engine.end_channel(channel, CLOSED_HERE)
            channel.link.announce(link.CLOSED)
        delivery = channel.link.delivery()
    if delivery == link.UNDER_WAY and patience > 0:
        ticket = channel.link.prepare_sleep()
        channel.waiters += 1
        unlock(address(channel.mutex))
        channel.link.sleep(ticket, patience)
        lock(address(channel.mutex))
        channel.waiters -= 1
    unlock(address(channel.mutex))
    return delivery


def shut(channel: Channel, complete: bint) -> cython.void:
    """The last step. When it returns no thread uses the link, which can then be released."""
    lock(address(channel.mutex))
    if not channel.error:
        engine.end_channel(channel, CLOSED_HERE)
        channel.link.announce(link.CLOSED if complete else link.LOST)
    space: cython.int
    for space in range(wire.SPACES):
        messages = address(channel.matchers[space].messages.nodes)
        while messages.first != NULL:
            envelope = cast(pointer[Envelope], messages.first)
            match.drop_message(channel, envelope, CLOSED_HERE)
    channel.link.wake_waiters()
    channel.shut = True
    channel.max_queued = ~cast(cython.ulonglong, 0)  # no more credit is returned
    free_buffer(address(channel.control_queue))
    free_buffer(address(channel.rndv_sends))
    free_buffer(address(channel.free_slots))
    free_buffer(address(channel.envelopes))
    free_buffer(address(channel.exported))
    free_buffer(address(channel.transfer.remote_pieces))
    unlock(address(channel.mutex))
    channel_set.unregister(channel)
    while load(address(channel.waiters)):
        usleep(20)


def abandon(channel: Channel) -> bint:
    """Has the channel close itself once its requests have finished. False if it has none."""
    lock(address(channel.mutex))
    channel.abandoned = channel.pending != 0
    abandoned = channel.abandoned
    unlock(address(channel.mutex))
    return abandoned
