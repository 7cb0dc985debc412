"""Writes the sends in the outbox as eager messages or RTS frames, and ends sends."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.memcpy import copies_by_movsb
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    path_of_eager,
    succeed,
    undefer,
    write_controls,
)
from cython.cimports.pinwire._protocol.local import descriptors, shared_arrays
from cython.cimports.pinwire._protocol.match_queue import remove
from cython.cimports.pinwire._protocol.op import (
    DEFERRED,
    MOVED,
    OK,
    RTS_SENT,
    WAITING,
    Op,
)
from cython.cimports.pinwire._protocol.rndv import sender, tuner
from cython.cimports.pinwire._protocol.send import MAX_TIMED, MIN_TIMED
from cython.cimports.pinwire._protocol.wire import Head, Label, space_has
from cython.cimports.pinwire._transport.link import FRAME_ALIGNMENT, MESSAGES

# The most bytes of an eager message in one frame. It is small, so that the receiver copies one
# while the next is written. `rep movsb` is slow to start, and so needs longer ones.
FRAGMENT = cython.declare(uint64_t, 16 << 10 if copies_by_movsb() else 8 << 10)


def cost_of(channel: Channel, op: pointer[Op]) -> uint64_t:
    return wire.cost(op.send.header_size + op.nbytes, op.viewed, channel.settings.peer_max_queued)


def write_messages(channel: Channel) -> cython.void:
    """Writes the outbox, in order, for as long as there is room."""
    if channel.remote and channel.control_queue.size:
        write_controls(channel)  # a CANCEL goes before what was posted after it
        if channel.control_queue.size:
            return
    if channel.sending.owes_abort:
        label = cast(pointer[Label], channel.link.reserve(MESSAGES, sizeof(Label)))
        if label == NULL:
            return
        label.kind = wire.ABORT
        channel.link.commit(MESSAGES, sizeof(Label))
        channel.sending.owes_abort = False
        channel.link.wake_peer_thread()  # an idle peer would keep the loans and descriptors
    for _ in range(64):
        op = cast(pointer[Op], channel.sending.outbox.first)
        if op != NULL and storages.have_moved(op.storages):
            end_send(channel, op, MOVED)
            return
        if op != NULL and space_has(op.space, wire.HANDLED):
            channel.link.wrote_call = True
        if op == NULL or not (op.send.written or write_first(channel, op)):
            return
        if op.send.written < body_size(op) and not write_rest(channel, op):
            return
        remove(address(channel.sending.outbox), address(op.node))
        wakes: bint = op.send.replaces or space_has(op.space, wire.SERVED_BY_THREAD)
        if op.send.is_rndv:
            op.state = RTS_SENT
            channel.urgent = True
            # The peer's queue may have room for a small message by now.
            wakes |= op.nbytes <= channel.settings.eager_limit and not op.send.sync
        else:
            op.path = path_of_eager(channel, op.nbytes)
            succeed(channel, op, channel.counters.sent)
        if wakes:
            channel.link.wake_peer_thread()
    channel.has_work = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_first(channel: Channel, op: pointer[Op]) -> bint:
    small: bint = op.nbytes <= channel.settings.eager_limit
    must_wait: bint = (
        op.send.sync or not small or op.on_device or cost_of(channel, op) > channel.sending.credit
    )
    must_wait |= channel.sending.awaits_ack and wants_ack(channel, op)
    if must_wait and not op.send.is_rndv and not sender.take_slot(channel, op):
        return False
    op.error = OK
    if op.send.lent_written < op.send.lent_count and not shared_arrays.write_loans(channel, op):
        if op.error:
            end_send(channel, op, op.error)
        return False
    if op.send.descriptor_count and not descriptors.write(channel, op):
        return False
    if not (op.send.is_rndv or op.send.replaces) and body_size(op) <= wire.MAX_WHOLE:
        return write_whole(channel, op)
    # The header is sent ahead of a long payload, so the receiver finds its target meanwhile.
    first: uint64_t = op.send.header_size if op.nbytes >= MIN_TIMED else body_size(op)
    size: uint32_t = min(first, FRAGMENT)
    head = cast(pointer[Head], channel.link.reserve(MESSAGES, sizeof(Head) + size))
    if head == NULL:
        return False
    head.header_size, head.nbytes = op.send.header_size, op.nbytes
    flags: cython.int = wire.REPLACES if op.send.replaces else 0
    if op.send.is_rndv:
        flags |= sender.describe_rts(channel, op, head)
    else:
        channel.sending.credit -= cost_of(channel, op)
        if wants_ack(channel, op):
            flags |= wire.WANTS_ACK
            channel.sending.awaits_ack = True
        if is_timed(channel, op):
            choose_copy(channel, op)
    fill_label(address(head.label), op, wire.START, flags)
    fill_body(op, cast(p_char, head + 1), size, layout.GATHER)
    channel.link.commit(MESSAGES, sizeof(Head) + size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def choose_copy(channel: Channel, op: pointer[Op]) -> cython.void:
    """Chooses between cached and non-temporal stores for an eager payload."""
    key = tuner.key_for(tuner.EAGER_SEND, op.nbytes, layout.count_runs(op.cursor.first, op.nbytes))
    candidates: cython.int = 1 << wire.STREAM | 1 << wire.STREAM_NONTEMPORAL
    channel.sending.eager_key, channel.sending.eager_ns = key, 0
    channel.sending.eager_method = tuner.choose(
        address(channel.tuner), key, candidates, wire.STREAM, 0
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wants_ack(channel: Channel, op: pointer[Op]) -> bint:
    """Whether this is a replaceable message of which only one at a time goes eagerly.

    An eager message cannot be withdrawn. If the peer stopped, a series of them would fill the lane,
    or hold all the arrays of a pool. So those that follow an unread one go as an RTS.
    """
    is_costly: bint = op.viewed or op.nbytes > wire.MAX_INLINE
    return op.send.replaces and is_costly and not channel.remote


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_whole(channel: Channel, op: pointer[Op]) -> bint:
    size: uint32_t = body_size(op)
    label = cast(pointer[Label], channel.link.reserve(MESSAGES, sizeof(Label) + size))
    if label == NULL:
        return False
    channel.sending.credit -= cost_of(channel, op)
    fill_body(op, cast(p_char, label + 1), size, layout.GATHER)
    fill_label(label, op, wire.WHOLE, op.send.header_size)
    channel.link.commit(MESSAGES, sizeof(Label) + size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_rest(channel: Channel, op: pointer[Op]) -> bint:
    """Writes the remaining fragments. False if the lane is full or other work is due a turn."""
    if not is_timed(channel, op):
        return write_fragments(channel, op, layout.GATHER)
    nontemporal: bint = channel.sending.eager_method == wire.STREAM_NONTEMPORAL
    began = now()
    done = write_fragments(channel, op, layout.GATHER_NONTEMPORAL if nontemporal else layout.GATHER)
    # Non-temporal stores make the receiver read from memory, so they must be a third faster.
    channel.sending.eager_ns += (now() - began) * (3 if nontemporal else 2)
    if done:
        tuner.measure(
            address(channel.tuner),
            channel.sending.eager_key,
            channel.sending.eager_method,
            op.nbytes,
            channel.sending.eager_ns,
        )
    return done


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_timed(channel: Channel, op: pointer[Op]) -> bint:
    return MIN_TIMED <= op.nbytes <= MAX_TIMED and not (op.send.is_rndv or channel.remote)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_fragments(channel: Channel, op: pointer[Op], how: layout.Copy) -> bint:
    for _ in range(64):
        size: uint32_t = min(body_size(op) - op.send.written, FRAGMENT)
        frame = channel.link.reserve(MESSAGES, FRAME_ALIGNMENT + size)
        if frame == NULL:
            return False
        fill_body(op, frame + FRAME_ALIGNMENT, size, how)
        cast(pointer[Label], frame).kind = wire.MORE
        channel.link.commit(MESSAGES, FRAME_ALIGNMENT + size)
        if op.send.written == body_size(op):
            return True
    channel.has_work = True
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill_label(
    label: pointer[Label], op: pointer[Op], kind: cython.int, flags: cython.int
) -> cython.void:
    label.kind, label.space, label.flags = kind, op.space, flags
    label.tag_high, label.tag_low = op.node.tag.high, op.node.tag.low


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill_body(op: pointer[Op], body: p_char, size: uint64_t, how: layout.Copy) -> cython.void:
    of_header: uint64_t = 0
    if op.send.written < op.send.header_size:
        of_header = min(size, op.send.header_size - op.send.written)
        memcpy(body, op.send.header + op.send.written, of_header)
    layout.copy(address(op.cursor), body + of_header, size - of_header, how)
    op.send.written += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def body_size(op: pointer[Op]) -> uint64_t:
    return op.send.header_size if op.send.is_rndv else op.send.header_size + op.nbytes


def end_send(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Withdraws the send, which then ends with `error`, unless the receiver has decided first."""
    if op.state == DEFERRED:
        undefer(channel, op)
        channel.has_work = True  # those behind it may be due
    elif op.state == WAITING:
        remove(address(channel.sending.outbox), address(op.node))
        channel.sending.owes_abort |= (op.send.written | op.send.lent_written) != 0
        channel.sending.owes_abort |= op.send.descriptors_written != 0
        channel.has_work |= channel.sending.owes_abort or channel.sending.outbox.first != NULL
    sender.withdraw(channel, op, error)


def end_sends(channel: Channel, error: cython.int) -> cython.void:
    space: cython.int
    for space in range(wire.SPACES):
        while channel.devices.deferred_sends[space].first != NULL:
            end_send(channel, cast(pointer[Op], channel.devices.deferred_sends[space].first), error)
    while channel.sending.outbox.first != NULL:
        end_send(channel, cast(pointer[Op], channel.sending.outbox.first), error)
    sender.withdraw_all(channel, error)
