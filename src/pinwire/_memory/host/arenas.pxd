from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._linux.atomics cimport Mutex, load, swap
from pinwire._linux.syscalls cimport futex_wake
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece

cdef enum:
    WORDS = (1 << 20) - 32
    NO_WORD = 0x7FFFFFFF   # for an array that is only copied from, and so needs no loan
    HEADER_SIZE = 4 << 20  # of address space: only the pages in use take memory

# The start of an arena. Readers write to it, and need no connection for that.
cdef struct Header:
    uint32_t forks   # by any process that could see a cell
    uint32_t wanted  # a pool waits for a cell; also the futex
    uint32_t epoch   # from 1, and counted up after pages have been given back; see pinning.py
    char padding[116]
    uint32_t returned[<int>WORDS]  # for each loan, how often the reader has let go

# What one peer has been lent. It outlives the connection while loans name it.
cdef struct Ledger:
    uint32_t references
    uint32_t ended
    uint32_t has_freed
    bint unmarked     # it was given an arena without a mark
    int64_t mark      # the byte that its descriptors of the arenas hold a lock on
    Buffer freed  # generations of arenas that the peer has mapped, and that are gone

# One cell and one reader.
cdef struct Loan:
    Loan* next
    Ledger* ledger
    uint32_t word
    uint32_t lent

cdef enum:
    UNUSED   # in no list
    VACANT   # without pages
    IDLE     # with pages
    HELD
    LENT     # its holder has gone, but a reader has not
    ORPHANED # likewise, and no connection leads to that reader
    DOOMED   # about to lose its pages

cdef struct Cell:
    Cell* prev  # a circle
    Cell* next
    Arena* arena
    char* data
    Loan* loans
    uint64_t size
    uint64_t committed
    int64_t idle_since
    uint32_t forks
    int state

cdef struct Arena:
    Header* header
    uint64_t length
    uint64_t generation
    int fd
    void* size_class
    Cell* cells
    uint64_t cell_size
    uint64_t count
    uint64_t started  # cells that have ever been used
    uint64_t busy     # cells that are neither unused nor vacant, and waiters
    bint draining     # it holds a cell that can never be used again, and is closed when it can be
    uint32_t words
    Loan* spare_loans
    uint64_t loans  # that are not spare
    Buffer readers    # the ledgers whose peers have it

cdef Mutex guard
cdef uint64_t count  # of arenas; may be read without the lock

cdef int create(uint64_t cell_size, uint64_t cells, Arena** made) noexcept nogil
cdef void destroy(Arena* arena) noexcept nogil
cdef bint enlist(Arena* arena) noexcept nogil
cdef void strike(Arena* arena) noexcept nogil
cdef int commit(Cell* cell, uint64_t most) noexcept nogil
cdef bint take_huge_pages(Cell* cell, uint64_t most) noexcept nogil
cdef void punch(Cell* cell) noexcept nogil
cdef Cell* find(char* address) noexcept nogil
cdef Cell* cell_of(Piece* piece) noexcept nogil
cdef void note_fork() noexcept nogil
cdef void forget_all() noexcept nogil

cdef int take_pages(int fd, uint64_t offset, uint64_t length) noexcept nogil
cdef void drop_ledger(Ledger* ledger) noexcept nogil


cdef inline void wake_pool(Header* header) noexcept nogil:
    if load(&header.wanted) and swap(&header.wanted, 0):
        futex_wake(&header.wanted)
