"""Starts each matched receive in turn, and picks the way in which its payload will move."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    MALFORMED,
    Channel,
    Op,
    arrays_size,
    count_fallback,
    fail,
    header_of,
)
from cython.cimports.pinwire._protocol.rndv import (
    device_ipc,
    rdma_read,
    receiver,
    source_map,
    tuner,
)
from cython.cimports.pinwire._protocol.rndv.receiver import COPY
from cython.cimports.pinwire._protocol.rndv.tuner import MIN_NONTEMPORAL


def start_transfers(channel: Channel) -> cython.void:
    while channel.transfer.op == NULL and channel.transfers.first != NULL:
        start(channel, cast(pointer[Op], channel.transfers.first))


def start(channel: Channel, op: pointer[Op]) -> cython.void:
    transfer, envelope = address(channel.transfer), op.envelope
    transfer.op, transfer.method, transfer.moved, transfer.began = op, COPY, 0, 0
    transfer.end, transfer.peer_map.pieces = op.nbytes, NULL
    if op.refusal or (op.nbytes == 0 and not channel.remote):
        receiver.conclude(channel, op.refusal)
        return
    if not envelope.at_sender:
        return
    if channel.remote:
        if not rdma_read.begin(channel):
            receiver.clear(channel, wire.STREAM, 0)
        return
    if envelope.bundle != NULL and envelope.bundle.is_unmapped:
        count_fallback(channel, wire.MAPPING_FAILED, True)
        receiver.clear(channel, wire.STREAM, 0)
        return
    runs = envelope.runs
    if envelope.flags & wire.HAS_SOURCE_MAP:
        if not read_source_map(channel):
            return
        reach = transfer.peer_map.reach
        runs = (
            layout.count_runs(transfer.peer_map.pieces, op.nbytes)
            if reach == source_map.PRIVATE
            else 0
        )
        if reach == source_map.LOANED and suits_split(channel):
            receiver.clear(channel, wire.MAPPED_SPLIT, 0)
            return
        downloads: bint = reach > source_map.LOANED and device_ipc.may_download(channel)
        op.on_device |= downloads
        if reach == source_map.LOANED or (reach > source_map.LOANED and op.on_device):
            receiver.clear(channel, wire.MAPPED, 0)
            if reach != source_map.LOANED:
                device_ipc.begin(channel, downloads)
            return
    elif envelope.flags & wire.LENT:
        layout.start(address(transfer.remote), imported.pieces_of(envelope.bundle))
        receiver.clear(channel, wire.MAPPED, 0)
        return
    pick_for_private(channel, runs)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def pick_for_private(channel: Channel, runs: uint64_t) -> cython.void:
    """For a payload that cannot be mapped. CMA could reach it in so many `runs`, unless 0."""
    op = channel.transfer.op
    flags = op.envelope.flags
    cma = wire.CMA_OFF if op.on_device else wanted_cma(channel, flags)
    reason = channel.cma_obstacle
    if cma != wire.CMA_OFF and not reason:
        max_runs: uint64_t = max(op.nbytes // wire.MIN_RUN, 1)
        if not 0 < runs <= max_runs or layout.count_runs(op.cursor.first, op.nbytes) > max_runs:
            reason = wire.CMA_SCATTERED
    if flags & wire.SMALL or op.bounced:
        receiver.clear(channel, wire.STREAM, 0)
    elif cma == wire.CMA_AUTO or cma == wire.CMA_OFF:
        channel.transfer.began = now()
        may_get: bint = cma == wire.CMA_AUTO and not reason
        may_split: bint = may_get and not channel.cannot_split
        method = tuner.choose(address(channel.tuner), op.nbytes, may_get, may_split)
        receiver.clear(channel, method, 0)
    elif reason:
        receiver.fall_back(channel, reason)
    else:
        receiver.clear(channel, wire.GET if cma == wire.CMA_GET else wire.PUT, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def suits_split(channel: Channel) -> bint:
    """One core cannot fill the memory's bandwidth, so the sender puts some of a large window."""
    op = channel.transfer.op
    if op.on_device or op.nbytes < MIN_NONTEMPORAL or channel.cannot_split or channel.cma_obstacle:
        return False
    if wanted_cma(channel, op.envelope.flags) != wire.CMA_AUTO:
        return False
    max_runs = op.nbytes // wire.MIN_RUN
    theirs = layout.count_runs(channel.transfer.peer_map.pieces, op.nbytes)
    return max(theirs, layout.count_runs(op.cursor.first, op.nbytes)) <= max_runs


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_source_map(channel: Channel) -> bint:
    transfer = address(channel.transfer)
    envelope = transfer.op.envelope
    data = header_of(envelope) + arrays_size(envelope)
    loans = envelope.bundle if envelope.flags & wire.LENT else NULL
    peer_map, memory = address(transfer.peer_map), address(transfer.remote_pieces)
    error = source_map.read(peer_map, data, envelope.address, envelope.nbytes, loans, memory)
    if error == errno.ENOMEM:
        receiver.clear(channel, wire.STREAM, 0)
    elif error:
        transfer.method = wire.STREAM
        fail(channel, MALFORMED, b"a chart that makes no sense")
    else:
        layout.start(address(transfer.remote), peer_map.pieces)
    return not error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wanted_cma(channel: Channel, flags: cython.int) -> cython.int:
    """Either side may turn it off. Otherwise a side that names a way wins, the receiver first."""
    theirs = flags & wire.CMA_BITS
    if flags & wire.SMALL or theirs == wire.CMA_OFF:
        return wire.CMA_OFF
    return theirs if channel.cma == wire.CMA_AUTO else channel.cma
