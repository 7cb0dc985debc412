from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.host.arenas cimport Arena, Header, Borrower

cdef class CellLoan:
    cdef Borrower* borrower
    cdef Arena* arena
    cdef uint32_t generation
    cdef uint32_t word
    cdef uint32_t lent
    cdef readonly object descriptor
    cdef readonly tuple terms

cdef class ArenaMapping:
    cdef char* memory
    cdef uint64_t skipped
    cdef readonly uint64_t start
    cdef readonly uint64_t length
    cdef Header* header  # mapped only for a loan
    cdef uint32_t word
    cdef uint32_t lent
    cdef uint32_t generation
    cdef uint64_t forks
