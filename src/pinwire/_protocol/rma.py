"""Serves a peer's reads and writes of windows, without Python.

A read is answered by an ordinary send, and a write is taken by an ordinary receive, so both can use
every path. Only the owner, or a put that it can revoke, ever writes to a window.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcmp
from cython.cimports.pinwire._memory import rows, storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.rows import RowSelection
from cython.cimports.pinwire._protocol import cancel, match, match_queue, send, wire
from cython.cimports.pinwire._protocol.channel import (
    MAX_RMA_OPS,
    Channel,
    begin,
    fail,
    free_envelope,
    hold_slot,
    slot_holder,
)
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.op import (
    CLOSED_HERE,
    DEVICE_FAILED,
    FINISHED,
    MALFORMED,
    NO_MEMORY,
    OK,
    PEER_CLOSED,
    POSTED,
    REVOKED,
    WAITING,
    Envelope,
    Op,
    arrays_size,
    header_of,
    is_pending_receive,
    reset,
)
from cython.cimports.pinwire._protocol.rma import (
    NOT_OPEN,
    NOT_SERVED,
    READ_BY_RNDV,
    SERVED,
    WRITE,
    Exposed,
    RmaOp,
    RmaRequest,
    WindowArrays,
)
from cython.cimports.pinwire._protocol.rndv import rdma_read, source_map
from cython.cimports.pinwire._protocol.rndv.source_map import Sources
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import Buffer, extend, free_buffer


def serve(channel: Channel) -> cython.void:
    reap(channel)
    anything = Selector(Tag(0, 0), Tag(0, 0))
    while channel.rma.rma_op_count < MAX_RMA_OPS and not (
        channel.closing or channel.error or channel.pending_error
    ):
        envelope = match.find_message(channel, wire.WINDOWS, address(anything))
        if envelope == NULL:
            return
        match.unqueue(channel, envelope)
        start(channel, envelope)
        channel.has_work = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    selection = cython.declare(RowSelection)
    rma_op = cast(pointer[RmaOp], calloc(1, sizeof(RmaOp)))
    status: cython.int = (
        -1 if rma_op == NULL else look_up(channel, rma_op, envelope, address(selection))
    )
    nbytes: int64_t = 0
    if status == SERVED:
        arrays = rma_op.window.arrays
        nbytes = rows.select(arrays.pools, arrays.count, address(selection), address(rma_op.pieces))
        status = NOT_SERVED if nbytes < 0 else SERVED
    request_header = cast(pointer[RmaRequest], header_of(envelope))
    writes: bint = status >= 0 and request_header.verb == WRITE
    if writes and status == SERVED and cast(uint64_t, nbytes) != envelope.nbytes:
        status = -1
    if rma_op == NULL:
        fail(channel, NO_MEMORY, b"the record of a request")
    else:
        channel.rma.rma_ops[channel.rma.rma_op_count] = rma_op
        channel.rma.rma_op_count += 1
        if status < 0:
            fail(channel, MALFORMED, b"a request outside its window")
    if status < 0 or (writes and status != SERVED):
        match.discard(
            channel, envelope, link.REFUSED_DEVICE if status == NOT_SERVED else link.REFUSED_KEY
        )
        free_envelope(envelope)
    elif writes:
        op = address(rma_op.op)
        reset(op, wire.WINDOWS)
        op.recv.place, op.recv.context = place, rma_op
        op.on_device = op.bounced = rma_op.window.arrays.on_device
        op.recv.mr_table = rma_op.window.arrays.target
        op.recv.selector.mask = op.recv.selector.tag = Tag(0, 0)
        begin(channel, op, POSTED)
        rma_op.request, envelope.claimed = envelope, True
        match.receive_claimed(channel, op, envelope)
    else:
        match.discard(channel, envelope, link.TAKEN)
        rma_op.request = envelope
        answer(channel, rma_op, status, address(selection), nbytes)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def look_up(
    channel: Channel,
    rma_op: pointer[RmaOp],
    envelope: pointer[Envelope],
    selection: pointer[RowSelection],
) -> cython.int:
    """Returns SERVED, NOT_OPEN, or -1 for a request that no honest peer makes."""
    size = arrays_size(envelope)
    request_header = cast(pointer[RmaRequest], header_of(envelope))
    if (
        size < sizeof(RmaRequest)
        or size % 8
        or request_header.verb > WRITE
        or (request_header.verb == WRITE and not envelope.at_sender)
    ):
        return -1
    selection[0] = RowSelection(
        NULL, request_header.start, request_header.step, request_header.count
    )
    if request_header.listed:
        selection.index, selection.count = (
            cast(pointer[int64_t], request_header + 1),
            (size - sizeof(RmaRequest)) // 8,
        )
    window = cast(
        pointer[Exposed], slot_holder(address(channel.rma.windows), request_header.window)
    )
    if window == NULL or memcmp(window.secret, request_header.secret, 16):
        return NOT_OPEN
    if storages.have_moved(address(window.storages)):
        return NOT_OPEN
    if (request_header.verb == WRITE and not window.writable) or not rows.is_within(
        selection, window.arrays.rows
    ):
        return -1
    rma_op.window = window
    return SERVED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    layout.start(
        address(op.cursor), cast(pointer[Piece], cast(pointer[RmaOp], op.recv.context).pieces.data)
    )
    return OK


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def answer(
    channel: Channel,
    rma_op: pointer[RmaOp],
    status: cython.int,
    selection: pointer[RowSelection],
    size: int64_t,
) -> cython.void:
    op, header = address(rma_op.op), address(rma_op.header)
    header.size = 0
    if extend(header, 8) == NULL:
        fail(channel, NO_MEMORY, b"an answer of 8 bytes")
        return
    reset(op, wire.ANSWERS)
    op.node.tag = rma_op.request.node.tag
    op.send.sync = cast(pointer[RmaRequest], header_of(rma_op.request)).verb == READ_BY_RNDV
    pieces = cast(pointer[Piece], rma_op.pieces.data)
    if status == SERVED and not load(
        channel, op, header, rma_op.window.arrays, selection, pieces, size
    ):
        status = NOT_SERVED
    if status != SERVED:
        reset(op, wire.ANSWERS)
        rma_op.window, header.size = NULL, 8
        load(channel, op, header, NULL, NULL, NULL, 0)
    cast(pointer[int64_t], header.data)[0] = status
    begin(channel, op, WAITING)
    match_queue.append(address(channel.sending.outbox), address(op.node))
    channel.has_work = True


def load(
    channel: Channel,
    op: pointer[Op],
    header: pointer[Buffer],
    arrays: pointer[WindowArrays],
    selection: pointer[RowSelection],
    pieces: pointer[Piece],
    nbytes: uint64_t,
) -> bint:
    """Sets up a send of the selected rows, and appends any source map to `header`.

    Returns False if memory runs out.
    """
    start_size = header.size
    op.nbytes = nbytes
    op.on_device = op.bounced = nbytes != 0 and arrays.on_device
    layout.start(address(op.cursor), pieces)
    if channel.link.is_local and (op.on_device or nbytes > channel.settings.eager_limit):
        length: uint64_t = 0 if selection.index == NULL else selection.count
        sources = Sources(
            arrays.records,
            arrays.record_count,
            arrays.spans,
            not op.on_device,
            selection.index,
            length,
            0,
        )
        if not source_map.write(header, pieces, arrays.count, address(sources)):
            return False
        if arrays.spans != NULL:
            op.send.lent, op.send.lent_count = arrays.spans, arrays.count
    elif nbytes > channel.settings.eager_limit and arrays.remote_mrs != NULL:  # noqa: SIM102
        if rdma_read.pays(channel, pieces, nbytes):
            rdma_read.write_source_map(header, pieces, nbytes, arrays.remote_mrs)
    op.send.header, op.send.header_size, op.send.map_size = (
        header.data,
        header.size,
        header.size - start_size,
    )
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reap(channel: Channel) -> cython.void:
    ended: bint = channel.closing or channel.error
    number: cython.int = channel.rma.rma_op_count
    while number:
        number -= 1
        rma_op = cast(pointer[RmaOp], channel.rma.rma_ops[number])
        op = address(rma_op.op)
        if op.state != FINISHED:
            continue
        # A reader whose answer was withdrawn would wait for ever, so it gets another.
        withdrawn: bint = op.error == REVOKED or op.error == DEVICE_FAILED
        if withdrawn and op.space == wire.ANSWERS and rma_op.window != NULL and not ended:
            answer(channel, rma_op, NOT_OPEN if op.error == REVOKED else NOT_SERVED, NULL, 0)
            continue
        if rma_op.request != NULL:
            match.discard(channel, rma_op.request, link.REFUSED_KEY)
            free_envelope(rma_op.request)
        free_buffer(address(rma_op.pieces))
        free_buffer(address(rma_op.header))
        free(rma_op)
        channel.rma.rma_op_count -= 1
        channel.rma.rma_ops[number] = channel.rma.rma_ops[channel.rma.rma_op_count]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def withdraw(channel: Channel, rma_op: pointer[RmaOp], error: cython.int) -> cython.void:
    if is_pending_receive(address(rma_op.op)):
        cancel.end_receive(channel, address(rma_op.op), error)
    elif rma_op.op.state != FINISHED:
        send.end_send(channel, address(rma_op.op), error)


def revoke(channel: Channel, slot: uint32_t) -> cython.void:
    """Closes a window. Afterwards nothing writes to it, and reads in progress are withdrawn."""
    window = slot_holder(address(channel.rma.windows), slot)
    if window == NULL:
        return
    hold_slot(address(channel.rma.windows), slot, NULL)
    for number in range(channel.rma.rma_op_count):
        if cast(pointer[RmaOp], channel.rma.rma_ops[number]).window == window:
            withdraw(channel, cast(pointer[RmaOp], channel.rma.rma_ops[number]), REVOKED)
    reap(channel)


def fail_reads(channel: Channel) -> cython.void:
    """Fails this side's unanswered reads: a peer that is closing serves no more."""
    reads = address(channel.receiving.matchers[wire.ANSWERS].exact_receives.nodes)
    while reads.first != NULL:
        cancel.end_receive(channel, cast(pointer[Op], reads.first), PEER_CLOSED)


def end(channel: Channel) -> cython.void:
    """Withdraws all window operations, when the channel is closing or has ended."""
    for number in range(channel.rma.rma_op_count):
        withdraw(channel, cast(pointer[RmaOp], channel.rma.rma_ops[number]), CLOSED_HERE)
    reap(channel)
    free_buffer(address(channel.rma.windows))
