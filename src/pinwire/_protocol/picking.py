"""Starts each matched receive in turn, and picks the way in which its payload will move."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import (
    charts,
    frames,
    reading,
    routes,
    state,
    transfers,
    ways,
)
from cython.cimports.pinwire._protocol.state import Channel, Op
from cython.cimports.pinwire._protocol.transfers import COPY
from cython.cimports.pinwire._protocol.ways import LEAST_PAST_CACHE


def start_transfers(channel: Channel) -> cython.void:
    while channel.transfer.op == NULL and channel.transfers.first != NULL:
        start(channel, cast(pointer[Op], channel.transfers.first))


def start(channel: Channel, op: pointer[Op]) -> cython.void:
    transfer, envelope = address(channel.transfer), op.envelope
    transfer.op, transfer.way, transfer.moved, transfer.began = op, COPY, 0, 0
    transfer.end, transfer.chart.pieces = op.nbytes, NULL
    if op.refusal or (op.nbytes == 0 and not channel.remote):
        transfers.conclude(channel, op.refusal)
        return
    if not envelope.offered:
        return
    if channel.remote:
        if not reading.begin(channel):
            transfers.clear(channel, frames.STREAM, 0)
        return
    if envelope.bundle != NULL and envelope.bundle.is_unmapped:
        state.count_fallback(channel, frames.MAPPING_FAILED, True)
        transfers.clear(channel, frames.STREAM, 0)
        return
    runs = envelope.runs
    if envelope.flags & frames.CHARTED:
        if not read_chart(channel):
            return
        reach = transfer.chart.reach
        runs = layout.count_runs(transfer.chart.pieces, op.nbytes) if reach == charts.PRIVATE else 0
        if reach == charts.LOANED and suits_split(channel):
            transfers.clear(channel, frames.MAPPED_SPLIT, 0)
            return
        downloads: bint = reach > charts.LOANED and routes.may_download(channel)
        op.on_device |= downloads
        if reach == charts.LOANED or (reach > charts.LOANED and op.on_device):
            transfers.clear(channel, frames.MAPPED, 0)
            if reach != charts.LOANED:
                routes.begin(channel, downloads)
            return
    elif envelope.flags & frames.LENT:
        layout.start(address(transfer.remote), imported.pieces_of(envelope.bundle))
        transfers.clear(channel, frames.MAPPED, 0)
        return
    pick_for_private(channel, runs)


def pick_for_private(channel: Channel, runs: uint64_t) -> cython.void:
    """For a payload that cannot be mapped. CMA could reach it in so many `runs`, unless 0."""
    op = channel.transfer.op
    flags = op.envelope.flags
    cma = frames.CMA_OFF if op.on_device else wanted_cma(channel, flags)
    reason = channel.cma_obstacle
    if cma != frames.CMA_OFF and not reason:
        most_runs: uint64_t = max(op.nbytes // frames.SHORTEST_RUN, 1)
        if not 0 < runs <= most_runs or layout.count_runs(op.cursor.first, op.nbytes) > most_runs:
            reason = frames.CMA_SCATTERED
    if flags & frames.SMALL or op.bounced:
        transfers.clear(channel, frames.STREAM, 0)
    elif cma == frames.CMA_AUTO or cma == frames.CMA_OFF:
        channel.transfer.began = now()
        may_get: bint = cma == frames.CMA_AUTO and not reason
        may_split: bint = may_get and not channel.cannot_split
        way = ways.choose(address(channel.ways), op.nbytes, may_get, may_split)
        transfers.clear(channel, way, 0)
    elif reason:
        transfers.fall_back(channel, reason)
    else:
        transfers.clear(channel, frames.GET if cma == frames.CMA_GET else frames.PUT, 0)


def suits_split(channel: Channel) -> bint:
    """One core cannot fill the memory's bandwidth, so the sender puts some of a large window."""
    op = channel.transfer.op
    if op.on_device or op.nbytes < LEAST_PAST_CACHE or channel.cannot_split or channel.cma_obstacle:
        return False
    if wanted_cma(channel, op.envelope.flags) != frames.CMA_AUTO:
        return False
    most_runs = op.nbytes // frames.SHORTEST_RUN
    theirs = layout.count_runs(channel.transfer.chart.pieces, op.nbytes)
    return max(theirs, layout.count_runs(op.cursor.first, op.nbytes)) <= most_runs


def read_chart(channel: Channel) -> bint:
    transfer = address(channel.transfer)
    envelope = transfer.op.envelope
    data = state.meta_of(envelope) + state.table_size(envelope)
    loans = envelope.bundle if envelope.flags & frames.LENT else NULL
    chart, memory = address(transfer.chart), address(transfer.remote_pieces)
    error = charts.read(chart, data, envelope.address, envelope.nbytes, loans, memory)
    if error == errno.ENOMEM:
        transfers.clear(channel, frames.STREAM, 0)
    elif error:
        transfer.way = frames.STREAM
        state.break_off(channel, state.MALFORMED, b"a chart that makes no sense")
    else:
        layout.start(address(transfer.remote), chart.pieces)
    return not error


def wanted_cma(channel: Channel, flags: cython.int) -> cython.int:
    """Either side may turn it off. Otherwise a side that names a way wins, the receiver first."""
    theirs = flags & frames.CMA_BITS
    if flags & frames.SMALL or theirs == frames.CMA_OFF:
        return frames.CMA_OFF
    return theirs if channel.cma == frames.CMA_AUTO else channel.cma
