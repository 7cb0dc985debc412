"""This process's shared memory, as arenas: memfds that are divided into cells of equal size.

Pages are allocated when a cell is handed out, so that a shortage is an error and never a SIGBUS.
`guard` protects arenas, cells, loans and size classes. A cell's pages are allocated and freed
without it, since that is slow.
"""

# ruff: noqa: F821 - `guard` is declared in the .pxd

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memmove
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import add, lock, store, unlock
from cython.cimports.pinwire._linux.memfd import map_shared
from cython.cimports.pinwire._linux.pages import HUGE_PAGE
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.host import pinning
from cython.cimports.pinwire._memory.host.arenas import (
    HEADER_SIZE,
    HELD,
    MAX_SHARED_PAGE,
    MAX_SHARERS,
    Arena,
    Borrower,
    Cell,
    Header,
)
from cython.cimports.pinwire._util.buffer import Buffer, extend, free_buffer
from cython.cimports.posix import fcntl, mman
from cython.cimports.posix.unistd import close, ftruncate

count = 0
by_address = cython.declare(Buffer)
last_generation = cython.declare(uint64_t, 0)


def create(cell_size: uint64_t, cells: uint64_t, made: pointer[pointer[Arena]]) -> cython.int:
    """Returns 0 or an errno."""
    arena = cast(pointer[Arena], calloc(1, sizeof(Arena) + cells * sizeof(Cell)))
    if arena == NULL:
        return errno.ENOMEM
    arena.cells, arena.cell_size, arena.count = cast(pointer[Cell], arena + 1), cell_size, cells
    arena.length = HEADER_SIZE + cell_size * cells
    flags = syscalls.MFD_CLOEXEC | syscalls.MFD_ALLOW_SEALING
    fd = arena.fd = syscalls.memfd_create(b"pinwire-heap", flags)
    memory: p_char = NULL
    if not (
        fd < 0
        or ftruncate(fd, arena.length)
        or fcntl.fcntl(fd, syscalls.F_ADD_SEALS, syscalls.F_SEAL_SHRINK | syscalls.F_SEAL_GROW)
        or take_pages(fd, 0, 1)
    ):
        memory = map_shared(fd, arena.length, True)
    if memory == NULL:
        error: cython.int = errno.errno
        if fd >= 0:
            close(fd)
        free(arena)
        return error
    arena.header, made[0] = cast(pointer[Header], memory), arena
    arena.header.epoch = 1
    pinning.enrol(memory, arena.length, address(arena.header.epoch))
    return 0


def destroy(arena: pointer[Arena]) -> cython.void:
    """Frees an arena. Readers' mappings stay valid, and the kernel frees the pages after them."""
    pinning.forget(cast(p_char, arena.header), arena.length)
    mman.munmap(arena.header, arena.length)
    close(arena.fd)
    while arena.spare_loans != NULL:
        loan = arena.spare_loans
        arena.spare_loans = loan.next
        free(loan)
    free_buffer(address(arena.readers))
    free(arena)


def enlist(arena: pointer[Arena]) -> bint:
    global count, last_generation
    if extend(address(by_address), sizeof(p_void)) == NULL:
        return False
    position = rank(cast(p_char, arena.header))
    arenas = cast(pointer[pointer[Arena]], by_address.data)
    memmove(arenas + position + 1, arenas + position, (count - position) * sizeof(p_void))
    arenas[position] = arena
    count += 1
    last_generation += 1
    arena.generation = last_generation
    return True


def strike(arena: pointer[Arena]) -> cython.void:
    """Removes the arena from the index, and queues a notice for each peer that has it."""
    global count
    position = rank(cast(p_char, arena.header))
    arenas = cast(pointer[pointer[Arena]], by_address.data)
    memmove(arenas + position - 1, arenas + position, (count - position) * sizeof(p_void))
    by_address.size -= sizeof(p_void)
    count -= 1
    for index in range(arena.readers.size // sizeof(p_void)):
        borrower = cast(pointer[pointer[Borrower]], arena.readers.data)[index]
        notice = cast(pointer[uint64_t], extend(address(borrower.freed), 8))
        if notice != NULL:
            notice[0] = arena.generation
            store(address(borrower.has_freed), 1)
        drop_borrower(borrower)


def drop_borrower(borrower: pointer[Borrower]) -> cython.void:
    borrower.references -= 1
    if not borrower.references:
        free_buffer(address(borrower.freed))
        free(borrower)


def commit(cell: pointer[Cell], most: uint64_t) -> cython.int:
    """Allocates up to `most` bytes of the cell's missing pages. Returns 0 or an errno."""
    offset = cell.data - cast(p_char, cell.arena.header) + cell.committed
    length: uint64_t = min(cell.size - cell.committed, most)
    error = take_pages(cell.arena.fd, offset, length)
    if not error:
        cell.committed += length
    return error


def take_huge_pages(cell: pointer[Cell], most: uint64_t) -> bint:
    """Backs the range of the next `commit` with huge pages. Returns False if the kernel declines.

    Few systems give shared memory huge pages by default, so this allocates a small page in each and
    collapses it. Collapsing moves the pages, so the cell must be newly taken.
    """
    step: uint64_t = HUGE_PAGE
    base = cast(p_char, cell.arena.header)
    start: uint64_t = cell.data - base
    first: uint64_t = start + cell.committed
    end: uint64_t = (first + min(cell.size - cell.committed, most)) // step * step
    first = max(first - first % step, start + -start % step)  # never a neighbour's pages
    for number in range(first // step, end // step):
        if take_pages(cell.arena.fd, number * step, 1):
            return False
    return first >= end or not mman.madvise(base + first, end - first, syscalls.MADV_COLLAPSE)


def can_share_huge_page(cell: pointer[Cell]) -> bint:
    """Whether this cell starts a huge page whose other cells are still unused.

    The array must nearly fill the cell, since those that follow are likely to be of its size.
    """
    arena = cell.arena
    size: uint64_t = arena.cell_size
    if not size < HUGE_PAGE <= min(size * MAX_SHARERS, cast(uint64_t, MAX_SHARED_PAGE)):
        return False
    offset: uint64_t = cell.data - cast(p_char, arena.header)
    if offset % HUGE_PAGE or offset + HUGE_PAGE > arena.length or cell.size < size - size // 8:
        return False
    lock(address(guard))
    is_last: bint = cell == arena.cells + arena.started - 1
    unlock(address(guard))
    return is_last and not cell.committed


def share_huge_page(cell: pointer[Cell]) -> cython.void:
    """Backs the cell and its next neighbours with one huge page, if the kernel agrees.

    The kernel pins each page that cross-memory attach copies, and with small pages that takes
    longer than the copy.
    """
    if not take_pages(cell.arena.fd, cell.data - cast(p_char, cell.arena.header), 1):
        mman.madvise(cell.data, HUGE_PAGE, syscalls.MADV_COLLAPSE)


def take_pages(fd: cython.int, offset: uint64_t, length: uint64_t) -> cython.int:
    # Allocate in steps: a signal undoes an interrupted call, so a long one might never finish.
    while length:
        step: uint64_t = min(length, 4 << 20)
        if syscalls.fallocate(fd, 0, offset, step) == 0:
            offset += step
            length -= step
        elif errno.errno != errno.EINTR:
            return errno.errno
    return 0


def punch(cell: pointer[Cell]) -> cython.void:
    arena = cell.arena
    mode = syscalls.FALLOC_FL_PUNCH_HOLE | syscalls.FALLOC_FL_KEEP_SIZE
    syscalls.fallocate(arena.fd, mode, cell.data - cast(p_char, arena.header), arena.cell_size)
    cell.committed = 0
    add(address(arena.header.epoch), 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def rank(addr: p_char) -> uint64_t:
    """How many arenas start at or below the address."""
    arenas = cast(pointer[pointer[Arena]], by_address.data)
    low: uint64_t = 0
    high: uint64_t = count
    while low < high:
        middle: uint64_t = (low + high) // 2
        if cast(p_char, arenas[middle].header) <= addr:
            low = middle + 1
        else:
            high = middle
    return low


def find(addr: p_char) -> pointer[Cell]:
    """The cell in use that the address lies in, or NULL."""
    below = rank(addr)
    if not below:
        return NULL
    arena = cast(pointer[pointer[Arena]], by_address.data)[below - 1]
    offset: uint64_t = addr - cast(p_char, arena.header)
    if not HEADER_SIZE <= offset < arena.length:
        return NULL
    cell = arena.cells + (offset - HEADER_SIZE) // arena.cell_size
    return cell if cell.state == HELD and addr < cell.data + cell.size else NULL


def cell_of(piece: pointer[Piece]) -> pointer[Cell]:
    """The cell that holds every byte of the piece, or NULL."""
    cell = find(piece.base)
    return cell if cell != NULL and layout.lies_within(piece, cell.data, cell.size) else NULL


def note_fork() -> cython.void:
    for index in range(count):
        add(address(cast(pointer[pointer[Arena]], by_address.data)[index].header.forks), 1)


def forget_all() -> cython.void:
    """Drops the arenas in a forked child, keeping only the mappings that inherited arrays need."""
    global count
    for index in range(count):
        arena = cast(pointer[pointer[Arena]], by_address.data)[index]
        close(arena.fd)
        needed: bint = False
        for number in range(arena.started):
            needed |= arena.cells[number].state == HELD
        if not needed:
            mman.munmap(arena.header, arena.length)
    by_address.size = count = 0
