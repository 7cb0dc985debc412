"""Who may still read each cell. The caller holds `arenas.guard`.

The owner counts how often it has lent a cell to a reader, and the reader counts in the arena's
header how often it has let go. So returning a cell takes no message and no system call.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._linux.atomics import load, store
from cython.cimports.pinwire._memory import arenas
from cython.cimports.pinwire._memory.arenas import WORDS, Arena, Cell, Ledger, Loan
from cython.cimports.pinwire._memory.buffers import extend


def open_ledger() -> pointer[Ledger]:
    ledger = cast(pointer[Ledger], calloc(1, sizeof(Ledger)))
    if ledger != NULL:
        ledger.references = 1
    return ledger


def end_ledger(ledger: pointer[Ledger]) -> cython.void:
    ledger.ended = True
    arenas.drop_ledger(ledger)


def has_arena(ledger: pointer[Ledger], arena: pointer[Arena]) -> bint:
    readers = cast(pointer[pointer[Ledger]], arena.readers.data)
    for index in range(arena.readers.size // sizeof(p_void)):  # noqa: SIM110
        if readers[index] == ledger:
            return True
    return False


def add_reader(ledger: pointer[Ledger], arena: pointer[Arena]) -> bint:
    """False without memory."""
    readers = cast(pointer[pointer[Ledger]], arena.readers.data)
    kept: uint64_t = 0
    for index in range(arena.readers.size // sizeof(p_void)):
        if readers[index].ended:
            arenas.drop_ledger(readers[index])
        else:
            readers[kept] = readers[index]
            kept += 1
    arena.readers.size = kept * sizeof(p_void)
    place = cast(pointer[pointer[Ledger]], extend(address(arena.readers), sizeof(p_void)))
    if place != NULL:
        place[0] = ledger
        ledger.references += 1
    return place != NULL


def lend(ledger: pointer[Ledger], cell: pointer[Cell]) -> pointer[Loan]:
    """NULL without memory."""
    loan = cell.loans
    while loan != NULL and loan.ledger != ledger:
        loan = loan.next
    if loan == NULL:
        collect(cell)  # or a cell that lives long would keep a loan for every past reader
        loan = new_loan(cell.arena)
        if loan == NULL:
            return NULL
        loan.ledger, loan.next, cell.loans = ledger, cell.loans, loan
        ledger.references += 1
    loan.lent += 1
    return loan


def new_loan(arena: pointer[Arena]) -> pointer[Loan]:
    loan = arena.spare_loans
    if loan != NULL:
        arena.spare_loans = loan.next
        return loan
    offset = cast(p_char, arena.header.returned + arena.words) - cast(p_char, arena.header)
    if arena.words == WORDS or (offset % 4096 == 0 and arenas.take_pages(arena.fd, offset, 1)):
        return NULL
    loan = cast(pointer[Loan], calloc(1, sizeof(Loan)))
    if loan != NULL:
        loan.word = arena.words
        arena.words += 1
    return loan


def collect(cell: pointer[Cell]) -> bint:
    """Ends the loans that are over. True if none is left."""
    arena = cell.arena
    link = address(cell.loans)
    while link[0] != NULL:
        loan = link[0]
        returned: bint = load(arena.header.returned + loan.word) == loan.lent
        if not returned and not loan.ledger.ended:
            link = address(loan.next)
            continue
        link[0] = loan.next
        arenas.drop_ledger(loan.ledger)
        if returned:
            loan.next, arena.spare_loans = arena.spare_loans, loan
        else:
            cell.orphaned = True
            free(loan)
    return cell.loans == NULL


def take_freed(ledger: pointer[Ledger]) -> uint64_t:
    """The generation of an arena that the peer should let go of. There must be one."""
    ledger.freed.size -= 8
    store(address(ledger.has_freed), cast(uint32_t, ledger.freed.size != 0))
    return cast(pointer[uint64_t], ledger.freed.data + ledger.freed.size)[0]
