"""Passes a message's descriptors, with a DESCRIPTOR frame for each.

The frames precede their message. Its envelope then owns the descriptors, and closes them if the
message is dropped.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import cancel, wire
from cython.cimports.pinwire._protocol.channel import Channel, fail
from cython.cimports.pinwire._protocol.op import MALFORMED, NO_FILES, NO_MAPPING, Op
from cython.cimports.pinwire._protocol.wire import Label
from cython.cimports.pinwire._transport.link import MESSAGES


def write(channel: Channel, op: pointer[Op]) -> bint:
    """Writes the frames. Returns False until all are written."""
    while op.send.descriptors_written < op.send.descriptor_count:
        label = cast(pointer[Label], channel.link.reserve(MESSAGES, sizeof(Label)))
        fd = op.send.descriptors[op.send.descriptors_written]
        if label == NULL or not channel.link.pass_descriptor(fd):
            return False
        label.kind = wire.DESCRIPTOR
        channel.link.commit(MESSAGES, sizeof(Label))
        op.send.descriptors_written += 1
    return True


def on_frame(channel: Channel) -> bint:
    """Returns False if the frame must stay in the lane."""
    fd: cython.int = -errno.EPROTO
    if channel.receiving.arriving == NULL:
        fd = channel.link.next_descriptor()
    if fd >= 0 and imported.add_descriptor(address(channel.receiving.bundle), fd):
        channel.link.take_descriptor()
        return True
    if fd == -errno.EPROTO:
        fail(channel, MALFORMED, b"a frame for a descriptor that it did not pass")
    else:
        cancel.end_posted(channel, NO_FILES if fd == -errno.EMFILE else NO_MAPPING)
    return False
