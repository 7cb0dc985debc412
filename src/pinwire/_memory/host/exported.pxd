from libc.stdint cimport uint64_t
from pinwire._memory.host.arenas cimport Arena, Cell, Ledger, Loan

cdef Ledger* open_ledger() noexcept nogil
cdef void end_ledger(Ledger* ledger) noexcept nogil
cdef bint has_arena(Ledger* ledger, Arena* arena) noexcept nogil
cdef bint add_reader(Ledger* ledger, Arena* arena) noexcept nogil
cdef int marked_descriptor(Ledger* ledger, Arena* arena) noexcept nogil
cdef Loan* lend(Ledger* ledger, Cell* cell) noexcept nogil
cdef void revoke(Ledger* ledger, Cell* cell) noexcept nogil
cdef bint collect(Cell* cell) noexcept nogil
cdef void write_off(Cell* cell) noexcept nogil
cdef uint64_t take_freed(Ledger* ledger) noexcept nogil
