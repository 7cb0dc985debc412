"""Lends cells of the shared heap to processes that have no connection to their owner.

Each loan has its own `Borrower` and locked descriptor, since nobody knows who will get the item.
The reader returns it through the arena's header. If the reader dies, the lock goes instead.
"""

import cython
from cython import NULL, address, cast, p_char, pointer
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import add, load, lock, replace, unlock
from cython.cimports.pinwire._linux.memfd import map_shared
from cython.cimports.pinwire._linux.pages import PAGE
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._memory.host import arenas, exported
from cython.cimports.pinwire._memory.host.arenas import HEADER_SIZE, Borrower, Cell, Header, Loan
from cython.cimports.pinwire._queue.memory.heap import map_part
from cython.cimports.pinwire._queue.memory.segment import is_unlocked
from cython.cimports.posix import mman

from pinwire._queue.descriptor import OwnedDescriptor

forks = cython.declare(uint64_t, 0)  # how often this process has forked
mapped_loans = cython.declare(cython.Py_ssize_t, 0)


@cython.final
@cython.no_gc
@cython.cclass
class CellLoan:
    """The owner's side. `terms` are the arguments of `borrow`, after the descriptor."""

    def forget_descriptor(self) -> None:
        self.descriptor = None

    def is_over(self) -> bool:
        if self.generation != fork.generation:
            return True
        lock(address(arenas.guard))
        # While the heap's record of the loan refers to the borrower, the arena exists.
        is_over: cython.bint = (
            self.borrower.references == 1
            or load(self.arena.header.returned + self.word) == self.lent
            or is_unlocked(self.arena.fd, self.borrower.mark)
        )
        unlock(address(arenas.guard))
        return is_over

    def __dealloc__(self) -> None:
        self.descriptor = None
        if self.borrower != NULL and self.generation == fork.generation:
            lock(address(arenas.guard))
            exported.end_borrower(self.borrower)
            unlock(address(arenas.guard))


def lend(addr: uint64_t) -> CellLoan | None:
    """Lends the cell at that address, which the caller holds. Returns None if it cannot."""
    made: CellLoan = CellLoan.__new__(CellLoan)
    loan: pointer[Loan] = NULL
    fd: cython.int = -1
    lock(address(arenas.guard))
    cell: pointer[Cell] = arenas.find(cast(p_char, addr))
    borrower: pointer[Borrower] = exported.open_borrower() if cell != NULL else NULL
    if borrower != NULL:
        made.borrower, made.arena, made.generation = borrower, cell.arena, fork.generation
        fd = exported.marked_descriptor(borrower, cell.arena)
        fd = -1 if borrower.unmarked else fd
    if fd >= 0:
        loan = exported.lend(borrower, cell)
    if loan != NULL:
        made.word, made.lent = loan.word, loan.lent
    unlock(address(arenas.guard))
    if fd >= 0:
        made.descriptor = OwnedDescriptor(fd)
    if loan == NULL:
        return None
    made.terms = cell.data - cast(p_char, cell.arena.header), cell.size, made.word, made.lent
    return made


def bequeath(addr: uint64_t) -> tuple | None:
    """Returns the descriptor, address and length of the arena at that address, for a new process.

    As after a fork, the cells that are in use there now will never be reused.
    """
    lock(address(arenas.guard))
    cell: pointer[Cell] = arenas.find(cast(p_char, addr))
    unlock(address(arenas.guard))
    if cell == NULL:
        return None
    add(address(cell.arena.header.forks), 1)
    return cell.arena.fd, cast(uint64_t, cell.arena.header), cell.arena.length


@cython.final
@cython.no_gc
@cython.cclass
class ArenaMapping:
    """Part of another process's arena, as a buffer. It needs no descriptor to stay open."""

    def __cinit__(self, fd: cython.int, offset: uint64_t, length: uint64_t) -> None:
        self.skipped, self.length = offset % PAGE, length
        self.memory = map_part(fd, offset - self.skipped, length + self.skipped)
        if self.memory == NULL:
            raise MemoryError(f"cannot map {length} bytes of a shared array")
        self.start = cast(uint64_t, self.memory) + self.skipped

    def __getbuffer__(self, view: pointer[cython.Py_buffer], flags: cython.int) -> None:
        PyBuffer_FillInfo(view, self, self.memory + self.skipped, self.length, False, flags)

    def __dealloc__(self) -> None:
        global mapped_loans
        if self.memory != NULL:
            mman.munmap(self.memory, self.length + self.skipped)
        if self.header == NULL:
            return
        mapped_loans -= 1
        if self.generation == fork.generation:
            if self.forks != forks:  # a child may still see the cell
                add(address(self.header.forks), 1)
            replace(self.header.returned + self.word, self.lent - 1, self.lent)
            arenas.wake_pool(self.header)
        mman.munmap(self.header, HEADER_SIZE)


def borrow(
    fd: cython.int, offset: uint64_t, length: uint64_t, word: uint32_t, lent: uint32_t
) -> ArenaMapping:
    """Maps a lent cell, which goes back to its owner when the result is dropped."""
    global mapped_loans
    forks_before = forks
    made = ArenaMapping(fd, offset, length)
    made.word, made.lent, made.generation, made.forks = word, lent, fork.generation, forks_before
    made.header = cast(pointer[Header], map_shared(fd, HEADER_SIZE, True))
    if made.header == NULL:
        raise MemoryError(f"cannot map {HEADER_SIZE} bytes of a shared array's arena")
    mapped_loans += 1
    return made


def count_borrowed() -> int:
    return mapped_loans


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_fork() -> cython.void:
    global forks
    forks += 1


pthread_atfork(count_fork, NULL, NULL)
