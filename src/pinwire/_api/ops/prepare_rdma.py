"""Registers an operation's memory with a link that reads directly. None means that it is copied."""

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._codec.packed import Parcel
from cython.cimports.pinwire._memory import rows
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol.channel import Channel, Op
from cython.cimports.pinwire._protocol.rma import Pools
from cython.cimports.pinwire._protocol.rndv import rdma_read
from cython.cimports.pinwire._transport.mr_set import Holding
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer


def for_send(channel: Channel, op: pointer[Op], parcel: Parcel) -> Holding:
    """Also adds the chart to the message's table."""
    if op.nbytes <= channel.eager_limit:
        return None
    pieces = op.cursor.first
    holding = for_source(channel, pieces, parcel.pieces.size // sizeof(Piece))
    if holding is not None:
        rdma_read.write_chart(address(parcel.meta), pieces, op.nbytes, address(holding.reach))
        op.chart_size = parcel.meta.size - op.meta_size
        op.meta, op.meta_size = parcel.meta.data, parcel.meta.size
    return holding


def for_source(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> Holding:
    return channel.link.hold(pieces, count, True) if is_large(channel, pieces, count) else None


def for_target(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> Holding:
    needed: bint = channel.link.needs_target
    for index in range(count):
        needed |= pieces[index].device != 0
    if not (needed and is_large(channel, pieces, count)):
        return None
    return channel.link.hold(pieces, count, False)


def for_window(channel: Channel, pools: pointer[Pools], shown: bint) -> Holding:
    """For all the rows, whichever are chosen later. An array with gaps is not shown."""
    memory = Buffer(cython.NULL, 0, 0)
    spans = cast(pointer[Piece], extend_or_raise(address(memory), pools.count * sizeof(Piece)))
    try:
        for number in range(pools.count):
            pool: pointer[Piece] = pools.pools + number
            rows.span_of(pool, spans + number)
            spans[number].device = pool.device
            if shown and spans[number].nbytes > pool.nbytes * pools.rows:
                return None
        if shown:
            return for_source(channel, spans, pools.count)
        return for_target(channel, spans, pools.count)
    finally:
        free_buffer(address(memory))


def is_large(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> bint:
    nbytes: uint64_t = 0
    for index in range(count):
        nbytes += pieces[index].nbytes
    return nbytes > channel.eager_limit and rdma_read.pays(channel, pieces, nbytes)
