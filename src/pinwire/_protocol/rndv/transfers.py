"""Keeps a channel's inbound transfers. Matching and cancellation reach rendezvous through this."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import match_queue, wire
from cython.cimports.pinwire._protocol.channel import Channel, begin, finish
from cython.cimports.pinwire._protocol.op import MATCHED, OK, TRANSFERRING, Op, reset
from cython.cimports.pinwire._protocol.rndv.method import Method, RndvTransfer, methods
from cython.cimports.pinwire._protocol.rndv.transfers import is_salvage, newest, of
from cython.cimports.pinwire._protocol.wire import space_has
from cython.cimports.pinwire._util.buffer import empty_buffer, free_buffer
from cython.cimports.pinwire._util.debug import check


def enqueue(channel: Channel, op: pointer[Op]) -> cython.void:
    """Queues a receive that is bound to a message until its transfer can start."""
    op.state = MATCHED
    match_queue.append(address(channel.receiving.matched), address(op.node))
    channel.receiving.may_start = channel.has_work = True


def create(channel: Channel, op: pointer[Op]) -> pointer[RndvTransfer]:
    """Takes a receive out of `matched` and gives it a transfer. NULL if memory runs out."""
    check(op.state == MATCHED and op.recv.envelope.transfer == NULL, "a message has one transfer")
    transfer = cast(pointer[RndvTransfer], channel.receiving.spare_transfer)
    channel.receiving.spare_transfer = NULL
    if transfer == NULL:
        transfer = cast(pointer[RndvTransfer], calloc(1, sizeof(RndvTransfer)))
        if transfer == NULL:
            return NULL
    match_queue.remove(address(channel.receiving.matched), address(op.node))
    op.state, op.recv.envelope.transfer = TRANSFERRING, transfer
    transfer.op, transfer.envelope, transfer.method = op, op.recv.envelope, wire.LOCAL_COPY
    transfer.fallback = transfer.attempt = transfer.moved = transfer.began = 0
    transfer.streaming = transfer.is_committed = False
    transfer.next, channel.receiving.transfers = newest(channel), transfer
    return transfer


def find(channel: Channel, attempt: uint32_t) -> pointer[RndvTransfer]:
    """The transfer whose latest attempt this is, or NULL."""
    transfer = newest(channel) if attempt else NULL
    while transfer != NULL and transfer.attempt != attempt:
        transfer = transfer.next
    return transfer


def stop(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
    """Ends and frees a transfer, whole or not. Afterwards nothing lands in its target."""
    if transfer.op.on_device:
        channel.inbound.finish()
    cast(Method, methods[transfer.method]).abort(channel, transfer)
    check(channel.receiving.granted != transfer, "a method gives up its grant")
    link = cast(pointer[pointer[RndvTransfer]], address(channel.receiving.transfers))
    while link[0] != transfer:
        link = address(link[0].next)
    link[0], transfer.envelope.transfer = transfer.next, NULL
    if is_salvage(transfer):
        finish(channel, transfer.op, OK)
    channel.receiving.may_start = channel.receiving.matched.first != NULL
    channel.has_work |= channel.receiving.may_start or channel.receiving.transfers != NULL
    if channel.receiving.spare_transfer == NULL:
        empty_buffer(address(transfer.remote_pieces))
        channel.receiving.spare_transfer = transfer
    else:
        free_buffer(address(transfer.remote_pieces))
        free(transfer)


def must_go_on(channel: Channel, op: pointer[Op]) -> bint:
    """Whether withdrawing this receive would lose a message that somebody may still want."""
    transfer = of(op)
    if transfer == NULL or not (transfer.is_committed and op.recv.envelope.at_sender):
        return False
    is_ending: bint = channel.closing or channel.error or channel.pending_error
    return not is_ending and space_has(op.recv.envelope.space, wire.SALVAGED)


def salvage(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
    """Continues a transfer into `envelope.data`, which already holds the bytes that have landed.

    The message goes back to its place meanwhile. A receive that takes it waits for the rest, and
    then copies it.
    """
    op, envelope = address(transfer.salvage), transfer.envelope
    reset(op, wire.USER)
    op.recv.envelope, op.nbytes = envelope, envelope.nbytes
    layout.set_flat(address(transfer.salvage_piece), envelope.data, envelope.nbytes)
    layout.start(address(op.cursor), address(transfer.salvage_piece))
    layout.skip(address(op.cursor), transfer.moved)
    begin(channel, op, TRANSFERRING)
    transfer.op = op
    # A receive into device memory may have been waiting for the copier, which is now free.
    channel.receiving.may_start = channel.has_work = True
