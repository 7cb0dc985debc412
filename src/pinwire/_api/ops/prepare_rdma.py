"""Registers an operation's memory for RDMA reads. A result of None means that it is copied."""

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._memory import rows
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.op import Op
from cython.cimports.pinwire._protocol.rma import WindowArrays
from cython.cimports.pinwire._protocol.rndv import rdma_read
from cython.cimports.pinwire._transport.mr_set import MrSet
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer


def for_send(channel: Channel, op: pointer[Op], packed: Packed) -> MrSet:
    """Registers a send's arrays, and appends their source map to the message's header."""
    if op.nbytes <= channel.settings.eager_limit:
        return None
    pieces = op.cursor.first
    mrs = for_source(channel, pieces, packed.pieces.size // sizeof(Piece))
    if mrs is not None:
        rdma_read.write_source_map(address(packed.header), pieces, op.nbytes, address(mrs.reach))
        op.send.map_size = packed.header.size - op.send.header_size
        op.send.header, op.send.header_size = packed.header.data, packed.header.size
    return mrs


def for_source(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> MrSet:
    return channel.link.rdma.hold(pieces, count, True) if is_large(channel, pieces, count) else None


def for_target(channel: Channel, pieces: pointer[Piece], count: cython.size_t) -> MrSet:
    needed: bint = channel.link.rdma is not None and channel.link.rdma.needs_target
    for index in range(count):
        needed |= pieces[index].device != 0
    if not (needed and is_large(channel, pieces, count)):
        return None
    return channel.link.rdma.hold(pieces, count, False)


def for_window(channel: Channel, pools: pointer[WindowArrays], shown: bint) -> MrSet:
    """Registers all the rows, whichever are chosen later.

    `shown` means that the peer may read them, which is refused for an array with gaps.
    """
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
    return nbytes > channel.settings.eager_limit and rdma_read.pays(channel, pieces, nbytes)
