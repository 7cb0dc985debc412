"""Serves a peer's reads and writes of windows, without Python.

A read is answered by an ordinary send, and a write taken by an ordinary receive, so both have every
path. Only the owner, or a put that it can revoke, ever writes to a window.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcmp
from cython.cimports.pinwire._memory import rows, storages
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.rows import Choice
from cython.cimports.pinwire._protocol import match, match_queue, send, wire
from cython.cimports.pinwire._protocol.channel import (
    CLOSED_HERE,
    DEVICE_FAILED,
    FINISHED,
    MALFORMED,
    MOST_JOBS,
    NO_MEMORY,
    OK,
    PEER_CLOSED,
    POSTED,
    REVOKED,
    WAITING,
    Channel,
    Envelope,
    Op,
    begin,
    break_off,
    free_envelope,
    hold_slot,
    meta_of,
    slot_holder,
    table_size,
)
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.rma import (
    NOT_OPEN,
    NOT_SERVED,
    READ_BY_OFFER,
    SERVED,
    WRITE,
    Ask,
    Exposed,
    Job,
    Pools,
)
from cython.cimports.pinwire._protocol.rndv import rdma_read, source_map
from cython.cimports.pinwire._protocol.rndv.source_map import Sources
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.buffer import Buffer, extend, free_buffer


def serve(channel: Channel) -> cython.void:
    reap(channel)
    anything = Selector(Tag(0, 0), Tag(0, 0))
    while channel.job_count < MOST_JOBS and not (
        channel.closing or channel.error or channel.trouble
    ):
        envelope = match.find_message(channel, wire.WINDOWS, address(anything))
        if envelope == NULL:
            return
        match.unqueue(channel, envelope)
        start(channel, envelope)
        channel.behind = True


def start(channel: Channel, envelope: pointer[Envelope]) -> cython.void:
    choice = cython.declare(Choice)
    job = cast(pointer[Job], calloc(1, sizeof(Job)))
    status: cython.int = -1 if job == NULL else look_up(channel, job, envelope, address(choice))
    nbytes: int64_t = 0
    if status == SERVED:
        arrays = job.window.arrays
        nbytes = rows.select(arrays.pools, arrays.count, address(choice), address(job.pieces))
        status = NOT_SERVED if nbytes < 0 else SERVED
    ask = cast(pointer[Ask], meta_of(envelope))
    writes: bint = status >= 0 and ask.verb == WRITE
    if writes and status == SERVED and cast(uint64_t, nbytes) != envelope.nbytes:
        status = -1
    if job == NULL:
        break_off(channel, NO_MEMORY, b"the record of a request")
    else:
        channel.jobs[channel.job_count] = job
        channel.job_count += 1
        if status < 0:
            break_off(channel, MALFORMED, b"a request outside its window")
    if status < 0 or (writes and status != SERVED):
        match.discard(
            channel, envelope, link.REFUSED_DEVICE if status == NOT_SERVED else link.REFUSED_KEY
        )
        free_envelope(envelope)
    elif writes:
        op = address(job.op)
        op.space, op.place, op.context = wire.WINDOWS, place, job
        op.on_device = op.bounced = job.window.arrays.on_device
        op.reach = job.window.arrays.target
        op.selector.mask = op.selector.tag = Tag(0, 0)
        begin(channel, op, POSTED)
        job.request, envelope.claimed = envelope, True
        match.receive_claimed(channel, op, envelope)
    else:
        match.discard(channel, envelope, link.TAKEN)
        job.request, job.op.sync = envelope, ask.verb == READ_BY_OFFER
        answer(channel, job, status, address(choice), nbytes)


def look_up(
    channel: Channel, job: pointer[Job], envelope: pointer[Envelope], choice: pointer[Choice]
) -> cython.int:
    """Returns SERVED, NOT_OPEN, or -1 for a request that no honest peer makes."""
    size = table_size(envelope)
    ask = cast(pointer[Ask], meta_of(envelope))
    if (
        size < sizeof(Ask)
        or size % 8
        or ask.verb > WRITE
        or (ask.verb == WRITE and not envelope.offered)
    ):
        return -1
    choice[0] = Choice(NULL, ask.start, ask.step, ask.count)
    if ask.listed:
        choice.index, choice.count = cast(pointer[int64_t], ask + 1), (size - sizeof(Ask)) // 8
    window = cast(pointer[Exposed], slot_holder(address(channel.windows), ask.window))
    if window == NULL or memcmp(window.secret, ask.secret, 16):
        return NOT_OPEN
    if storages.have_moved(address(window.storages)):
        return NOT_OPEN
    if (ask.verb == WRITE and not window.writable) or not rows.is_within(
        choice, window.arrays.rows
    ):
        return -1
    job.window = window
    return SERVED


def place(op: pointer[Op], envelope: pointer[Envelope], most_kept: uint64_t) -> cython.int:
    layout.start(
        address(op.cursor), cast(pointer[Piece], cast(pointer[Job], op.context).pieces.data)
    )
    return OK


def answer(
    channel: Channel, job: pointer[Job], status: cython.int, choice: pointer[Choice], size: int64_t
) -> cython.void:
    op, meta = address(job.op), address(job.meta)
    meta.size = 0
    if extend(meta, 8) == NULL:
        break_off(channel, NO_MEMORY, b"an answer of 8 bytes")
        return
    op.space, op.node.tag = wire.ANSWERS, job.request.node.tag
    pieces = cast(pointer[Piece], job.pieces.data)
    if status == SERVED and not load(channel, op, meta, job.window.arrays, choice, pieces, size):
        status = NOT_SERVED
    if status != SERVED:
        job.window, op.sync, meta.size = NULL, False, 8
        load(channel, op, meta, NULL, NULL, NULL, 0)
    cast(pointer[int64_t], meta.data)[0] = status
    begin(channel, op, WAITING)
    match_queue.append(address(channel.outbox), address(op.node))
    channel.behind = True


def load(
    channel: Channel,
    op: pointer[Op],
    meta: pointer[Buffer],
    arrays: pointer[Pools],
    choice: pointer[Choice],
    pieces: pointer[Piece],
    nbytes: uint64_t,
) -> bint:
    """Makes a send of chosen rows, after the table that is in `meta`. False without memory."""
    start_size = meta.size
    op.is_offer, op.nbytes = False, nbytes
    op.written = op.viewed = op.lent_count = op.lent_written = 0
    op.on_device = op.bounced = nbytes != 0 and arrays.on_device
    layout.start(address(op.cursor), pieces)
    if channel.link.is_local and (op.on_device or nbytes > channel.eager_limit):
        length: uint64_t = 0 if choice.index == NULL else choice.count
        sources = Sources(
            arrays.records,
            arrays.record_count,
            arrays.spans,
            not op.on_device,
            choice.index,
            length,
            0,
        )
        if not source_map.write(meta, pieces, arrays.count, address(sources)):
            return False
        if arrays.spans != NULL:
            op.lent, op.lent_count = arrays.spans, arrays.count
    elif nbytes > channel.eager_limit and arrays.shown != NULL:  # noqa: SIM102
        if rdma_read.pays(channel, pieces, nbytes):
            rdma_read.write_chart(meta, pieces, nbytes, arrays.shown)
    op.meta, op.meta_size, op.chart_size = meta.data, meta.size, meta.size - start_size
    return True


def reap(channel: Channel) -> cython.void:
    ended: bint = channel.closing or channel.error
    number: cython.int = channel.job_count
    while number:
        number -= 1
        job = cast(pointer[Job], channel.jobs[number])
        op = address(job.op)
        if op.state != FINISHED:
            continue
        # A reader whose answer was withdrawn would wait for ever, so it gets another.
        withdrawn: bint = op.error == REVOKED or op.error == DEVICE_FAILED
        if withdrawn and op.space == wire.ANSWERS and job.window != NULL and not ended:
            answer(channel, job, NOT_OPEN if op.error == REVOKED else NOT_SERVED, NULL, 0)
            continue
        if job.request != NULL:
            match.discard(channel, job.request, link.REFUSED_KEY)
            free_envelope(job.request)
        free_buffer(address(job.pieces))
        free_buffer(address(job.meta))
        free(job)
        channel.job_count -= 1
        channel.jobs[number] = channel.jobs[channel.job_count]


def withdraw(channel: Channel, job: pointer[Job], error: cython.int) -> cython.void:
    if job.op.state >= POSTED:
        match.end_receive(channel, address(job.op), error)
    elif job.op.state != FINISHED:
        send.end_send(channel, address(job.op), error)


def revoke(channel: Channel, slot: uint32_t) -> cython.void:
    """When it returns nothing writes to the window, and nothing that is read from it counts."""
    window = slot_holder(address(channel.windows), slot)
    if window == NULL:
        return
    hold_slot(address(channel.windows), slot, NULL)
    for number in range(channel.job_count):
        if cast(pointer[Job], channel.jobs[number]).window == window:
            withdraw(channel, cast(pointer[Job], channel.jobs[number]), REVOKED)
    reap(channel)


def end_reads(channel: Channel) -> cython.void:
    """Fails this side's unanswered reads: a peer that is closing serves no more."""
    reads = address(channel.matchers[wire.ANSWERS].exact_receives.nodes)
    while reads.first != NULL:
        match.end_receive(channel, cast(pointer[Op], reads.first), PEER_CLOSED)


def end(channel: Channel) -> cython.void:
    """For a channel that is closing or has ended."""
    for number in range(channel.job_count):
        withdraw(channel, cast(pointer[Job], channel.jobs[number]), CLOSED_HERE)
    reap(channel)
    free_buffer(address(channel.windows))
