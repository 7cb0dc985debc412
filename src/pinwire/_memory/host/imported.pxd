from libc.stdint cimport uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.cache.mappings cimport IpcCache, Key, Mapping
from pinwire._memory.array.layout cimport Axis, Piece

cdef enum:
    MOST_MAPPED = 256    # idle arenas of one peer
    MOST_SOURCES = 65536

cdef struct Source:
    Key key
    int fd

# The arenas that one peer has given. All zeros is none.
cdef struct Imports:
    IpcCache* cache
    Buffer sources

# One array in a peer's arena. Its axes follow the struct.
cdef struct Borrowed:
    Borrowed* prev  # among those that Python can see
    Borrowed* next
    Mapping* mapping
    Piece piece
    uint32_t word
    uint32_t references
    uint32_t generation
    bint seen

# What one message has borrowed.
cdef struct Bundle:
    bint is_unmapped  # some of a payload could not be mapped, so its pieces are not to be used
    Buffer pieces
    Buffer items
    uint64_t count
    uint64_t nbytes

cdef int add_source(Imports* imports, Key* key, int fd) noexcept nogil
cdef void remove_source(Imports* imports, uint64_t generation) noexcept nogil
cdef void close_imports(Imports* imports) noexcept nogil
cdef int borrow(
    Imports* imports, uint64_t generation, uint32_t word, Piece* piece, Bundle** bundle
) noexcept nogil
cdef void free_bundle(Bundle* bundle) noexcept nogil

cdef class Sight:
    cdef Borrowed* borrowed

cdef Sight see(Bundle* bundle, uint64_t number)

cdef Source* find_source(Imports* imports, uint64_t generation) noexcept nogil
cdef bint read_all(int fd, char* place, uint64_t size, uint64_t offset) noexcept nogil
cdef void return_unmapped(int fd, uint32_t word) noexcept nogil
cdef bint add_to(Bundle** bundle, Borrowed* borrowed) noexcept nogil
cdef void let_go(Borrowed* borrowed) noexcept nogil
cdef int open_arena(void* source, Key* key, char** place) noexcept nogil
cdef void close_arena(void* source, Key* key, char* place) noexcept nogil
cdef void pass_on(bint inherited) noexcept nogil
cdef void before_fork() noexcept nogil
cdef void in_parent() noexcept nogil
cdef void in_child() noexcept nogil


cdef inline Piece* pieces_of(Bundle* bundle) noexcept nogil:
    return <Piece*>bundle.pieces.data
