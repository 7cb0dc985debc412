"""The entry points that the API layer calls. Each takes the lock itself, and none waits."""

import cython
from cython import NULL, address, bint, cast, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import lock_releasing_gil
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.lru import Stats
from cython.cimports.pinwire._protocol import cancel, match, match_queue, replace, rma, send, wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    begin,
    defer,
    fail,
    finish,
    free_envelope,
    hold_slot,
    send_control,
    unlock_channel,
)
from cython.cimports.pinwire._protocol.match_queue import Node, Selector
from cython.cimports.pinwire._protocol.op import (
    CANCELLED,
    CLOSED_HERE,
    DEFERRED,
    FINISHED,
    MALFORMED,
    NO_MEMORY,
    OK,
    POSTED,
    WAITING,
    Envelope,
    Op,
    is_pending_receive,
)
from cython.cimports.pinwire._protocol.post import Seen
from cython.cimports.pinwire._protocol.progress import channel_set, engine
from cython.cimports.pinwire._protocol.rma import Exposed
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import Buffer, extend


def post_send(channel: Channel, op: pointer[Op], will_wait: bint) -> cython.void:
    """Posts a send. With `will_wait` the caller drives it, so no other thread is woken for it."""
    lock_releasing_gil(address(channel.mutex))
    if channel.sending.credit < send.cost_of(channel, op) or op.send.replaces:
        # Collect credit and answers, which on a remote link may be queued behind messages.
        engine.progress(channel, NULL, engine.LIGHT if channel.remote else engine.POSTED_ONLY)
    begin(channel, op, WAITING)
    if op.send.replaces:
        replace.withdraw_earlier(channel, op)
    peer_state: link.PeerState = link.OPEN if channel.error else channel.link.peer_state()
    if channel.closing or channel.error:
        finish(channel, op, CLOSED_HERE if channel.closing else channel.error)
    elif peer_state != link.OPEN:
        finish(channel, op, engine.send_error(channel, peer_state))
    elif op.event != NULL or (
        channel.devices.deferred and channel.devices.deferred_sends[op.space].first != NULL
    ):
        defer(channel, op, DEFERRED)
    else:
        match_queue.append(address(channel.sending.outbox), address(op.node))
        send.write_messages(channel)
    channel.woke_peer = False
    leave(channel, op, will_wait)


def has_no_room(channel: Channel, op: pointer[Op]) -> bint:
    """Whether the peer's queue is too full for a small send, and no receive could take it now.

    Finding that out by sending an RTS would wake the peer's progress thread twice.
    """
    lock_releasing_gil(address(channel.mutex))
    cost = send.cost_of(channel, op)
    # Credit returns in sixteenths, so an empty queue may have room for more than that.
    usual: bint = cost <= channel.settings.peer_max_queued - channel.settings.peer_max_queued // 16
    full: bint = False
    if usual and op.nbytes <= channel.settings.eager_limit and channel.sending.credit < cost:
        is_open: bint = (
            not (channel.closing or channel.error) and channel.link.peer_state() == link.OPEN
        )
        if is_open and not channel.link.peer_is_busy():
            engine.progress(channel, NULL, engine.POSTED_ONLY)  # collects returned credit
            engine.leave_to_async(channel)
            full = channel.sending.credit < cost and not channel.error
    unlock_channel(channel)
    return full


def post_receive(
    channel: Channel, op: pointer[Op], claimed: pointer[Envelope], will_wait: bint
) -> cython.void:
    lock_releasing_gil(address(channel.mutex))
    reads_ahead: bint = channel.receiving.has_replacements
    if reads_ahead:
        read_ahead(channel)
    begin(channel, op, POSTED)
    channel.receiving.user_streak += op.space == wire.USER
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
            channel.receiving.is_posting = True
            engine.progress(channel, op, engine.LIGHT)
            channel.receiving.is_posting = False
        if channel.receiving.has_replacements and not reads_ahead and op.state == POSTED:
            match.unpost(channel, op)
            read_ahead(channel)
            match.seek_message(channel, op)
    leave(channel, op, will_wait)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_ahead(channel: Channel) -> cython.void:
    """Reads what has arrived, so that a new receive takes no message that a later one replaces."""
    for _ in range(16):
        if channel.closing or channel.error or not channel.link.poll():
            return
        engine.progress(channel, NULL, engine.LIGHT)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def leave(channel: Channel, op: pointer[Op], will_wait: bint) -> cython.void:
    if channel.pending_error and not channel.error:
        engine.progress(channel, NULL, engine.LIGHT)
    engine.flush(channel)
    if not will_wait or op.state == FINISHED:
        engine.leave_to_async(channel)
    if not will_wait and op.state != FINISHED and op.on_done == NULL:
        op.held = True
    unlock_channel(channel)


def withdraw(channel: Channel, op: pointer[Op]) -> bint:
    """Withdraws an operation. Returns False if it finished first.

    It may copy or wait briefly, so the caller should release the GIL.
    """
    lock_releasing_gil(address(channel.mutex))
    pending: bint = op.state != FINISHED
    if is_pending_receive(op):
        cancel.end_receive(channel, op, CANCELLED)
    elif pending:
        send.end_send(channel, op, CANCELLED)
    withdrawn: bint = pending and op.error == CANCELLED  # read before a hook can reuse it
    leave(channel, op, False)
    return withdrawn


def give_back(channel: Channel, op: pointer[Op]) -> cython.void:
    lock_releasing_gil(address(channel.mutex))
    if not channel.closing:
        cancel.give_back(channel, op)
    leave(channel, op, False)


def make_progress(channel: Channel, goal: pointer[Op]) -> cython.void:
    """Does the light work towards one operation or, if `goal` is NULL, towards all."""
    lock_releasing_gil(address(channel.mutex))
    if not channel.shut and channel.link.poll():
        engine.progress(channel, goal, engine.POSTED_ONLY)
        engine.leave_to_async(channel)
    unlock_channel(channel)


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
    lock_releasing_gil(address(channel.mutex))
    if channel.closing:
        unlock_channel(channel)
        return CLOSED_HERE
    envelope = match.find_message(channel, space, selector)
    may_change: bint = envelope == NULL or envelope.at_sender or envelope.flags & wire.REPLACES
    if may_change and channel.link.poll():
        engine.progress(channel, NULL, engine.LIGHT)
        engine.leave_to_async(channel)
        envelope = match.find_message(channel, space, selector)
    outcome: cython.int = channel.error or -1
    if envelope != NULL:
        outcome, seen[0] = OK, envelope[0]
        if claimed != NULL:
            match.unqueue(channel, envelope)
            envelope.claimed, claimed[0] = True, envelope
    if channel.ready.is_open:
        engine.flush(channel)
    unlock_channel(channel)
    return outcome


def unclaim(channel: Channel, envelope: pointer[Envelope], discard: bint) -> cython.void:
    """Returns a claimed message to its place in the queue, or throws it away."""
    lock_releasing_gil(address(channel.mutex))
    envelope.claimed = False
    if discard or envelope.error or channel.shut:
        match.discard(channel, envelope, link.TAKEN)
        free_envelope(envelope)
    else:
        match.deliver(channel, envelope)
    engine.flush(channel)
    engine.leave_to_async(channel)
    unlock_channel(channel)


def open_ready_fd(channel: Channel, fd: cython.int) -> cython.int:
    """Gives the channel an eventfd to keep readable, unless it has one. Returns 0 or an errno."""
    lock_releasing_gil(address(channel.mutex))
    error: cython.int = 0
    if not (channel.ready.is_open or channel.closing):
        error = 0 if channel.remote else channel_set.add_event_fd(channel)
        channel.ready.is_open, channel.ready.fd = not error, fd
        engine.progress(channel, NULL, engine.LIGHT)
        engine.leave_to_async(channel)
    unlock_channel(channel)
    return error


def expose(channel: Channel, slot: uint32_t, window: pointer[Exposed]) -> cython.int:
    """Exposes a window to the peer. Returns OK or the error."""
    lock_releasing_gil(address(channel.mutex))
    error: cython.int = CLOSED_HERE if channel.closing else channel.error
    if not error and not hold_slot(address(channel.rma.windows), slot, window):
        error = NO_MEMORY
    engine.leave_to_async(channel)
    unlock_channel(channel)
    return error


def revoke(channel: Channel, slot: uint32_t) -> cython.void:
    """Revokes a window. It may wait briefly, so the caller should release the GIL."""
    lock_releasing_gil(address(channel.mutex))
    rma.revoke(channel, slot)
    engine.flush(channel)
    engine.leave_to_async(channel)
    unlock_channel(channel)


def reject(channel: Channel, detail: p_const_char) -> cython.void:
    """Ends the channel because a higher layer has found malformed input."""
    lock_releasing_gil(address(channel.mutex))
    fail(channel, MALFORMED, detail)
    engine.progress(channel, NULL, engine.LIGHT)
    unlock_channel(channel)


def ipc_stats(channel: Channel, of_devices: bint) -> Stats:
    lock_releasing_gil(address(channel.mutex))
    stats: Stats = channel.counters.device_stats if of_devices else channel.counters.ipc_stats
    cache = channel.devices.device_cache if of_devices else channel.receiving.imports.cache
    if cache != NULL:
        stats = cache.stats
    unlock_channel(channel)
    return stats


def list_messages(
    channel: Channel, seen: pointer[Buffer], after: uint64_t, most: cython.size_t
) -> bint:
    """Lists the oldest queued USER messages whose order is above `after`, up to `most`.

    Returns False if memory runs out.
    """
    lock_releasing_gil(address(channel.mutex))
    if not channel.closing and channel.link.poll():
        engine.progress(channel, NULL, engine.LIGHT)
        engine.leave_to_async(channel)
    messages = address(channel.receiving.matchers[wire.USER].messages.nodes)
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
    unlock_channel(channel)
    return node == NULL or seen.size // sizeof(Seen) == most


def peer_pid(channel: Channel) -> cython.int:
    lock_releasing_gil(address(channel.mutex))
    pid = channel.link.peer_pid(not channel.shut)
    unlock_channel(channel)
    return pid


def unmap_idle(channel: Channel) -> cython.void:
    """Gives up the mappings of the peer's device memory that no transfer is using."""
    lock_releasing_gil(address(channel.mutex))
    if channel.devices.device_cache != NULL:
        mappings.evict_idle(channel.devices.device_cache)
    unlock_channel(channel)


def ask_to_unmap(channel: Channel) -> uint64_t:
    """Asks the peer to close its mappings of our device memory. Returns the request's number.

    That is 0 if the peer cannot have any. The caller must go on to call `has_unmapped`.
    """
    control = wire.new_control(wire.UNMAP, 0, 0, 0)
    lock_releasing_gil(address(channel.mutex))
    if channel.devices.may_be_mapped and not channel.error:
        channel.devices.unmaps_sent += 1
        control.offset = channel.devices.unmaps_sent
        send_control(channel, address(control))
    unlock_channel(channel)
    return control.offset


def has_unmapped(channel: Channel, request: uint64_t) -> bint:
    """Whether the peer has answered that request, or has gone. If not, this wakes its thread."""
    lock_releasing_gil(address(channel.mutex))
    engine.progress(channel, NULL, engine.POSTED_ONLY)
    engine.leave_to_async(channel)
    is_over: bint = channel.error or channel.devices.unmaps_answered >= request
    is_over = is_over or channel.link.peer_state() >= link.CLOSED
    if not is_over:
        channel.link.wake_peer_thread()
    unlock_channel(channel)
    return is_over


def take_retired(channel: Channel) -> pointer[Op]:
    """Takes the held operations that have finished: newest first, linked through `node.next`."""
    lock_releasing_gil(address(channel.mutex))
    retired = channel.retired
    channel.retired = NULL
    unlock_channel(channel)
    return retired
