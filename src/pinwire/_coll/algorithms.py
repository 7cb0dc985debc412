"""Runs a collective: within each host first, and then among the hosts' lowest ranks.

Nothing is written to a target until all ranks are known to have made the same call. On one host the
first round shows that. Among several, `compare_calls` does.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._coll import kernels, movement, network, objects
from cython.cimports.pinwire._coll.algorithms import BLOCK_SIZE
from cython.cimports.pinwire._coll.call import (
    ALLGATHER_INTO,
    ALLREDUCE,
    ALLTOALL_INTO,
    BROADCAST,
    BROADCAST_INTO,
    CLOSED,
    DIFFERENT,
    DONE,
    FAULTED,
    MOVED,
    NO_MEMORY,
    REDUCE,
    REDUCE_SCATTER,
    Call,
    Part,
    Section,
)
from cython.cimports.pinwire._coll.communicator import Communicator
from cython.cimports.pinwire._coll.network import MAX_CARRIED, Comparison
from cython.cimports.pinwire._coll.shm import copy, reduce, rounds
from cython.cimports.pinwire._coll.shm.copy import ALL_TO_ALL, EACH_TO_EACH, ONE_TO_ALL
from cython.cimports.pinwire._coll.shm.offers import flat_at
from cython.cimports.pinwire._coll.shm.reduce import Reduction
from cython.cimports.pinwire._linux.atomics import load, store64
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.storages import have_moved
from cython.cimports.pinwire._util.buffer import extend


def run(comm: Communicator, call: pointer[Call]) -> cython.int:
    """Returns how the call ended. Any ending but DONE has broken the group."""
    comm.call, comm.deadline, comm.rounds_in_call = call, 0, 0
    comm.is_checking, comm.balance = True, call.balance
    comm.number += 1
    if load(address(comm.header.alert)):
        comm.look()
    ending: cython.int = DONE
    if comm.is_closed or comm.is_broken or comm.fails():
        ending = CLOSED if comm.is_closed else FAULTED
    elif have_moved(call.storages):
        ending = MOVED
    else:
        store64(address(comm.slot.entered), comm.number)
        ending = run_on_one_host(comm, call) if comm.hosts == 1 else run_across_hosts(comm, call)
    if ending == DIFFERENT:
        ending = movement.gather_summaries(comm) or DIFFERENT
    elif not ending and have_moved(call.storages):
        ending = MOVED
    if ending:
        comm.conclude(ending)
        return ending
    comm.finished, comm.overdue = comm.number, 0
    store64(address(comm.slot.finished), comm.number)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run_on_one_host(comm: Communicator, call: pointer[Call]) -> cython.int:
    if call.kind >= BROADCAST_INTO:
        return move(comm, call)
    if not call.section_count:
        return rounds.synchronize(comm, 0)
    work = cython.declare(Reduction)
    for number in range(call.section_count):
        section: pointer[Section] = call.sections + number
        work.type, work.op, work.nbytes = section.type, call.op, section.source.nbytes
        work.root = call.root
        work.divisor = comm.size if call.op == kernels.AVG else 1
        work.has_target, work.scatters = section.target.nbytes != 0, call.kind == REDUCE_SCATTER
        layout.start(address(work.source), section.source.pieces)
        layout.start(address(work.target), section.target.pieces)
        ending = reduce.reduce(comm, address(work))
        if ending:
            return ending
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def move(comm: Communicator, call: pointer[Call]) -> cython.int:
    if call.kind >= BROADCAST:
        return objects.move(comm, call)
    pattern: cython.int = ONE_TO_ALL
    if call.kind == ALLGATHER_INTO:
        pattern = ALL_TO_ALL
    elif call.kind == ALLTOALL_INTO:
        pattern = EACH_TO_EACH
    return movement.move(comm, pattern, call.root, call.sends, call.receives)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run_across_hosts(comm: Communicator, call: pointer[Call]) -> cython.int:
    check = cython.declare(Comparison)
    comm.release_gil()
    if call.section_count == 1 and call.sections.source.nbytes <= MAX_CARRIED:
        section, size = call.sections, call.sections.source.nbytes
        source = Cursor(section.source.pieces, section.source.pieces, 0)
        ending = reduce_to_leader(comm, section.type, source, check.carried, size)
        ending = compare_calls(comm, address(check), ending, section.type, size)
        if not ending:
            target = Cursor(section.target.pieces, section.target.pieces, 0)
            divide(comm, section.type, check.carried, size)
            keep(comm, section, address(target), check.carried, 0, size)
        return ending
    ending = compare_calls(comm, address(check), rounds.synchronize(comm, 0), 0, 0)
    if call.kind == ALLREDUCE or call.kind == REDUCE or call.kind == REDUCE_SCATTER:
        for number in range(call.section_count):
            ending = ending or reduce_across_hosts(comm, call.sections + number)
    elif call.kind >= BROADCAST_INTO:
        ending = ending or move(comm, call)
    return ending


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def compare_calls(
    comm: Communicator,
    check: pointer[Comparison],
    ending: cython.int,
    type: cython.int,
    size: uint64_t,
) -> cython.int:
    """Follows this host's first round, which gave `ending`. All ranks get the same verdict."""
    if ending and ending != DIFFERENT:
        return ending
    comm.is_checking = False
    length: uint64_t = sizeof(Comparison) - MAX_CARRIED + size
    if comm.index == 0:
        check.hash, check.differs, check.balance = comm.call.hash, ending, comm.balance
        ending = network.compare(comm, check, type, size)
        if ending:
            return ending
        memcpy(rounds.outbox(comm, length), check, length)
    ending = rounds.synchronize(comm, 0)
    if comm.index != 0 and not ending:
        memcpy(check, rounds.inbox(comm, 0, length), length)
    return ending or (DIFFERENT if check.differs or check.balance else DONE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_across_hosts(comm: Communicator, section: pointer[Section]) -> cython.int:
    """All three reductions run as an allreduce, of which each rank keeps what it wants."""
    source = Cursor(section.source.pieces, section.source.pieces, 0)
    target = Cursor(section.target.pieces, section.target.pieces, 0)
    piece = cython.declare(Piece)
    wants_all: bint = section.target.nbytes == section.source.nbytes
    offset: uint64_t = 0
    while offset < section.source.nbytes:
        size: uint64_t = min(section.source.nbytes - offset, cast(uint64_t, BLOCK_SIZE))
        data: p_char = flat_at(address(target), size) if wants_all else NULL
        is_in_target: bint = data != NULL
        if not is_in_target:
            comm.scratch.size = 0
            data = extend(address(comm.scratch), size)
            if data == NULL:
                return NO_MEMORY
        layout.set_flat(address(piece), data, size)
        block = Part(address(piece), 1, size)
        ending = reduce_to_leader(comm, section.type, source, data, size)
        if comm.index == 0 and not ending:
            ending = network.allreduce(comm, section.type, data, size)
            divide(comm, section.type, data, 0 if ending else size)
            ending = ending or copy.copy(comm, ONE_TO_ALL, 0, address(block), NULL)
        elif not ending:
            wanted: pointer[Part] = address(block) if section.target.nbytes else NULL
            ending = copy.copy(comm, ONE_TO_ALL, 0, NULL, wanted)
        if ending:
            return ending
        if is_in_target:
            layout.skip(address(target), size)
        else:
            keep(comm, section, address(target), data, offset, size)
        layout.skip(address(source), size)
        offset += size
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reduce_to_leader(
    comm: Communicator, type: cython.int, source: Cursor, data: p_char, size: uint64_t
) -> cython.int:
    piece = cython.declare(Piece)
    layout.set_flat(address(piece), data, size)
    target = Cursor(address(piece), address(piece), 0)
    work = Reduction(type, comm.call.op, 1, size, source, target, 0, comm.index == 0, False)
    return reduce.reduce(comm, address(work))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def divide(comm: Communicator, type: cython.int, data: p_char, size: uint64_t) -> cython.void:
    if comm.call.op == kernels.AVG:
        kernels.reduce(type, kernels.AVG, data, address(data), 1, size, comm.size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def keep(
    comm: Communicator,
    section: pointer[Section],
    target: pointer[Cursor],
    data: p_char,
    offset: uint64_t,
    size: uint64_t,
) -> cython.void:
    """Copies to the target whatever it wants of the result's block at `offset`."""
    start: uint64_t = section.target.nbytes * comm.rank if comm.call.kind == REDUCE_SCATTER else 0
    first: uint64_t = max(start, offset)
    end: uint64_t = min(start + section.target.nbytes, offset + size)
    if first < end:
        layout.copy(target, data + first - offset, end - first, layout.SCATTER)
