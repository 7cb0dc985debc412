from libc.stdint cimport int64_t, uint64_t
from pinwire._codec.packed cimport Parcel
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.cache.interval_tree cimport Index, Range
from pinwire._protocol.channel cimport Op
from pinwire._protocol.match_queue cimport List, Node

cdef struct Span:
    Range range
    Op* op
    Piece* piece

cdef struct Side:
    List entries
    Index spans

cdef struct Entry:
    Node node
    Side* side  # NULL unless it is listed
    Op* op
    void* channel
    int64_t since
    Piece* pieces
    uint64_t count
    Span* spans  # NULL until they are in the index
    uint64_t span_count

cdef Side sends, receives

cdef void add(Entry* entry, Side* side) noexcept
cdef void remove(Entry* entry) noexcept
cdef int doubt_overlaps(Parcel parcel, Side* side) except -1
cdef Op* find_overlap(Piece* piece, Side* side) except? NULL

cdef int index_new(Side* side) except -1
cdef void in_child() noexcept nogil
