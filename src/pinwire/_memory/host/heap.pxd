from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.host.arenas cimport Arena, Cell

cdef enum:
    MIN_BITS = 6
    SIZES = 56                 # the number of size classes, each a power of two
    MAX_IDLE_BYTES = 256 << 20
    MIN_ARENA = 2 << 20
    MAX_ARENA = 1 << 30    # exceeded only if one cell or one pool needs more
    MAX_CELLS = 1 << 16

# The cells of one size. Each list is circular, and its head is the oldest cell.
cdef struct SizeClass:
    SizeClass* next
    uint64_t cell_size
    Cell* idle
    Cell* lent
    Cell* vacant
    Arena* newest
    uint64_t arenas
    uint64_t used    # how many cells are held or lent
    uint64_t limit   # the most cells that a pool may use, or 0 outside a pool
    bint closed

# The eventfd that wakes the progress thread so that it calls `tick`, or -1 without that thread.
cdef int timer

cdef SizeClass* size_class_for(uint64_t size) noexcept nogil
cdef SizeClass* open_size_class(uint64_t size, uint64_t limit) noexcept nogil
cdef void close_size_class(SizeClass* size_class) noexcept nogil
cdef int take(SizeClass* size_class, uint64_t size, Cell** taken) noexcept nogil
cdef void drop(Cell* cell) noexcept nogil
cdef void wait(SizeClass* size_class, int64_t ns) noexcept nogil
cdef void tick(int64_t idle_before) noexcept nogil
