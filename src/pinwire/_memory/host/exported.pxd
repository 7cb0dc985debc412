from libc.stdint cimport uint64_t
from pinwire._memory.host.arenas cimport Arena, Cell, Borrower, Loan

cdef Borrower* open_borrower() noexcept nogil
cdef void end_borrower(Borrower* borrower) noexcept nogil
cdef bint has_arena(Borrower* borrower, Arena* arena) noexcept nogil
cdef bint add_reader(Borrower* borrower, Arena* arena) noexcept nogil
cdef int marked_descriptor(Borrower* borrower, Arena* arena) noexcept nogil
cdef Loan* lend(Borrower* borrower, Cell* cell) noexcept nogil
cdef void revoke(Borrower* borrower, Cell* cell) noexcept nogil
cdef bint collect(Cell* cell) noexcept nogil
cdef void write_off(Cell* cell) noexcept nogil
cdef uint64_t take_freed(Borrower* borrower) noexcept nogil
