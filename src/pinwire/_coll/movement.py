"""Moves parts of known sizes among all the ranks, in the three patterns of `shm/copy.pxd`."""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._coll import network
from cython.cimports.pinwire._coll.call import (
    ALLTOALL_INTO,
    DONE,
    NO_MEMORY,
    Part,
    Signature,
    Summary,
)
from cython.cimports.pinwire._coll.communicator import Communicator
from cython.cimports.pinwire._coll.shm import copy
from cython.cimports.pinwire._coll.shm.copy import ALL_TO_ALL, EACH_TO_EACH, ONE_TO_ALL
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece


def move(
    comm: Communicator,
    pattern: cython.int,
    root: cython.int,
    sends: pointer[Part],
    receives: pointer[Part],
) -> cython.int:
    if comm.hosts == 1:
        return copy.copy(comm, pattern, root, sends, receives)
    if pattern == ONE_TO_ALL:
        return broadcast(comm, root, sends if comm.rank == root else receives)
    ending = copy.copy(comm, pattern, 0, sends, receives)
    if pattern == ALL_TO_ALL:
        return ending or share_between_hosts(comm, receives)
    # In turn k the ranks whose numbers add up to k exchange, so both of a pair are there at once.
    for turn in range(comm.size):
        peer = (turn + comm.size - comm.rank) % comm.size
        if not ending and comm.host_of[peer] != comm.host:
            ending = network.exchange(comm, peer, sends + peer, receives + peer)
    return ending


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def broadcast(comm: Communicator, root: cython.int, part: pointer[Part]) -> cython.int:
    ending: cython.int = DONE
    for index in range(comm.local_count):
        if comm.locals[index].rank == root:
            ending = spread(comm, index, part)
    if comm.index == 0:
        ending = ending or network.broadcast(comm, root, part)
    return ending or (spread(comm, 0, part) if comm.host_of[root] != comm.host else DONE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spread(comm: Communicator, index: cython.int, part: pointer[Part]) -> cython.int:
    """Broadcasts within this host."""
    if index == comm.index:
        return copy.copy(comm, ONE_TO_ALL, index, part, NULL)
    return copy.copy(comm, ONE_TO_ALL, index, NULL, part)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def share_between_hosts(comm: Communicator, parts: pointer[Part]) -> cython.int:
    ending = network.allgather(comm, parts) if comm.index == 0 else DONE
    if ending or comm.local_count == 1:
        return ending
    before = cython.declare(Part)
    after = cython.declare(Part)
    comm.pieces.size = 0
    if not (
        network.join(comm, parts, 0, comm.host, address(before))
        and network.join(comm, parts, comm.host + 1, comm.hosts, address(after))
    ):
        return NO_MEMORY
    pieces = cast(pointer[Piece], comm.pieces.data)
    others = Part(pieces, before.count + after.count, before.nbytes + after.nbytes)
    return spread(comm, 0, address(others))


def gather_summaries(comm: Communicator) -> cython.int:
    """Tells every rank what every other has called, once all know that the calls differ."""
    call, size = comm.call, comm.size
    summaries = cast(pointer[Summary], calloc(size, sizeof(Summary)))
    parts = cast(pointer[Part], calloc(2 * size, sizeof(Part)))
    pieces = cast(pointer[Piece], calloc(2 * size, sizeof(Piece)))
    sent = cast(pointer[Signature], calloc(size, sizeof(Signature)))
    ending: cython.int = NO_MEMORY
    if summaries != NULL and parts != NULL and pieces != NULL and sent != NULL:
        own: pointer[Summary] = summaries + comm.rank
        own.hash, own.kind, own.op, own.root = call.hash, call.kind, call.op, call.root
        own.sender, own.arrays.ndim = -1, -1
        if call.arrays != NULL and call.kind != ALLTOALL_INTO:
            own.arrays = call.arrays[0]
        list_parts(parts, pieces, summaries, sizeof(Summary), size)
        ending = move(comm, ALL_TO_ALL, 0, parts + comm.rank, parts)
        only_pairs_differ: bint = not ending and call.kind == ALLTOALL_INTO
        for rank in range(size):
            only_pairs_differ &= summaries[rank].hash == call.hash
        if only_pairs_differ:
            list_parts(parts, pieces, call.arrays, sizeof(Signature), size)
            list_parts(parts + size, pieces + size, sent, sizeof(Signature), size)
            ending = move(comm, EACH_TO_EACH, 0, parts, parts + size)
            for rank in range(size - 1, -1, -1):
                if sent[rank].hash != call.arrays[size + rank].hash:
                    own.sender, own.sent, own.arrays = rank, sent[rank], call.arrays[size + rank]
            list_parts(parts, pieces, summaries, sizeof(Summary), size)
            ending = ending or move(comm, ALL_TO_ALL, 0, parts + comm.rank, parts)
    if not ending:
        comm.summaries, summaries = summaries, comm.summaries
    free(summaries)
    free(parts)
    free(pieces)
    free(sent)
    return ending


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def list_parts(
    parts: pointer[Part], pieces: pointer[Piece], items: p_void, size: uint64_t, count: cython.int
) -> cython.void:
    for number in range(count):
        layout.set_flat(pieces + number, cast(p_char, items) + number * size, size)
        parts[number] = Part(pieces + number, 1, size)
