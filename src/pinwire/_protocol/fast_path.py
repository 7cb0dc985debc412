"""Moves a message of one frame without an operation, where nothing else is in the way.

Whatever is unusual is left untouched for the general path, which also reports every error.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier, lock_politely, pause, unlock
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol import match, match_queue, wire
from cython.cimports.pinwire._protocol.channel import Channel, path_of_eager
from cython.cimports.pinwire._protocol.fast_path import Whole, is_usable
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.progress import engine, spin
from cython.cimports.pinwire._protocol.wire import Label
from cython.cimports.pinwire._transport.link import MESSAGES, OPEN


def send(channel: Channel, message: pointer[Whole]) -> cython.int:
    """Returns the path, or -1 if nothing was sent. Takes the lock itself."""
    size: uint32_t = message.header_size + message.nbytes
    cost = wire.cost(size, 0, 0)
    frame: p_char = NULL
    lock_politely(address(channel.mutex))
    stopped: bint = channel.closing | channel.error | channel.pending_error | channel.owes_abort
    stopped |= (channel.control_queue.size | channel.deferred) != 0
    if not stopped and channel.outbox.first == NULL and cost <= channel.credit:  # noqa: SIM102
        if channel.link.peer_state() == OPEN:
            frame = channel.link.reserve(MESSAGES, sizeof(Label) + size)
    if frame == NULL:
        unlock(address(channel.mutex))
        return -1
    # The line that the peer polls is written last, so that it changes hands only once.
    memcpy(frame + sizeof(Label) + message.header_size, message.data, message.nbytes)
    memcpy(frame + sizeof(Label), message.header, message.header_size)
    cast(pointer[Label], frame)[0] = Label(
        wire.WHOLE, wire.USER, message.header_size, message.tag.high, message.tag.low
    )
    channel.link.commit(MESSAGES, sizeof(Label) + size)
    path = path_of_eager(channel, message.nbytes)
    channel.credit -= cost
    channel.sent[path].messages += 1
    channel.sent[path].nbytes += message.nbytes
    channel.link.flush(False)
    if channel.link.is_unfinished:
        engine.leave_to_async(channel)
    unlock(address(channel.mutex))
    return path


def await_frame(channel: Channel) -> bint:
    """Spins briefly, with the GIL, which keeps the link open. True if there is news."""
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
    """True if the next frame is a whole message that matches. Then `take` or `leave` follows."""
    label = cython.declare(Label)
    size: uint32_t = 0
    lock_politely(address(channel.mutex))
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
            and channel.charged + wire.cost(size, 0, 0) <= channel.max_queued
        ):
            return True
    unlock(address(channel.mutex))
    return False


def take(channel: Channel, message: pointer[Whole]) -> cython.int:
    """Drops the frame, which the caller has copied, and returns its path."""
    size: uint32_t = message.header_size + message.nbytes
    path = path_of_eager(channel, message.nbytes)
    channel.link.consume(MESSAGES, sizeof(Label) + size)
    channel.received[path].messages += 1
    channel.received[path].nbytes += message.nbytes
    channel.charged += wire.cost(size, 0, 0)
    match.return_credit(channel, wire.cost(size, 0, 0))
    channel.is_unread = False
    engine.flush(channel)
    if (
        channel.control_queue.size
        or channel.has_work
        or channel.async_armed
        or channel.link.is_unfinished
    ):
        engine.leave_to_async(channel)
    unlock(address(channel.mutex))
    return path


def leave(channel: Channel) -> cython.void:
    unlock(address(channel.mutex))
