from libc.stdint cimport uint64_t
from pinwire._devices.engine cimport Engine
from pinwire._memory.cache.mappings cimport IpcCache, Key, Mapping

# What an allocation that is shared by descriptor has in the place of an IPC handle.
cdef struct Chunk:
    uint64_t segment_base    # of the range that the peer reserved for its chunks
    uint64_t segment_length  # 0 if it has none
    int fd                   # set by the receiver; -1 until the descriptor has come

# This process's reserved addresses for one segment of the peer's.
cdef struct Segment:
    void* engine
    uint64_t base, length  # in the peer
    char* address          # NULL if each chunk is mapped on its own
    bint has_tried         # to reserve the addresses
    uint64_t users
    # The peer's addresses whose unmapping is over once `releasing` has reached `ticket`.
    uint64_t closing_start, closing_end, ticket

cdef int acquire(IpcCache* cache, Key* key, Engine engine, int fd, Mapping** mapping) noexcept nogil
