"""Lets a rank read a large part straight from another rank's memory, in one copy.

An array of `pinwire.empty` is mapped, through the descriptor that /proc shows. Any other is read by
CMA. Either can be forbidden, so a reader may decline, and the bytes then go through the buffers.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.pinwire._coll.call import DONE, FAULTED, Part
from cython.cimports.pinwire._coll.communicator import (
    BY_CMA,
    BY_MAPPING,
    MAPPINGS,
    Communicator,
    Local,
    MappedArena,
    PartCursor,
)
from cython.cimports.pinwire._coll.shm.offers import MIN_CMA, Offer, flat_at
from cython.cimports.pinwire._coll.shm.rounds import DECLINED
from cython.cimports.pinwire._linux.atomics import fence, load, lock, unlock
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._linux.syscalls import O_CLOEXEC
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import arenas
from cython.cimports.pinwire._transport.shm import cma
from cython.cimports.posix import fcntl
from cython.cimports.posix.mman import munmap
from cython.cimports.posix.stat import S_ISREG, fstat, stat, struct_stat
from cython.cimports.posix.unistd import close


def make(comm: Communicator, part: pointer[Part], ways: cython.int, offer: pointer[Offer]) -> bint:
    """Describes the part, if it can be read in one of those ways."""
    status = cython.declare(struct_stat)
    made = Offer(0, 0, 0, 0)
    ways &= comm.ways
    # A tensor's memory could be freed under a reader, while its owner runs other code.
    if part.count == 1 and part.pieces.axes == NULL and comm.call.storages == NULL:
        if ways & BY_MAPPING and arenas.count:
            lock(address(arenas.guard))
            cell = arenas.cell_of(part.pieces)
            if cell != NULL and not fstat(cell.arena.fd, address(status)):
                offset: uint64_t = part.pieces.base - cast(p_char, cell.arena.header)
                made = Offer(BY_MAPPING, offset, cell.arena.fd, status.st_ino)
            unlock(address(arenas.guard))
        if not made.way and ways & BY_CMA and part.nbytes >= MIN_CMA:
            made = Offer(BY_CMA, cast(uint64_t, part.pieces.base), 0, 0)
    offer[0] = made
    return made.way != 0


def find_mapped(
    comm: Communicator, index: cython.int, offer: pointer[Offer], size: uint64_t
) -> p_char:
    """Returns the offered bytes, or NULL if they cannot be mapped. `offer` is a private copy."""
    owner: pointer[Local] = comm.locals + index
    mapping: pointer[MappedArena] = NULL
    for number in range(MAPPINGS):
        if owner.mappings[number].base != NULL and owner.mappings[number].inode == offer.inode:
            mapping = address(owner.mappings[number])
    if mapping == NULL:
        mapping = address(owner.mappings[owner.next_mapping % MAPPINGS])
        owner.next_mapping += 1
        if mapping.base != NULL:
            munmap(mapping.base, mapping.length)
        map_arena(mapping, owner.process.pid, offer)
    if mapping.base == NULL or size > mapping.length or offer.position > mapping.length - size:
        return NULL
    comm.counters.bytes_mapped += size
    return mapping.base + offer.position


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def map_arena(mapping: pointer[MappedArena], pid: cython.int, offer: pointer[Offer]) -> cython.void:
    path = cython.declare(cython.char[64])
    status = cython.declare(struct_stat)
    mapping.base = NULL
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, cast(cython.int, offer.fd))
    # In another PID namespace the number is some other process's, whose file must not be opened.
    if stat(path, address(status)) or status.st_ino != offer.inode or not S_ISREG(status.st_mode):
        return
    fd = fcntl.open(path, fcntl.O_RDONLY | fcntl.O_NONBLOCK | O_CLOEXEC)
    if fd < 0:
        return
    if not fstat(fd, address(status)) and status.st_ino == offer.inode:
        mapping[0] = MappedArena(map_sealed(fd, status.st_size, False), status.st_size, offer.inode)
    close(fd)


def read(
    comm: Communicator,
    index: cython.int,
    offer: pointer[Offer],
    target: pointer[PartCursor],
    size: uint64_t,
) -> cython.uint:
    """Copies the next bytes, and advances a private copy of the offer. Returns 0 or flags."""
    if offer.way == BY_MAPPING:
        mapped = find_mapped(comm, index, offer, size)
        if mapped == NULL:
            return DECLINED | BY_MAPPING
        how = layout.SCATTER_NONTEMPORAL if target.bypasses_cache else layout.SCATTER
        layout.copy(address(target.cursor), mapped, size, how)
    else:
        flat = flat_at(address(target.cursor), target.left)
        if flat == NULL:
            return DECLINED
        owner = comm.locals[index].process
        if not comm.ways & BY_CMA or cma.read_verified(
            owner.pid, address(owner.life), flat, offer.position, size
        ):
            return DECLINED | BY_CMA
        comm.counters.bytes_by_cma += size
        layout.skip(address(target.cursor), size)
    offer.position += size
    target.left -= size
    return 0


def confirm(comm: Communicator) -> cython.int:
    """Checks that what this rank has read was still on offer. It follows the round after the reads.

    An owner that gives up publishes its fault before it returns to code that may change the memory.
    """
    fence()
    if load(address(comm.header.alert)):
        comm.look()
    return FAULTED if comm.fails() else DONE
