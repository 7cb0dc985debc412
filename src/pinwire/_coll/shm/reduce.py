"""Reductions among the ranks of a host. Every element is combined in the order of the ranks.

A small array takes one round, in which every rank reduces all of it. A large one is cut into a
share for each rank. In each round a rank writes a step of the others' shares to its buffer. In the
next they reduce it, and write the results over it. So each cache line carries data both ways.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._coll import kernels
from cython.cimports.pinwire._coll.call import DONE, Part
from cython.cimports.pinwire._coll.communicator import BY_MAPPING, Communicator, Local, PartCursor
from cython.cimports.pinwire._coll.shm import offers
from cython.cimports.pinwire._coll.shm.offers import READ_STEP, Offer, flat_at
from cython.cimports.pinwire._coll.shm.reduce import BLOCK, MAX_DIRECT, Reduction
from cython.cimports.pinwire._coll.shm.rounds import (
    DECLINED,
    MORE,
    OFFERS,
    box_of,
    buffer_of,
    cell_for,
    inbox,
    outbox,
    synchronize,
)
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.memcpy import copy_cached
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._transport.shm.group_segment import BUFFER_SIZE

# A smaller array is still in its reader's cache when its owner writes the result, which is slow.
MIN_IN_PLACE = cython.declare(uint64_t, 2 << 20)
MAX_STEP = cython.declare(uint64_t, 256 << 10)


def reduce(comm: Communicator, work: pointer[Reduction]) -> cython.int:
    if comm.local_count > 1 and work.nbytes * comm.local_count <= MAX_DIRECT:
        return reduce_directly(comm, work)
    if work.nbytes > MAX_DIRECT:
        comm.release_gil()
    if comm.local_count > 1:
        return reduce_in_shares(comm, work)
    source, target = address(work.source), address(work.target)
    if work.has_target and source.piece.base + source.offset != target.piece.base + target.offset:
        layout.copy_between(target, source, work.nbytes, False)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_directly(comm: Communicator, work: pointer[Reduction]) -> cython.int:
    result = cython.declare(cython.char[MAX_DIRECT])
    size = work.nbytes
    own = flat_at(address(work.source), size)
    layout.copy(address(work.source), outbox(comm, size), size, layout.GATHER)
    comm.counters.bytes_buffered += size
    ending = synchronize(comm, 0)
    if ending or not work.has_target:
        return ending
    wanted: uint64_t = size // comm.local_count if work.scatters else size
    first: uint64_t = wanted * comm.index if work.scatters else 0
    for index in range(comm.local_count):
        comm.sources[index] = inbox(comm, index, size) + first
    if own != NULL:  # the copy may have moved to the cache of a rank that has read it
        comm.sources[comm.index] = own + first
    out = flat_at(address(work.target), wanted)
    if out != NULL:
        combine(comm, work, out, wanted)
    else:
        combine(comm, work, result, wanted)
        layout.copy(address(work.target), result, wanted, layout.SCATTER)
    return DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def combine(
    comm: Communicator, work: pointer[Reduction], out: p_char, size: uint64_t
) -> cython.void:
    kernels.reduce(work.type, work.op, out, comm.sources, comm.local_count, size, work.divisor)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_in_shares(comm: Communicator, work: pointer[Reduction]) -> cython.int:
    count = comm.local_count
    share: uint64_t = work.nbytes // count
    if not work.scatters:
        share = (work.nbytes + 64 * count - 1) // (64 * count) * 64
    cell: uint64_t = min(MAX_STEP, BUFFER_SIZE // count) & ~63
    is_offered: bint = False
    ending = map_sources(comm, work, address(is_offered))
    if is_offered and not (ending or comm.flags & MORE):
        return reduce_in_place(comm, work, share)
    has_offers: bint = is_offered
    source, target = work.source, work.target
    for index in range(count):
        local: pointer[Local] = comm.locals + index
        size: uint64_t = min(share, work.nbytes - min(share * index, work.nbytes))
        local.outgoing.cursor, local.outgoing.left = source, size
        local.incoming.cursor, local.incoming.left = target, size if work.has_target else 0
        layout.skip(address(source), size)
        layout.skip(address(target), local.incoming.left if not work.scatters else 0)
        has_offers |= local.mapped != NULL
    steps: uint64_t = (share + cell - 1) // cell
    # A last round tells the owners of shared arrays that nobody reads them any more. With two ranks
    # it also keeps the other's next call out of the buffer that holds this one's last results.
    rounds: uint64_t = steps + has_offers if work.scatters else steps + 1 + (count == 2)
    for turn in range(rounds + 1):
        if ending:
            return ending
        for index in range(count):
            if index == comm.index:
                continue
            buffer = cell_of(comm, work, comm.index, index, comm.round + 1, cell)
            if turn > 1 and not work.scatters:
                move(address(comm.locals[index].incoming), buffer, cell, layout.SCATTER)
            if not is_offered:
                stream = address(comm.locals[index].outgoing)
                comm.counters.bytes_buffered += move(stream, buffer, cell, layout.GATHER)
        if 0 < turn <= steps:
            reduce_step(comm, work, cell, share * comm.index + cell * (turn - 1))
        if turn < rounds:
            ending = synchronize(comm, 0)
    return offers.confirm(comm) if has_offers else DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_in_place(comm: Communicator, work: pointer[Reduction], share: uint64_t) -> cython.int:
    """With every array mapped, a rank reduces its own share, and then copies the others."""
    own = flat_at(address(work.target), work.nbytes)
    for turn in range(comm.local_count):
        owner = (comm.index + turn) % comm.local_count
        offset: uint64_t = share * owner
        end: uint64_t = min(offset + share, work.nbytes)
        while offset < end:
            size: uint64_t = min(end - offset, cast(uint64_t, READ_STEP))
            if turn == 0:
                for index in range(comm.local_count):
                    comm.sources[index] = (
                        own if index == owner else comm.locals[index].mapped
                    ) + offset
                combine(comm, work, own + offset, size)
            else:
                copy_cached(own + offset, comm.locals[owner].mapped + offset, size)
            offset += size
            ending = comm.poll()
            if ending:
                return ending
        ending = synchronize(comm, 0) if turn == 0 or turn == comm.local_count - 1 else DONE
        if ending:
            return ending
    return offers.confirm(comm)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def cell_of(
    comm: Communicator,
    work: pointer[Reduction],
    writer: cython.int,
    reader: cython.int,
    round: uint32_t,
    cell: uint64_t,
) -> p_char:
    if work.scatters:
        return box_of(comm, writer, round, BUFFER_SIZE) + cell_for(comm, reader, cell)
    return buffer_of(comm, writer, round) + cell_for(comm, reader, cell)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_step(
    comm: Communicator, work: pointer[Reduction], cell: uint64_t, offset: uint64_t
) -> cython.void:
    """Reduces the next step of this rank's share, which lies at `offset` in the whole."""
    spare = cython.declare(cython.char[BLOCK])
    source = address(comm.locals[comm.index].outgoing)
    target = address(comm.locals[comm.index].incoming)
    step: uint64_t = min(source.left, cell)
    done: uint64_t = 0
    while done < step:
        size: uint64_t = min(step - done, cast(uint64_t, BLOCK))
        for index in range(comm.local_count):
            mapped = comm.locals[index].mapped
            buffer = cell_of(comm, work, index, comm.index, comm.round, cell)
            comm.sources[index] = (buffer if mapped == NULL else mapped + offset) + done
        own = flat_at(address(source.cursor), size)
        if own == NULL:
            own = spare
            layout.copy(address(source.cursor), own, size, layout.GATHER)
        else:
            layout.skip(address(source.cursor), size)
        comm.sources[comm.index] = own
        out = flat_at(address(target.cursor), size) if work.has_target else NULL
        if out == NULL:
            out = spare
            combine(comm, work, out, size)
            move(target, out, size, layout.SCATTER)
        else:
            combine(comm, work, out, size)
            layout.skip(address(target.cursor), size)
        for index in range(0 if work.scatters else comm.local_count):
            if index != comm.index and (work.root < 0 or work.root == index):
                copy_cached(
                    cell_of(comm, work, index, comm.index, comm.round, cell) + done, out, size
                )
        done += size
    source.left -= step


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def move(stream: pointer[PartCursor], flat: p_char, most: uint64_t, how: layout.Copy) -> uint64_t:
    size: uint64_t = min(stream.left, most)
    layout.copy(address(stream.cursor), flat, size, how)
    stream.left -= size
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def map_sources(
    comm: Communicator, work: pointer[Reduction], is_offered: pointer[bint]
) -> cython.int:
    """Sets `mapped` for the ranks whose arrays are shared, and `is_offered` if this one's is.

    If all are, and all are reduced in place, it leaves `comm.flags` without MORE.
    """
    for index in range(comm.local_count):
        comm.locals[index].mapped = NULL
    if work.nbytes < MIN_IN_PLACE:
        return DONE
    piece = cython.declare(Piece)
    layout.set_flat(address(piece), flat_at(address(work.source), work.nbytes), work.nbytes)
    part = Part(address(piece), piece.base != NULL, work.nbytes)
    offer = cast(pointer[Offer], outbox(comm, cython.sizeof(Offer)))
    is_offered[0] = offers.make(comm, address(part), BY_MAPPING, offer)
    is_in_place: bint = work.root < 0 and not work.scatters
    is_in_place = is_in_place and piece.base == flat_at(address(work.target), work.nbytes)
    # Here MORE says that this rank needs the buffers for its array or for its result.
    flags: cython.uint = (OFFERS if is_offered[0] else 0) | (
        0 if is_offered[0] and is_in_place else MORE
    )
    ending = synchronize(comm, flags)
    if ending or not comm.flags & OFFERS:
        return ending
    flags = comm.flags & MORE
    for index in range(comm.local_count):
        taken: Offer = cast(pointer[Offer], inbox(comm, index, cython.sizeof(Offer)))[0]
        barrier()
        flags |= MORE if not taken.way else 0
        if index != comm.index and taken.way:
            mapped = offers.find_mapped(comm, index, address(taken), work.nbytes)
            comm.locals[index].mapped = mapped
            flags |= DECLINED if mapped == NULL else 0
    ending = synchronize(comm, flags)
    if comm.flags & DECLINED:
        comm.ways &= ~BY_MAPPING
        is_offered[0] = False
        for index in range(comm.local_count):
            comm.locals[index].mapped = NULL
    return ending
