"""Allocates device memory for a receive that no caller is waiting for.

Allocating needs Python, and the progress thread never waits for the GIL. So it starts a short-lived
thread that takes the GIL and allocates.
"""

import cython
from cython import NULL, cast, p_void
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._protocol import cancel
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.op import NO_MEMORY, Op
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
            channel, cast(cython.pointer[Op], channel.devices.needs_memory.first), NO_MEMORY
        )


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
