from libc.stdint cimport uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.cache.mappings cimport IpcCache, Key, Mapping
from pinwire._memory.array.layout cimport Piece

cdef enum:
    MAX_MAPPED = 256    # the most arenas of one peer that stay mapped when idle
    MAX_SOURCES = 65536

cdef struct PeerArena:
    Key key
    int fd

# The arenas that one peer has sent. A zeroed struct is an empty set.
cdef struct Imports:
    IpcCache* cache
    Buffer sources

cdef struct LoanTerms:
    uint32_t word
    bint is_provisional  # it is not to be returned unless it has been confirmed
    bint must_map

# One array in a peer's arena. Its axes follow the struct.
cdef struct Borrowed:
    Borrowed* prev  # links the arrays that Python has a view of
    Borrowed* next
    Mapping* mapping
    Piece piece
    LoanTerms terms
    uint64_t arena  # its arena's generation
    uint32_t references
    uint32_t generation
    bint seen

# The arrays that one message has borrowed, and the descriptors that came with it.
cdef struct Bundle:
    bint is_unmapped  # part of the payload could not be mapped, so `pieces` must not be used
    Buffer pieces
    Buffer items
    Buffer descriptors
    uint64_t count
    uint64_t nbytes

cdef int add_source(Imports* imports, Key* key, int fd) noexcept nogil
cdef void remove_source(Imports* imports, uint64_t generation) noexcept nogil
cdef void close_imports(Imports* imports) noexcept nogil
cdef int borrow(
    Imports* imports, uint64_t generation, LoanTerms terms, Piece* piece, Bundle** bundle
) noexcept nogil
cdef void confirm(Imports* imports, Bundle* bundle) noexcept nogil
cdef bint add_descriptor(Bundle** bundle, int fd) noexcept nogil
cdef void free_bundle(Bundle* bundle) noexcept nogil

cdef class ViewOwner:
    cdef Borrowed* borrowed

cdef ViewOwner see(Bundle* bundle, uint64_t number)


cdef inline Piece* pieces_of(Bundle* bundle) noexcept nogil:
    return <Piece*>bundle.pieces.data
