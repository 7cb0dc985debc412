from libc.stdint cimport int64_t, uint64_t
from pinwire._codec.packed cimport Packed
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.cache.interval_tree cimport Index, Range
from pinwire._protocol.op cimport Op
from pinwire._protocol.match_queue cimport List, Node

cdef struct InFlightSpan:
    Range range
    Op* op
    Piece* piece

cdef struct InFlightSet:
    List entries
    Index spans

cdef struct InFlight:
    Node node
    InFlightSet* side  # NULL unless it is listed
    Op* op
    void* channel
    int64_t since
    Piece* pieces
    uint64_t count
    InFlightSpan* spans  # NULL until they are in the index
    uint64_t span_count

cdef InFlightSet sends, receives

cdef void add(InFlight* entry, InFlightSet* side) noexcept
cdef void remove(InFlight* entry) noexcept
cdef int mark_overlaps(Packed packed, InFlightSet* side) except -1
cdef Op* find_overlap(Piece* piece, InFlightSet* side) except? NULL
