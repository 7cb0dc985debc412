"""A channel's state, and the helpers that sending and receiving share.

One mutex guards a channel. Its holder never takes the GIL, so a thread that holds the GIL may wait
for it. The holder may wait for a driver, or for a copy that the peer's kernel has begun, so such a
thread releases the GIL after a while. Unless they say otherwise, the functions of this package
expect the mutex to be held.
"""

import cython
from cython import NULL, address, bint, cast, p_const_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import (
    lock_releasing_gil,
    release_gil_if_held,
    restore_gil,
    store,
    unlock,
)
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.host.imported import free_bundle
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Tally, deferred_list
from cython.cimports.pinwire._protocol.match_queue import Node, append, dequeue, remove
from cython.cimports.pinwire._protocol.op import (
    FINISHED,
    MOVED,
    NO_MEMORY,
    OK,
    VIA_BOUNCE,
    VIA_IPC,
    VIA_MAPPING,
    VIA_VIEW,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.progress import reaper
from cython.cimports.pinwire._protocol.wire import CREDIT, ControlFrame, space_has
from cython.cimports.pinwire._transport.link import CONTROL
from cython.cimports.pinwire._util.buffer import Buffer, empty_buffer, extend
from cython.cimports.pinwire._util.debug import check


@cython.cclass
class Channel:
    """One end of a connection, as the protocol sees it."""

    def allocate_device(self) -> cython.int:
        """Allocates device memory for the receives that need it, and clears `allocating`.

        The caller holds the GIL, but not the lock.
        """
        return 0


def begin(channel: Channel, op: pointer[Op], state: uint32_t) -> cython.void:
    check(op.state == FINISHED, "an operation is posted once")
    channel.pending += 1
    channel.order += 1
    op.node.order = channel.order
    op.state = state


def finish(channel: Channel, op: pointer[Op], error: cython.int) -> cython.void:
    """Finishes an operation that is in no list. Its owner may reuse it at once."""
    check(op.state != FINISHED and channel.pending > 0, "an operation finishes once")
    op.error = error
    channel.pending -= 1
    if space_has(op.space, wire.HANDLED):
        channel.wake_handlers, channel.receiving.user_streak = True, 0
    if op.send.replaces:
        dequeue(address(channel.sending.replaceable), address(op.send.replaceable.node))
    if op.on_done != NULL:
        append(address(channel.completed), address(op.node))
    channel.wake_local = True
    unawaited: bint = op.held and (op.orphaned or reaper.is_wanted())
    if op.held:
        op.node.next = cast(pointer[Node], channel.retired)
        channel.retired = op
    store(address(op.state), FINISHED)
    if unawaited:
        reaper.call()


def run_hooks(channel: Channel) -> cython.void:
    """Runs the pending completion hooks, releasing the lock and the GIL around each.

    Operations that a hook finishes on this channel join the same list, so hooks never recurse.
    """
    channel.runs_hooks = True
    while channel.completed.first != NULL:
        op = cast(pointer[Op], channel.completed.first)
        remove(address(channel.completed), address(op.node))
        unlock(address(channel.mutex))
        thread = release_gil_if_held()
        op.on_done(op)
        restore_gil(thread)
        lock_releasing_gil(address(channel.mutex))
    channel.runs_hooks = False


def defer(channel: Channel, op: pointer[Op], state: uint32_t) -> cython.void:
    """Sets an operation aside until its events have completed."""
    op.state = state
    append(deferred_list(channel, op), address(op.node))
    channel.devices.deferred += 1
    channel.devices.deferred_at, channel.has_work = now(), True


def undefer(channel: Channel, op: pointer[Op]) -> cython.void:
    remove(deferred_list(channel, op), address(op.node))
    channel.devices.deferred -= 1


def succeed(channel: Channel, op: pointer[Op], tallies: pointer[Tally]) -> cython.void:
    if channel.remote:
        op.path = channel.remote
    elif op.viewed > op.nbytes:
        op.path = VIA_MAPPING if op.recv.fills or op.bounced else VIA_VIEW
    elif op.bounced and op.path != VIA_IPC and op.path != VIA_MAPPING:
        op.path = VIA_BOUNCE
    tallies[op.path].messages += space_has(op.space, wire.COUNTED) or op.nbytes != 0
    tallies[op.path].nbytes += op.nbytes + op.viewed
    finish(channel, op, MOVED if storages.have_moved(op.storages) else OK)


def fail(channel: Channel, error: cython.int, detail: p_const_char) -> cython.void:
    """Records an error, so that progress ends the channel after the current step."""
    if not channel.pending_error:
        channel.pending_error, channel.detail = error, detail
        channel.has_work = True


def count_fallback(channel: Channel, reason: cython.int, report: bint) -> cython.void:
    if report and not channel.counters.fallbacks[reason]:
        channel.counters.unreported |= 1 << reason
    channel.counters.fallbacks[reason] += 1


def send_control(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    """Queues a control frame. It never waits for room, since two sides that did could deadlock."""
    added = extend(address(channel.control_queue), sizeof(ControlFrame))
    if added == NULL:
        fail(channel, NO_MEMORY, b"a control frame of 32 bytes")
    else:
        memcpy(added, control, sizeof(ControlFrame))


def write_controls(channel: Channel) -> cython.void:
    while channel.controls_sent < channel.control_queue.size:
        frame = channel.link.reserve(CONTROL, sizeof(ControlFrame))
        if frame == NULL:
            return
        control = cast(pointer[ControlFrame], channel.control_queue.data + channel.controls_sent)
        memcpy(frame, control, sizeof(ControlFrame))
        channel.link.commit(CONTROL, sizeof(ControlFrame))
        channel.urgent |= control.kind != CREDIT and control.kind != wire.ACK
        channel.controls_sent += sizeof(ControlFrame)
    channel.controls_sent = 0
    empty_buffer(address(channel.control_queue))


def slot_holder(table: pointer[Buffer], slot: uint32_t) -> p_void:
    if slot >= table.size // sizeof(p_void):
        return NULL
    return cast(pointer[p_void], table.data)[slot]


def hold_slot(table: pointer[Buffer], slot: uint32_t, holder: p_void) -> bint:
    """Stores `holder` in a slot. Returns False if there is no memory to grow the table."""
    if slot >= table.size // sizeof(p_void):
        missing = (slot + 1) * sizeof(p_void) - table.size
        added = extend(table, missing)
        if added == NULL:
            return False
        memset(added, 0, missing)
    cast(pointer[p_void], table.data)[slot] = holder
    return True


def free_envelope(envelope: pointer[Envelope]) -> cython.void:
    if envelope != NULL:
        free_data(envelope)
        free(envelope)


def free_data(envelope: pointer[Envelope]) -> cython.void:
    if envelope.owns_data:
        free(envelope.data)
    if envelope.bundle != NULL:
        free_bundle(envelope.bundle)
    envelope.data, envelope.bundle, envelope.owns_data = NULL, NULL, False
