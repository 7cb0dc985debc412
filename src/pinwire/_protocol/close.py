"""Closes a channel from this side. Each function takes the lock itself."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._linux.atomics import load, lock
from cython.cimports.pinwire._linux.syscalls import futex_block
from cython.cimports.pinwire._protocol import cancel, match, rma, wire
from cython.cimports.pinwire._protocol.channel import Channel, unlock_channel
from cython.cimports.pinwire._protocol.op import CLOSED_HERE, Envelope, Op
from cython.cimports.pinwire._protocol.progress import channel_set, engine, wait
from cython.cimports.pinwire._protocol.rndv.method import RndvTransfer
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import free_buffer
from cython.cimports.pinwire._util.debug import check


def stop_receiving(channel: Channel) -> bint:
    """Begins to close: only sends already posted go on. False if closing had begun before."""
    lock(address(channel.mutex))
    first: bint = not channel.closing
    if first:
        channel.closing = channel.wake_local = True
        channel.peer_was_lost = channel.error or channel.link.peer_state() >= link.CLOSED
        cancel.end_posted(channel, CLOSED_HERE)
        match.stop_fetch(channel)
        rma.end(channel)
        while channel.devices.needs_memory.last != NULL:
            cancel.end_receive(
                channel, cast(pointer[Op], channel.devices.needs_memory.last), CLOSED_HERE
            )
        while channel.devices.deferred_receives.last != NULL:
            op = cast(pointer[Op], channel.devices.deferred_receives.last)
            cancel.end_receive(channel, op, CLOSED_HERE)
        cancel.end_transfers(channel, CLOSED_HERE)
        if channel.receiving.arriving != NULL and channel.receiving.arriving.op != NULL:
            cancel.end_receive(channel, channel.receiving.arriving.op, CLOSED_HERE)
        if channel.pending and not channel.error:
            # Otherwise two sides that close with pending sends would wait for each other.
            channel.link.announce(link.CLOSING)
            if channel.sending.replaceable.nodes.first != NULL:
                channel.link.wake_peer_thread()  # it fetches those payloads
        engine.flush(channel)
    unlock_channel(channel)
    return first


def part(channel: Channel, timeout_ns: int64_t) -> link.Delivery:
    """Announces a clean close, and sleeps at most once for the peer to get what was sent."""
    lock(address(channel.mutex))
    delivery: link.Delivery = link.DELIVERED
    if not channel.shut:
        if not channel.error:
            engine.end_channel(channel, CLOSED_HERE)
            channel.link.announce(link.CLOSED)
        delivery = channel.link.delivery()
    if delivery == link.UNDER_WAY and timeout_ns > 0:
        ticket = channel.link.prepare_sleep()
        channel.waiters += 1
        unlock_channel(channel)
        channel.link.sleep(ticket, timeout_ns)
        lock(address(channel.mutex))
        wait.count_out(channel)
    unlock_channel(channel)
    return delivery


def shut(channel: Channel, complete: bint) -> cython.void:
    """Finishes closing. Afterwards no thread uses the link, so it can be released."""
    lock(address(channel.mutex))
    if not channel.error:
        engine.end_channel(channel, CLOSED_HERE)
        channel.link.announce(link.CLOSED if complete else link.LOST)
    space: cython.int
    for space in range(wire.SPACES):
        messages = address(channel.receiving.matchers[space].messages.nodes)
        while messages.first != NULL:
            envelope = cast(pointer[Envelope], messages.first)
            match.drop_message(channel, envelope, CLOSED_HERE)
    channel.link.wake_waiters()
    channel.link.wake_handlers()
    channel.shut = True
    channel.settings.max_queued = ~cast(cython.ulonglong, 0)  # no more credit is returned
    free_buffer(address(channel.control_queue))
    free_buffer(address(channel.sending.rndv_sends))
    free_buffer(address(channel.sending.free_slots))
    free_buffer(address(channel.receiving.envelopes))
    free_buffer(address(channel.devices.exported))
    free_buffer(address(channel.devices.wanted))
    check(
        channel.pending == 0 and channel.receiving.transfers == NULL, "a shut channel has no work"
    )
    if channel.receiving.spare_transfer != NULL:
        free_buffer(
            address(cast(pointer[RndvTransfer], channel.receiving.spare_transfer).remote_pieces)
        )
        free(channel.receiving.spare_transfer)
        channel.receiving.spare_transfer = NULL
    unlock_channel(channel)
    channel_set.unregister(channel)
    while waiters := load(address(channel.waiters)):
        futex_block(address(channel.waiters), waiters)


def abandon(channel: Channel) -> bint:
    """Has the channel close itself once its requests have finished. False if it has none."""
    lock(address(channel.mutex))
    channel.abandoned = channel.pending != 0
    abandoned = channel.abandoned
    unlock_channel(channel)
    return abandoned
