"""Keeps an eventfd readable for exactly as long as a receive of any tag would not wait.

A frame in the lane may be a call, or a part of a message. So the progress thread reads every frame
of such a channel, and the eventfd follows the queue.
"""

import cython
from cython import NULL, address, bint, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux.syscalls import eventfd_write
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.posix.unistd import read


def update(channel: Channel) -> cython.void:
    has_message: bint = channel.receiving.matchers[wire.USER].messages.nodes.first != NULL
    is_ready: bint = has_message or channel.error != 0 or channel.closing != 0
    count: uint64_t = 0
    if is_ready and not channel.ready.is_readable:
        eventfd_write(channel.ready.fd, 1)
    elif channel.ready.is_readable and not is_ready:
        read(channel.ready.fd, address(count), sizeof(count))
    channel.ready.is_readable = is_ready


def watch(channel: Channel) -> cython.void:
    """Has the next frame on a local link signal `event_fd`, which the progress thread waits for."""
    if not (channel.ready.is_watched or channel.remote or channel.error):
        channel.ready.is_watched = True
        channel.link.watch()
        channel.has_work |= channel.link.poll()
