"""The ways into a channel from above. Each takes the lock itself, and none waits."""

import cython
from cython import NULL, address, bint, cast, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import lock_politely, unlock
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.lru import Stats
from cython.cimports.pinwire._protocol import match, match_queue, rma, send, wire
from cython.cimports.pinwire._protocol.channel import (
    CANCELLED,
    CLOSED_HERE,
    DEFERRED,
    FINISHED,
    MALFORMED,
    NO_MEMORY,
    OK,
    POSTED,
    WAITING,
    Channel,
    Envelope,
    Op,
    begin,
    defer,
    fail,
    finish,
    free_envelope,
    hold_slot,
)
from cython.cimports.pinwire._protocol.match_queue import Node, Selector
from cython.cimports.pinwire._protocol.post import Seen
from cython.cimports.pinwire._protocol.progress import engine
from cython.cimports.pinwire._protocol.rma import Exposed
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import Buffer, extend


def post_send(channel: Channel, op: pointer[Op], will_wait: bint) -> cython.void:
    """`will_wait` says that the caller will wait for it, so nobody else need be called."""
    lock_politely(address(channel.mutex))
    if channel.credit < send.cost_of(channel, op):
        # For the credit that has come, which on a remote link may wait behind messages.
        engine.progress(channel, NULL, engine.LIGHT if channel.remote else engine.POSTED_ONLY)
    begin(channel, op, WAITING)
    peer_state: link.PeerState = link.OPEN if channel.error else channel.link.peer_state()
    if channel.closing or channel.error:
        finish(channel, op, CLOSED_HERE if channel.closing else channel.error)
    elif peer_state != link.OPEN:
        finish(channel, op, engine.send_error(channel, peer_state))
    elif op.event != NULL or (channel.deferred and channel.deferred_sends[op.space].first != NULL):
        defer(channel, op, DEFERRED)
    else:
        match_queue.append(address(channel.outbox), address(op.node))
        send.write_messages(channel)
    channel.woke_peer = False
    leave(channel, op, will_wait)


def has_no_room(channel: Channel, op: pointer[Op]) -> bint:
    """Whether the peer's queue is too full for a small send, and no receive could take it now.

    Finding that out by an offer would wake the peer's progress thread twice.
    """
    lock_politely(address(channel.mutex))
    cost = send.cost_of(channel, op)
    # Credit returns in sixteenths, so an empty queue may have room for more than that.
    usual: bint = cost <= channel.peer_max_queued - channel.peer_max_queued // 16
    full: bint = False
    if usual and op.nbytes <= channel.eager_limit and channel.credit < cost:
        is_open: bint = (
            not (channel.closing or channel.error) and channel.link.peer_state() == link.OPEN
        )
        if is_open and not channel.link.peer_is_busy():
            engine.progress(channel, NULL, engine.POSTED_ONLY)  # for the credit that has come
            engine.leave_to_async(channel)
            full = channel.credit < cost and not channel.error
    unlock(address(channel.mutex))
    return full


def post_receive(
    channel: Channel, op: pointer[Op], claimed: pointer[Envelope], will_wait: bint
) -> cython.void:
    lock_politely(address(channel.mutex))
    begin(channel, op, POSTED)
    channel.is_unread = False
    if channel.closing:
        finish(channel, op, CLOSED_HERE)
    elif claimed != NULL:
        match.receive_claimed(channel, op, claimed)
    else:
        match.seek_message(channel, op)
    if op.state != FINISHED:
        channel.link.set_busy(True)
        if channel.has_work or channel.link.poll():
            engine.progress(channel, op, engine.LIGHT)
    leave(channel, op, will_wait)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def leave(channel: Channel, op: pointer[Op], will_wait: bint) -> cython.void:
    if channel.pending_error and not channel.error:
        engine.progress(channel, NULL, engine.LIGHT)
    engine.flush(channel)
    if not will_wait or op.state == FINISHED:
        engine.leave_to_async(channel)
    if not will_wait and op.state != FINISHED:
        op.held = True
    unlock(address(channel.mutex))


def withdraw(channel: Channel, op: pointer[Op]) -> bint:
    """False if the operation finished first. It may copy or wait briefly: release the GIL."""
    lock_politely(address(channel.mutex))
    pending: bint = op.state != FINISHED
    if op.state >= POSTED:
        match.end_receive(channel, op, CANCELLED)
    elif pending:
        send.end_send(channel, op, CANCELLED)
    leave(channel, op, False)
    return pending and op.error == CANCELLED


def give_back(channel: Channel, op: pointer[Op]) -> cython.void:
    lock_politely(address(channel.mutex))
    if not channel.closing:
        match.give_back(channel, op)
    leave(channel, op, False)


def make_progress(channel: Channel, goal: pointer[Op]) -> cython.void:
    """Does the light work towards one operation or, if `goal` is NULL, towards all."""
    lock_politely(address(channel.mutex))
    if not channel.shut and channel.link.poll():
        engine.progress(channel, goal, engine.POSTED_ONLY)
        engine.leave_to_async(channel)
    unlock(address(channel.mutex))


def probe(
    channel: Channel,
    space: cython.int,
    selector: pointer[Selector],
    seen: pointer[Envelope],
    claimed: pointer[pointer[Envelope]],
) -> cython.int:
    """Copies the oldest matching envelope to `seen`, and takes it if `claimed` is not NULL.

    Returns OK, the error that says why none will come, or -1 if there is none yet.
    """
    lock_politely(address(channel.mutex))
    if channel.closing:
        unlock(address(channel.mutex))
        return CLOSED_HERE
    envelope = match.find_message(channel, space, selector)
    if (envelope == NULL or envelope.at_sender) and channel.link.poll():
        engine.progress(channel, NULL, engine.LIGHT)
        engine.leave_to_async(channel)
        envelope = match.find_message(channel, space, selector)
    outcome: cython.int = channel.error or -1
    if envelope != NULL:
        outcome, seen[0] = OK, envelope[0]
        if claimed != NULL:
            match.unqueue(channel, envelope)
            envelope.claimed, claimed[0] = True, envelope
    unlock(address(channel.mutex))
    return outcome


def unclaim(channel: Channel, envelope: pointer[Envelope], discard: bint) -> cython.void:
    """Returns a claimed message to its place in the queue, or throws it away."""
    lock_politely(address(channel.mutex))
    envelope.claimed = False
    if discard or envelope.error or channel.shut:
        match.discard(channel, envelope, link.TAKEN)
        free_envelope(envelope)
    else:
        match.deliver(channel, envelope)
    engine.flush(channel)
    engine.leave_to_async(channel)
    unlock(address(channel.mutex))


def expose(channel: Channel, slot: uint32_t, window: pointer[Exposed]) -> cython.int:
    """Returns OK or the error."""
    lock_politely(address(channel.mutex))
    error: cython.int = CLOSED_HERE if channel.closing else channel.error
    if not error and not hold_slot(address(channel.windows), slot, window):
        error = NO_MEMORY
    engine.leave_to_async(channel)
    unlock(address(channel.mutex))
    return error


def revoke(channel: Channel, slot: uint32_t) -> cython.void:
    """It may wait briefly: release the GIL."""
    lock_politely(address(channel.mutex))
    rma.revoke(channel, slot)
    engine.flush(channel)
    engine.leave_to_async(channel)
    unlock(address(channel.mutex))


def reject(channel: Channel, detail: p_const_char) -> cython.void:
    """Ends the channel over something malformed that only the layers above could see."""
    lock_politely(address(channel.mutex))
    fail(channel, MALFORMED, detail)
    engine.progress(channel, NULL, engine.LIGHT)
    unlock(address(channel.mutex))


def ipc_stats(channel: Channel, of_devices: bint) -> Stats:
    lock_politely(address(channel.mutex))
    stats: Stats = channel.device_stats if of_devices else channel.ipc_stats
    cache = channel.device_cache if of_devices else channel.imports.cache
    if cache != NULL:
        stats = cache.stats
    unlock(address(channel.mutex))
    return stats


def list_messages(
    channel: Channel, seen: pointer[Buffer], after: uint64_t, most: cython.size_t
) -> bint:
    """The oldest of the user's queued messages that came `after` an order. False without memory."""
    lock_politely(address(channel.mutex))
    if not channel.closing and channel.link.poll():
        engine.progress(channel, NULL, engine.LIGHT)
        engine.leave_to_async(channel)
    messages = address(channel.matchers[wire.USER].messages.nodes)
    node: pointer[Node] = messages.first
    if after:
        newer: pointer[Node] = messages.last
        node = NULL
        while newer != NULL and newer.order > after:
            node, newer = newer, newer.prev
    while node != NULL and seen.size // sizeof(Seen) < most:
        added = cast(pointer[Seen], extend(seen, sizeof(Seen)))
        if added == NULL:
            break
        envelope = cast(pointer[Envelope], node)
        added[0] = Seen(node.tag, envelope.nbytes + envelope.viewed, node.order, envelope.queued_at)
        node = node.next
    unlock(address(channel.mutex))
    return node == NULL or seen.size // sizeof(Seen) == most


def peer_pid(channel: Channel) -> cython.int:
    lock_politely(address(channel.mutex))
    pid = channel.link.peer_pid(not channel.shut)
    unlock(address(channel.mutex))
    return pid


def unmap_idle(channel: Channel) -> cython.void:
    """Gives up the mappings of the peer's device memory that no transfer is using."""
    lock_politely(address(channel.mutex))
    if channel.device_cache != NULL:
        mappings.evict_idle(channel.device_cache)
    unlock(address(channel.mutex))


def take_retired(channel: Channel) -> pointer[Op]:
    """The held operations that have finished, newest first, linked through `node.next`."""
    lock_politely(address(channel.mutex))
    retired = channel.retired
    channel.retired = NULL
    unlock(address(channel.mutex))
    return retired
