"""Starts the operations that were posted while a stream still had work queued for their arrays.

Each has a chain of events. No driver signals a descriptor when one completes, so they are polled.
Sends of one space start in the order of their posting. A receive is matched as usual, and is set
aside only once it has its message.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._devices.engine import Event
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._protocol import cancel, match, match_queue, wire
from cython.cimports.pinwire._protocol.channel import Channel, finish, undefer
from cython.cimports.pinwire._protocol.op import DEVICE_FAILED, WAITING, Op
from cython.cimports.pinwire._protocol.progress.deferred import (
    MAX_POLL_INTERVAL,
    MAX_POLLED,
    MIN_POLL_INTERVAL,
)


def poll(channel: Channel) -> cython.void:
    space: cython.int
    for space in range(wire.SPACES):
        poll_sends(channel, space)
    poll_receives(channel)


def poll_interval(channel: Channel) -> int64_t:
    """How long the next poll may wait: an eighth of the wait so far, within limits."""
    eighth: int64_t = (now() - channel.devices.deferred_at) // 8
    return min(max(eighth, cast(int64_t, MIN_POLL_INTERVAL)), cast(int64_t, MAX_POLL_INTERVAL))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def poll_sends(channel: Channel, space: cython.int) -> cython.void:
    for _ in range(cast(cython.int, MAX_POLLED)):
        op = cast(pointer[Op], channel.devices.deferred_sends[space].first)
        if op == NULL or not is_due(op):
            return
        undefer(channel, op)
        if op.send.staging != NULL and not has_failed(op.failure):
            stage(channel, op)
        if has_failed(op.failure):
            finish(channel, op, DEVICE_FAILED)
        else:
            op.state = WAITING
            match_queue.append(address(channel.sending.outbox), address(op.node))
        channel.has_work = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def poll_receives(channel: Channel) -> cython.void:
    """Polls the deferred receives in rotation, since they may wait for different streams."""
    receives = address(channel.devices.deferred_receives)
    last = receives.last
    for _ in range(cast(cython.int, MAX_POLLED)):
        op = cast(pointer[Op], receives.first)
        if op == NULL:
            return
        if not is_due(op):
            match_queue.remove(receives, address(op.node))
            match_queue.append(receives, address(op.node))
        elif has_failed(op.failure):
            cancel.end_receive(channel, op, DEVICE_FAILED)
        else:
            match.resume(channel, op)
            channel.has_work = True
        if address(op.node) == last:
            return


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_due(op: pointer[Op]) -> bint:
    """Whether the operation's events have all completed, or one has failed."""
    complete: bint = False
    while op.event != NULL:
        op.failure.outcome = cast(Event, op.event).query(address(complete))
        op.failure.device = cast(Event, op.event).device
        if has_failed(op.failure):
            return True
        if not complete:
            return False
        is_last: bint = cast(Event, op.event).next is None
        op.event = NULL if is_last else cast(p_void, cast(Event, op.event).next)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stage(channel: Channel, op: pointer[Op]) -> cython.void:
    """Copies a small message to the host, so that its send need not wait for the receiver."""
    earlier = channel.outbound.finish()  # a failure so far belongs to the send being streamed
    channel.outbound.gather(address(op.cursor), op.send.staging.base, op.nbytes, op.nbytes)
    op.failure = channel.outbound.finish()
    channel.outbound.failure = earlier
    layout.start(address(op.cursor), op.send.staging)
