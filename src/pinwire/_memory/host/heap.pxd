from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.host.arenas cimport Arena, Cell

cdef enum:
    SMALLEST_BITS = 6
    SIZES = 56                 # powers of two
    PAGE = 4096                # smaller cells share pages, which go only with their arena
    MOST_IDLE_BYTES = 256 << 20
    SMALLEST_ARENA = 1 << 20
    LARGEST_ARENA = 1 << 30    # unless one cell or a pool is larger
    MOST_CELLS = 1 << 16

# Cells of one size. Each list is a circle, and points to its oldest.
cdef struct Shelf:
    Shelf* next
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

cdef Shelf* shelf_for(uint64_t size) noexcept nogil
cdef Shelf* open_shelf(uint64_t size, uint64_t limit) noexcept nogil
cdef void close_shelf(Shelf* shelf) noexcept nogil
cdef int take(Shelf* shelf, uint64_t size, Cell** taken) noexcept nogil
cdef void drop(Cell* cell) noexcept nogil
cdef void wait(Shelf* shelf, int64_t ns) noexcept nogil
cdef void tick(int64_t idle_before) noexcept nogil

cdef Cell* find_free(Shelf* shelf) noexcept nogil
cdef int grow(Shelf* shelf) noexcept nogil
cdef void collect(Shelf* shelf, uint64_t most) noexcept nogil
cdef void settle(Cell* cell) noexcept nogil
cdef void free_orphans() noexcept nogil
cdef bint was_forked(Cell* cell) noexcept nogil
cdef void drain(Arena* arena) noexcept nogil
cdef void limit_idle(Cell* spared) noexcept nogil
cdef void move(Cell* cell, int state) noexcept nogil
cdef Cell** list_for(Cell* cell) noexcept nogil
cdef void let_go(Arena* arena) noexcept nogil
cdef void unlock_and_tidy() noexcept nogil
cdef void before_fork() noexcept nogil
cdef void in_parent() noexcept nogil
cdef void in_child() noexcept nogil
