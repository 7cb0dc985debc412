"""Allocates device memory for a receive that no caller is waiting for.

Allocating needs Python, and the progress thread never waits for the GIL. So it starts a short-lived
thread that takes the GIL and allocates.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import lock
from cython.cimports.pinwire._protocol import cancel, match
from cython.cimports.pinwire._protocol.channel import Channel, unlock_channel
from cython.cimports.pinwire._protocol.op import DEVICE_FAILED, NO_MEMORY, Op
from cython.cimports.pinwire._protocol.progress import engine
from cython.cimports.pinwire._protocol.progress.allocator import Py_IsInitialized

# Channels are looked up by address, since one may be gone by the time the thread has the GIL.
channels = cython.declare(dict, {})


def register(channel: Channel) -> cython.int:
    channels[id(channel)] = channel
    return 0


def unregister(channel: Channel) -> cython.int:
    channels.pop(id(channel), None)
    return 0


def registered() -> list:
    return list(channels.values())


def start_for(channel: Channel) -> cython.void:
    channel.devices.allocating = not syscalls.start_thread(
        run, cast(p_void, channel), b"pinwire-alloc"
    )
    while not channel.devices.allocating and channel.devices.needs_memory.first != NULL:
        cancel.end_receive(
            channel, cast(pointer[Op], channel.devices.needs_memory.first), NO_MEMORY
        )


def look(channel: Channel) -> pointer[Op]:
    """Returns the oldest receive that needs device memory, or NULL.

    With a receive the lock is still held, and the caller must call `leave` or `resume`.
    """
    lock(address(channel.mutex))
    op = cast(pointer[Op], channel.devices.needs_memory.first)
    if op == NULL:
        unlock_channel(channel)
    return op


def look_again(channel: Channel, posted_as: uint64_t, message_order: uint64_t) -> bint:
    """Like `look`, for the receive and the message with these orders. Either may have gone."""
    op = look(channel)
    if op != NULL and op.node.order == posted_as and op.recv.envelope.node.order == message_order:
        return True
    if op != NULL:
        unlock_channel(channel)
    return False


def leave(channel: Channel) -> cython.void:
    unlock_channel(channel)


def resume(channel: Channel, op: pointer[Op], has_memory: bint) -> cython.void:
    if has_memory:
        match.resume(channel, op)
    else:
        cancel.end_receive(channel, op, DEVICE_FAILED)
    unlock_channel(channel)


def end_allocating(channel: Channel) -> cython.void:
    """Lets another thread allocate for the channel. Takes the lock itself."""
    lock(address(channel.mutex))
    channel.devices.allocating = False
    engine.flush(channel)
    engine.leave_to_async(channel)
    unlock_channel(channel)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(channel: p_void) -> p_void:
    if Py_IsInitialized():
        with cython.gil:
            found: Channel = channels.get(cast(cython.size_t, channel))
            if found is not None:
                found.allocate_device()
            found = None
    return NULL
