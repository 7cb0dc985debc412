"""Gets device memory for a receive that nobody waits for.

That takes Python, and the progress thread never waits for the GIL. So a thread is started that
does, and that ends once it has provided.
"""

import cython
from cython import NULL, cast, p_void
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._protocol import match
from cython.cimports.pinwire._protocol.channel import NO_MEMORY, Channel, Op
from cython.cimports.pinwire._protocol.progress.allocator import Py_IsInitialized

# By address, since a channel may be gone by the time that the thread has the GIL.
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
    channel.allocating = not syscalls.start_thread(run, cast(p_void, channel), b"pinwire-alloc")
    while not channel.allocating and channel.needs_memory.first != NULL:
        match.end_receive(channel, cast(cython.pointer[Op], channel.needs_memory.first), NO_MEMORY)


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
