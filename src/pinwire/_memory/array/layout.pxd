from libc.stdint cimport int64_t, uint64_t
from pinwire._devices.engine cimport Rows
from pinwire._linux.memcpy cimport copy_cached, prefetch_to_l2
from posix.uio cimport iovec

cdef enum:
    MAX_AXES = 64
    AHEAD = 128           # how many runs ahead a strided copy prefetches
    MAX_NEIGHBOURS = 64  # the most consecutive indices that are merged into one stripe

cdef struct Axis:
    int64_t length
    int64_t stride

# The bytes of one array in C order: contiguous runs, repeated along the axes.
cdef struct Piece:
    char* base
    uint64_t nbytes  # may stop short of the whole array
    uint64_t run
    Axis* axes       # innermost first; NULL if there is one run
    int ndim
    int device       # 0 for the host; otherwise a number from device/registry.py
    int64_t* index   # if not NULL, the positions taken along one axis
    int indexed      # the axis that `index` selects along

# `count` contiguous runs of `run` bytes each, which start `step` bytes apart.
cdef struct Stripe:
    char* addr
    uint64_t run
    uint64_t count
    int64_t step

# A byte position in an array of pieces.
cdef struct Cursor:
    Piece* first
    Piece* piece
    uint64_t offset  # within `piece`

cdef enum Copy:
    GATHER
    GATHER_NONTEMPORAL
    SCATTER
    SCATTER_NONTEMPORAL

cdef int describe(
    Piece* piece, char* base, int64_t itemsize, int ndim, int64_t* shape, int64_t* strides
) except -1
cdef void copy(Cursor* cursor, char* flat, uint64_t size, Copy how) noexcept nogil
cdef void skip(Cursor* cursor, uint64_t size) noexcept nogil
cdef uint64_t list_runs(Cursor cursor, uint64_t size, iovec* runs, uint64_t* count) noexcept nogil
cdef uint64_t count_runs(Piece* pieces, uint64_t size) noexcept nogil
cdef uint64_t pair_rows(Cursor* target, Cursor* source, uint64_t size, Rows* rows) noexcept nogil
cdef void copy_between(
    Cursor* target, Cursor* source, uint64_t size, bint nontemporal
) noexcept nogil
cdef void copy_piece(Piece* target, Piece* source) noexcept nogil
cdef uint64_t extent_of(Piece* piece, int64_t* lowest) noexcept nogil
cdef bint lies_within(Piece* piece, char* first, uint64_t length) noexcept nogil
cdef bint are_alike_and_dense(Piece* target, Piece* source, int64_t* lowest) noexcept nogil
cdef bint find_strides(
    Piece* piece, int64_t itemsize, int ndim, int64_t* shape, int64_t* strides
) noexcept nogil

cdef extern from * nogil:
    bint overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)


cdef inline void set_flat(Piece* piece, char* base, uint64_t nbytes) noexcept nogil:
    piece.base = base
    piece.nbytes = piece.run = nbytes
    piece.axes = NULL
    piece.index = NULL
    piece.ndim = piece.device = 0


cdef inline void start(Cursor* cursor, Piece* pieces) noexcept nogil:
    cursor.first = cursor.piece = pieces
    cursor.offset = 0


cdef inline uint64_t left_in_piece(Cursor* cursor) noexcept nogil:
    # Moves to the piece that holds the next byte, which must exist, and returns its bytes left.
    while cursor.piece.nbytes == cursor.offset:
        cursor.piece += 1
        cursor.offset = 0
    return cursor.piece.nbytes - cursor.offset


cdef inline void copy_runs(Rows rows, size_t run) noexcept nogil:
    # Prefetch explicitly, since hardware prefetchers do not follow strides across pages.
    cdef bint gathers = rows.source_step != <int64_t>run
    cdef bint scatters = rows.target_step != <int64_t>run
    for _ in range(rows.count):
        if gathers:
            prefetch_to_l2(rows.source + AHEAD * rows.source_step)
        if scatters:
            prefetch_to_l2(rows.target + AHEAD * rows.target_step)
        copy_cached(rows.target, rows.source, run)
        rows.target += rows.target_step
        rows.source += rows.source_step
