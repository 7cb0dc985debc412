from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._linux.atomics cimport Mutex, load, swap
from pinwire._linux.syscalls cimport futex_wake
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece

cdef enum:
    # The number of counters in `Header.returned`. Each loan uses one, called its word.
    WORDS = (1 << 20) - 32
    NO_WORD = 0x7FFFFFFF   # marks an array that is only copied from, and so needs no loan
    MAX_SHARED_PAGE = 2 << 20  # a larger huge page would waste too much on one array
    MAX_SHARERS = 8
    HEADER_SIZE = 4 << 20  # address space only: just the pages in use take memory

# The start of an arena. Readers write to it directly, so they can do so after a disconnect.
cdef struct Header:
    uint32_t forks   # counts forks by any process that could see a cell
    uint32_t wanted  # a futex word, set while a pool waits for a free cell
    uint32_t epoch   # starts at 1, and goes up whenever pages are freed; see pinning.py
    char padding[116]
    uint32_t returned[<int>WORDS]  # for each loan, how often the reader has released the cell

# The owner's record of one peer that reads its arenas. It outlives the connection for as long as a
# loan or an arena refers to it.
cdef struct Borrower:
    uint32_t references
    uint32_t ended
    uint32_t has_freed
    bint unmarked     # the peer got a descriptor without a lock, so its exit cannot be seen
    int64_t mark      # the byte on which the peer's descriptors of the arenas hold a lock
    Buffer freed  # the generations of destroyed arenas that the peer has yet to be told of

# Counts how often one cell has been lent to one reader.
cdef struct Loan:
    Loan* next
    Borrower* borrower
    uint32_t word
    uint32_t lent

cdef enum:
    UNUSED   # in no list
    VACANT   # free, and has no pages
    IDLE     # free, and still has its pages
    HELD
    LENT     # the local holder has dropped it, but a reader still has it
    ORPHANED # as LENT, but the connection to that reader has ended
    FREEING   # queued to have its pages freed

cdef struct Cell:
    Cell* prev  # the lists are circular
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
    uint64_t started  # how many cells have ever been used
    uint64_t busy     # counts cells that are held, lent, idle or doomed, plus waiting threads
    bint draining     # has a cell that can never be reused, so it closes once `busy` is 0
    uint32_t words
    Loan* spare_loans
    uint64_t loans  # how many loans are in use
    Buffer readers    # a Borrower for each peer that was sent this arena

cdef Mutex guard
cdef uint64_t count  # the number of arenas, which may be read without the lock

cdef int create(uint64_t cell_size, uint64_t cells, Arena** made) noexcept nogil
cdef void destroy(Arena* arena) noexcept nogil
cdef bint enlist(Arena* arena) noexcept nogil
cdef void strike(Arena* arena) noexcept nogil
cdef int commit(Cell* cell, uint64_t most) noexcept nogil
cdef bint take_huge_pages(Cell* cell, uint64_t most) noexcept nogil
cdef bint can_share_huge_page(Cell* cell) noexcept nogil
cdef void share_huge_page(Cell* cell) noexcept nogil
cdef void punch(Cell* cell) noexcept nogil
cdef Cell* find(char* address) noexcept nogil
cdef Cell* cell_of(Piece* piece) noexcept nogil
cdef void note_fork() noexcept nogil
cdef void forget_all() noexcept nogil

cdef int take_pages(int fd, uint64_t offset, uint64_t length) noexcept nogil
cdef void drop_borrower(Borrower* borrower) noexcept nogil


cdef inline void wake_pool(Header* header) noexcept nogil:
    if load(&header.wanted) and swap(&header.wanted, 0):
        futex_wake(&header.wanted)
