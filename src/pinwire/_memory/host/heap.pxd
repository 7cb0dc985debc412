from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.host.arenas cimport Arena, Cell

cdef enum:
    MIN_BITS = 6
    SIZES = 56                 # powers of two
    PAGE = 4096                # smaller cells share pages, which go only with their arena
    MAX_IDLE_BYTES = 256 << 20
    MIN_ARENA = 1 << 20
    MAX_ARENA = 1 << 30    # unless one cell or a pool is larger
    MAX_CELLS = 1 << 16

# Cells of one size. Each list is a circle, and points to its oldest.
cdef struct SizeClass:
    SizeClass* next
    uint64_t cell_size
    Cell* idle
    Cell* lent
    Cell* vacant
    Arena* newest
    uint64_t arenas
    uint64_t used    # held or lent
    uint64_t limit   # a pool's count, or 0
    bint closed

cdef int timer  # an eventfd that starts the calls of `tick`, or -1 if nothing makes them

cdef SizeClass* shelf_for(uint64_t size) noexcept nogil
cdef SizeClass* open_shelf(uint64_t size, uint64_t limit) noexcept nogil
cdef void close_shelf(SizeClass* size_class) noexcept nogil
cdef int take(SizeClass* size_class, uint64_t size, Cell** taken) noexcept nogil
cdef void drop(Cell* cell) noexcept nogil
cdef void wait(SizeClass* size_class, int64_t ns) noexcept nogil
cdef void tick(int64_t idle_before) noexcept nogil
