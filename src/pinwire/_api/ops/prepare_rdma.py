"""Registers an operation's memory with a link that reads directly. None means that it is copied."""

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._memory import rows
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol.channel import Channel, Op
from cython.cimports.pinwire._protocol.rma import WindowArrays
from cython.cimports.pinwire._protocol.rndv import rdma_read
from cython.cimports.pinwire._transport.mr_set import MrSet
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer


def for_send(channel: Channel, op: pointer[Op], packed: Packed) -> MrSet:
    """Also adds the chart to the message's table."""
    if op.nbytes <= channel.eager_limit:
        return None
    pieces = op.cursor.first
    mrs = for_source(channel, pieces, packed.pieces.size // sizeof(Piece))
    if mrs is not None:
        rdma_read.write_source_map(address(packed.header), pieces, op.nbytes, address(mrs.reach))
        op.map_size = packed.header.size - op.header_size
        op.header, op.header_size = packed.header.data, packed.header.size
    return mrs


def for_source(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> MrSet:
    return channel.link.hold(pieces, count, True) if is_large(channel, pieces, count) else None


def for_target(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> MrSet:
    needed: bint = channel.link.needs_target
    for index in range(count):
        needed |= pieces[index].device != 0
    if not (needed and is_large(channel, pieces, count)):
        return None
    return channel.link.hold(pieces, count, False)


def for_window(channel: Channel, pools: pointer[WindowArrays], shown: bint) -> MrSet:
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


@cython.cfunc
@cython.exceptval(check=False)
def is_large(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> bint:
    nbytes: uint64_t = 0
    for index in range(count):
        nbytes += pieces[index].nbytes
    return nbytes > channel.eager_limit and rdma_read.pays(channel, pieces, nbytes)
