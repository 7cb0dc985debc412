"""Copies parts between the ranks of a host, through their buffers or straight from their memory.

A part goes through the buffers a step at a time, so the writer fills one while the reader empties
the other. For a large part the first round carries an offer in place of bytes.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._coll.call import DONE, MALFORMED, Part
from cython.cimports.pinwire._coll.communicator import (
    BY_CMA,
    BY_MAPPING,
    Communicator,
    Local,
    PartCursor,
)
from cython.cimports.pinwire._coll.shm import offers
from cython.cimports.pinwire._coll.shm.copy import EACH_TO_EACH, ONE_TO_ALL
from cython.cimports.pinwire._coll.shm.offers import MIN_CMA, MIN_MAPPED, READ_STEP, Offer
from cython.cimports.pinwire._coll.shm.rounds import (
    DECLINED,
    MORE,
    OFFERS,
    cell_for,
    inbox,
    outbox,
    synchronize,
)
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._transport.shm.group_segment import BUFFER_SIZE

TRIAL_INTERVAL = cython.declare(uint64_t, 32)
MIN_STEP = cython.declare(uint64_t, 16 << 10)
MAX_STEP = cython.declare(uint64_t, 128 << 10)
# A target of this size, beside its source, would not stay in the cache anyway.
MIN_NONTEMPORAL = cython.declare(uint64_t, 8 << 20)


def copy(
    comm: Communicator,
    pattern: cython.int,
    root: cython.int,
    sends: pointer[Part],
    receives: pointer[Part],
) -> cython.int:
    """`root` is a position among the host's ranks. Lists of parts go by rank in the group."""
    ways = BY_MAPPING | BY_CMA
    # With one reader, the buffers keep two cores busy where CMA has one. But they are several times
    # slower between cores that share no cache. So the root times both, and keeps trying each.
    is_timed: bint = pattern == ONE_TO_ALL and comm.local_count == 2 and comm.index == root
    is_timed = is_timed and sends.nbytes >= MIN_CMA
    uses_cma: bint = False
    if is_timed:
        comm.broadcasts_timed += 1
        is_trial: bint = comm.broadcasts_timed % TRIAL_INTERVAL == 0
        uses_cma = (comm.ns_per_mib[1] < comm.ns_per_mib[0]) != is_trial
        ways = BY_MAPPING | (BY_CMA if uses_cma else 0)
    ending = attempt(comm, pattern, root, sends, receives, ways)
    if is_timed:
        comm.ns_per_mib[uses_cma] = (now() - comm.copying_since) // (sends.nbytes >> 20)
    if not ending and comm.flags & DECLINED:
        comm.ways &= ~comm.flags
        ending = attempt(comm, pattern, root, sends, receives, 0)
        if not ending and comm.flags & DECLINED:
            return MALFORMED
    return ending


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def attempt(
    comm: Communicator,
    pattern: cython.int,
    root: cython.int,
    sends: pointer[Part],
    receives: pointer[Part],
    ways: cython.int,
) -> cython.int:
    """Moves every part, unless it ends early with DECLINED in `comm.flags`."""
    cell: uint64_t = BUFFER_SIZE // comm.local_count & ~63 if pattern == EACH_TO_EACH else 0
    flags: cython.uint = 0
    for index in range(comm.local_count):
        local: pointer[Local] = comm.locals + index
        is_own: bint = index == comm.index
        sent: pointer[Part] = sends if is_own else NULL
        if pattern == EACH_TO_EACH:
            sent = sends + local.rank
        begin(address(local.outgoing), sent, cell)
        begin(address(local.incoming), part_from(comm, pattern, root, receives, index), cell)
        local.outgoing.is_one_way = local.incoming.is_one_way = pattern == ONE_TO_ALL
        total: uint64_t = local.incoming.left * comm.local_count
        local.incoming.bypasses_cache = pattern != ONE_TO_ALL and total >= MIN_NONTEMPORAL
        if max(local.outgoing.left, local.incoming.left) >= MIN_MAPPED:
            comm.release_gil()
        if not is_written(comm, cell, index):
            continue
        if local.outgoing.left < MIN_MAPPED:
            flags |= write(comm, cell, index)
        else:
            offer = cast(pointer[Offer], outbox(comm, BUFFER_SIZE) + cell_for(comm, index, cell))
            local.outgoing.is_offered = offers.make(comm, sent, ways, offer)
            flags |= MORE | (OFFERS if local.outgoing.is_offered else 0)
    ending = synchronize(comm, flags)
    has_offers: bint = comm.flags & OFFERS
    if pattern == ONE_TO_ALL and comm.flags & MORE:
        comm.copying_since = now()  # the wait for a late rank does not count
    own_cell = cell_for(comm, comm.index, cell)
    flags = 0
    own = cython.declare(PartCursor)  # this rank's part for itself
    begin(address(own), NULL, 0)
    if pattern != ONE_TO_ALL:
        begin(address(own), sends + (comm.rank if pattern == EACH_TO_EACH else 0), 0)
    for turn in range(1, comm.local_count):
        # Each rank starts with its own successor, so that they do not all read the same one.
        index = (comm.index + turn) % comm.local_count
        stream = address(comm.locals[index].incoming)
        if ending or not stream.left:
            continue
        if stream.left < MIN_MAPPED:
            read(comm, cell, index)
            continue
        taken: Offer = cast(pointer[Offer], inbox(comm, index, BUFFER_SIZE) + own_cell)[0]
        barrier()
        # Copying its own part in step, a rank finds it in the cache, where a reader left it.
        while taken.way and stream.left and not (ending or flags):
            size: uint64_t = min(stream.left, cast(uint64_t, READ_STEP))
            flags |= offers.read(comm, index, address(taken), stream, size)
            copy_own(comm, address(own), size)
            ending = comm.poll() if stream.left else DONE
    while not ending and comm.flags & MORE:
        for index in range(comm.local_count):
            if is_written(comm, cell, index):
                flags |= write(comm, cell, index)
        copy_own(comm, address(own), own.step if flags & MORE else own.left)
        ending = synchronize(comm, flags)
        if ending or comm.flags & DECLINED:
            return ending
        flags = 0
        for index in range(comm.local_count):
            if index != comm.index:
                read(comm, cell, index)
    if ending:
        return ending
    copy_own(comm, address(own), own.left)
    for index in range(comm.local_count):
        if index != comm.index and comm.locals[index].incoming.left:
            return MALFORMED
    return offers.confirm(comm) if has_offers else DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def part_from(
    comm: Communicator,
    pattern: cython.int,
    root: cython.int,
    receives: pointer[Part],
    index: cython.int,
) -> pointer[Part]:
    if pattern != ONE_TO_ALL:
        return receives + comm.locals[index].rank
    return receives if index == root else NULL


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def is_written(comm: Communicator, cell: uint64_t, index: cython.int) -> bint:
    """With cells there is a stream for each other rank. Without, one stream serves all."""
    return index != comm.index if cell else index == comm.index and comm.local_count > 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def begin(stream: pointer[PartCursor], part: pointer[Part], cell: uint64_t) -> cython.void:
    stream.left, stream.is_offered = 0, False
    if part != NULL:
        layout.start(address(stream.cursor), part.pieces)
        stream.left = part.nbytes
    # Several steps let the copies overlap, but each costs a round.
    stream.step = min(max(stream.left // 8 & ~63, MIN_STEP), MAX_STEP, cell or MAX_STEP)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def rotation(stream: pointer[PartCursor], round: uint32_t, size: uint64_t) -> uint64_t:
    """A broadcast goes round the buffers, so a line has left the readers' caches by its reuse."""
    if not stream.is_one_way or size < MIN_STEP:
        return 0
    return round // 4 % (BUFFER_SIZE // stream.step) * stream.step


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write(comm: Communicator, cell: uint64_t, index: cython.int) -> cython.uint:
    stream = address(comm.locals[index].outgoing)
    size: uint64_t = 0 if stream.is_offered else min(stream.left, stream.step)
    buffer = outbox(comm, BUFFER_SIZE if cell else size) + cell_for(comm, index, cell)
    buffer += rotation(stream, comm.round + 1, size)
    layout.copy(address(stream.cursor), buffer, size, layout.GATHER)
    stream.left -= size
    comm.counters.bytes_buffered += size
    return MORE if size and stream.left else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read(comm: Communicator, cell: uint64_t, index: cython.int) -> cython.void:
    stream = address(comm.locals[index].incoming)
    size: uint64_t = min(stream.left, stream.step)
    buffer = inbox(comm, index, BUFFER_SIZE if cell else size) + cell_for(comm, comm.index, cell)
    buffer += rotation(stream, comm.round, size)
    how = layout.SCATTER_NONTEMPORAL if stream.bypasses_cache else layout.SCATTER
    layout.copy(address(stream.cursor), buffer, size, how)
    stream.left -= size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_own(comm: Communicator, source: pointer[PartCursor], most: uint64_t) -> cython.void:
    """Copies some of this rank's part for itself, while its source is still in the cache."""
    target = address(comm.locals[comm.index].incoming)
    size: uint64_t = min(source.left, target.left, most)
    if size and source.cursor.first.base != target.cursor.first.base:
        layout.copy_between(
            address(target.cursor), address(source.cursor), size, target.bypasses_cache
        )
    source.left -= size
    target.left -= size
