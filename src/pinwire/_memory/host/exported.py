"""Tracks which peers may still read each cell. The caller holds `arenas.guard`.

The owner counts how often it has lent a cell to a reader, and the reader counts in the arena's
header how often it has released the cell. So returning a cell takes no message and no system call.

A reader that dies never updates its count. So each reader gets its own descriptor, which carries a
file lock. The kernel drops that lock once no process has the descriptor open or mapped.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._linux.atomics import load, store
from cython.cimports.pinwire._linux.memfd import lock_byte
from cython.cimports.pinwire._linux.pages import PAGE
from cython.cimports.pinwire._linux.syscalls import O_CLOEXEC
from cython.cimports.pinwire._memory.host import arenas
from cython.cimports.pinwire._memory.host.arenas import WORDS, Arena, Borrower, Cell, Loan
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.posix import fcntl
from cython.cimports.posix.unistd import close

last_mark = cython.declare(int64_t, 0)


def open_borrower() -> pointer[Borrower]:
    global last_mark
    borrower = cast(pointer[Borrower], calloc(1, sizeof(Borrower)))
    if borrower != NULL:
        last_mark += 1
        borrower.references, borrower.mark = 1, last_mark
    return borrower


def end_borrower(borrower: pointer[Borrower]) -> cython.void:
    borrower.ended = True
    arenas.drop_borrower(borrower)


def has_arena(borrower: pointer[Borrower], arena: pointer[Arena]) -> bint:
    readers = cast(pointer[pointer[Borrower]], arena.readers.data)
    for index in range(arena.readers.size // sizeof(p_void)):  # noqa: SIM110
        if readers[index] == borrower:
            return True
    return False


def add_reader(borrower: pointer[Borrower], arena: pointer[Arena]) -> bint:
    """Records that the peer has been sent the arena. Returns False if out of memory."""
    readers = cast(pointer[pointer[Borrower]], arena.readers.data)
    kept: uint64_t = 0
    for index in range(arena.readers.size // sizeof(p_void)):
        if readers[index].ended:
            arenas.drop_borrower(readers[index])
        else:
            readers[kept] = readers[index]
            kept += 1
    arena.readers.size = kept * sizeof(p_void)
    added = cast(pointer[pointer[Borrower]], extend(address(arena.readers), sizeof(p_void)))
    if added != NULL:
        added[0] = borrower
        borrower.references += 1
    return added != NULL


def marked_descriptor(borrower: pointer[Borrower], arena: pointer[Arena]) -> cython.int:
    """Returns a new, locked descriptor for the reader, or the arena's own if that fails."""
    path = cython.declare(cython.char[32])
    snprintf(path, 32, b"/proc/self/fd/%d", arena.fd)
    fd = fcntl.open(path, fcntl.O_RDWR | O_CLOEXEC)
    if fd >= 0 and lock_byte(fd, syscalls.F_OFD_SETLK, fcntl.F_RDLCK, borrower.mark) >= 0:
        return fd
    if fd >= 0:
        close(fd)
    borrower.unmarked = True
    return arena.fd


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_left(borrower: pointer[Borrower], arena: pointer[Arena]) -> bint:
    """True if the reader is sure never to see the arena again."""
    if not borrower.ended or borrower.unmarked:
        return False
    return lock_byte(arena.fd, syscalls.F_OFD_GETLK, fcntl.F_WRLCK, borrower.mark) == fcntl.F_UNLCK


def lend(borrower: pointer[Borrower], cell: pointer[Cell]) -> pointer[Loan]:
    """Counts one more loan of the cell to this reader. Returns NULL if out of memory."""
    loan = cell.loans
    while loan != NULL and loan.borrower != borrower:
        loan = loan.next
    if loan == NULL:
        collect(cell)  # otherwise a long-lived cell would keep a loan for every past reader
        loan = new_loan(cell.arena)
        if loan == NULL:
            return NULL
        loan.borrower, loan.next, cell.loans = borrower, cell.loans, loan
        borrower.references += 1
        cell.arena.loans += 1
    loan.lent += 1
    return loan


def revoke(borrower: pointer[Borrower], cell: pointer[Cell]) -> cython.void:
    """Undoes one `lend`, whose loan the reader will neither use nor return."""
    loan = cell.loans
    while loan != NULL and loan.borrower != borrower:
        loan = loan.next
    if loan != NULL:
        loan.lent -= 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def new_loan(arena: pointer[Arena]) -> pointer[Loan]:
    loan = arena.spare_loans
    if loan != NULL:
        arena.spare_loans = loan.next
        return loan
    offset = cast(p_char, arena.header.returned + arena.words) - cast(p_char, arena.header)
    if arena.words == WORDS or (offset % PAGE == 0 and arenas.take_pages(arena.fd, offset, 1)):
        return NULL
    loan = cast(pointer[Loan], calloc(1, sizeof(Loan)))
    if loan != NULL:
        loan.word = arena.words
        arena.words += 1
    return loan


def collect(cell: pointer[Cell]) -> bint:
    """Removes the loans that were returned. True if no connected reader still has the cell."""
    arena = cell.arena
    awaited: bint = False
    link = address(cell.loans)
    while link[0] != NULL:
        loan = link[0]
        returned = arena.header.returned + loan.word
        if load(returned) != loan.lent:
            if not has_left(loan.borrower, arena):
                awaited |= not loan.borrower.ended
                link = address(loan.next)
                continue
            loan.lent = load(returned)
        link[0] = loan.next
        arenas.drop_borrower(loan.borrower)
        loan.next, arena.spare_loans = arena.spare_loans, loan
        arena.loans -= 1
    return not awaited


def write_off(cell: pointer[Cell]) -> cython.void:
    """Forgets the loans of a cell that will never be used again."""
    while cell.loans != NULL:
        loan = cell.loans
        cell.loans = loan.next
        arenas.drop_borrower(loan.borrower)
        free(loan)


def take_freed(borrower: pointer[Borrower]) -> uint64_t:
    """Pops the generation of a destroyed arena for the peer to unmap. There must be one."""
    borrower.freed.size -= 8
    store(address(borrower.has_freed), cast(uint32_t, borrower.freed.size != 0))
    return cast(pointer[uint64_t], borrower.freed.data + borrower.freed.size)[0]
