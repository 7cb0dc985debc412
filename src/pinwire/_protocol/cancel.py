"""Takes the rest of a remote message whose receive was withdrawn.

The sender may have finished already, so the transfer cannot start again. It goes on into the
envelope's own memory, while the message is back in its place. A receive that takes the message
meanwhile waits its turn, and then copies.
"""

import cython
from cython import NULL, address, pointer
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import credit
from cython.cimports.pinwire._protocol.channel import MATCHED, OK, Channel, Envelope, begin, finish


def start(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    """Takes over the transfer in hand. What has landed so far is in `envelope.data`."""
    op = address(channel.salvage)
    if envelope.next_held != NULL:
        credit.unhold(channel, envelope)
    op.envelope, op.nbytes = envelope, envelope.nbytes
    layout.set_flat(address(channel.salvage_piece), envelope.data, envelope.nbytes)
    layout.start(address(op.cursor), address(channel.salvage_piece))
    layout.skip(address(op.cursor), channel.transfer.moved)
    begin(channel, op, MATCHED)
    channel.transfer.op = op


def end(channel: Channel) -> cython.void:
    """The message is whole, or will never be received."""
    op = address(channel.salvage)
    if op.envelope != NULL:
        op.envelope, channel.transfer.op = NULL, NULL
        channel.has_work |= channel.transfers.first != NULL
        finish(channel, op, OK)
