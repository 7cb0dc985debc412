"""Sends or receives a single-frame message without an Op, when no other work has to go first.

Anything unusual is left untouched for the general path, which also reports every error.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier, lock_releasing_gil, pause
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol import credit, match_queue, wire
from cython.cimports.pinwire._protocol.channel import Channel, path_of_eager, unlock_channel
from cython.cimports.pinwire._protocol.fast_path import Whole, is_usable
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.progress import engine, spin
from cython.cimports.pinwire._protocol.wire import Label
from cython.cimports.pinwire._transport.link import MESSAGES, OPEN


def send(channel: Channel, messages: pointer[Whole], count: cython.int) -> cython.int:
    """Sends the messages in order, and returns how many went. Takes the lock itself."""
    lock_releasing_gil(address(channel.mutex))
    stopped: bint = (
        channel.closing | channel.error | channel.pending_error | channel.sending.owes_abort
    )
    stopped |= (channel.control_queue.size | channel.devices.deferred) != 0
    sent: cython.int = 0
    if not stopped and channel.sending.outbox.first == NULL and channel.link.peer_state() == OPEN:
        while sent < count and write(channel, messages + sent):
            sent += 1
    if sent:
        channel.link.flush(False)
        if channel.link.is_unfinished:
            engine.leave_to_async(channel)
    unlock_channel(channel)
    return sent


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def write(channel: Channel, message: pointer[Whole]) -> bint:
    size: uint32_t = message.header_size + message.nbytes
    cost = wire.cost(size, 0, 0)
    if cost > channel.sending.credit:
        return False
    frame: p_char = channel.link.reserve(MESSAGES, sizeof(Label) + size)
    if frame == NULL:
        return False
    # The cache line that the peer polls is written last, so that it moves between cores only once.
    memcpy(frame + sizeof(Label) + message.header_size, message.data, message.nbytes)
    memcpy(frame + sizeof(Label), message.header, message.header_size)
    cast(pointer[Label], frame)[0] = Label(
        wire.WHOLE, wire.USER, message.header_size, message.tag.high, message.tag.low
    )
    channel.link.commit(MESSAGES, sizeof(Label) + size)
    path = path_of_eager(channel, message.nbytes)
    channel.sending.credit -= cost
    channel.counters.fast_path += 1
    channel.counters.sent[path].messages += 1
    channel.counters.sent[path].nbytes += message.nbytes
    return True


def await_frame(channel: Channel) -> bint:
    """Spins briefly for an event. Returns True if there is one.

    It holds the GIL throughout, which keeps other threads from releasing the link.
    """
    if channel.link.poll():
        return True
    if not spin.pays_with_gil(channel):
        return False
    end: int64_t = 0
    while True:
        for _ in range(32):
            if channel.link.poll():
                spin.paid(address(channel.spin))
                return True
            pause()
        if not end:
            end = now() + min(channel.spin.limit, spin.MIN_SPIN)
        elif now() > end:
            return False


def look(channel: Channel, selector: pointer[Selector], message: pointer[Whole]) -> bint:
    """Returns True if the next frame is a whole message that matches.

    The lock is then still held, and the caller must call `take` or `leave`.
    """
    label = cython.declare(Label)
    size: uint32_t = 0
    lock_releasing_gil(address(channel.mutex))
    frame = channel.link.peek(MESSAGES, address(size)) if is_usable(channel) else NULL
    if frame != NULL and sizeof(Label) < size <= sizeof(Label) + wire.MAX_WHOLE:
        memcpy(address(label), frame, sizeof(Label))
        barrier()
        size -= sizeof(Label)
        message.tag.low, message.tag.high = label.tag_low, label.tag_high
        message.header, message.header_size = frame + sizeof(Label), label.flags
        message.data, message.nbytes = message.header + label.flags, size - label.flags
        if (
            label.kind == wire.WHOLE
            and label.space == wire.USER
            and label.flags <= size
            and match_queue.matches(selector, message.tag)
            and channel.receiving.charged + wire.cost(size, 0, 0) <= channel.settings.max_queued
        ):
            return True
    unlock_channel(channel)
    return False


def take(channel: Channel, message: pointer[Whole]) -> cython.int:
    """Consumes the frame, which the caller has copied, and returns its path."""
    size: uint32_t = message.header_size + message.nbytes
    path = path_of_eager(channel, message.nbytes)
    channel.link.consume(MESSAGES, sizeof(Label) + size)
    channel.counters.fast_path += 1
    channel.counters.received[path].messages += 1
    channel.counters.received[path].nbytes += message.nbytes
    channel.receiving.charged += wire.cost(size, 0, 0)
    credit.return_credit(channel, wire.cost(size, 0, 0))
    channel.is_unread = False
    channel.receiving.user_streak += 1
    engine.flush(channel)
    if (
        channel.control_queue.size
        or channel.has_work
        or channel.async_armed
        or channel.link.is_unfinished
    ):
        engine.leave_to_async(channel)
    unlock_channel(channel)
    return path


def leave(channel: Channel) -> cython.void:
    unlock_channel(channel)
