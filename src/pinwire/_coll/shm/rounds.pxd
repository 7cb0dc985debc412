from libc.stdint cimport uint32_t, uint64_t
from pinwire._coll.communicator cimport Communicator
from pinwire._transport.shm.group_segment cimport BUFFER_SIZE, INLINE_SIZE, PAGE, slot_of

# The flags of a round. The lowest two are BY_MAPPING and BY_CMA, for a way that has failed.
cdef enum:
    MORE = 4       # this rank needs another round
    OFFERS = 8     # it has offered its memory to be read directly
    DECLINED = 16  # it could not read what was offered

cdef int synchronize(Communicator comm, uint32_t flags) noexcept nogil


cdef inline char* buffer_of(Communicator comm, int index, uint32_t round) noexcept nogil:
    return <char*>slot_of(comm.header, index) + PAGE + (round & 1) * BUFFER_SIZE


cdef inline char* box_of(Communicator comm, int index, uint32_t round, uint64_t size) noexcept nogil:
    if size <= INLINE_SIZE:
        return slot_of(comm.header, index).stamps[round & 1].data
    # Writing to a cache line that another core has read costs as much as fetching it. So two ranks
    # trade buffers at each use: each then writes to lines that it has just read.
    return buffer_of(comm, index ^ (round >> 1 & 1) if comm.local_count == 2 else index, round)


cdef inline char* outbox(Communicator comm, uint64_t size) noexcept nogil:
    # Where this rank writes for the coming round. The readers must give the same `size`.
    return box_of(comm, comm.index, comm.round + 1, size)


cdef inline char* inbox(Communicator comm, int index, uint64_t size) noexcept nogil:
    # What a rank of this host wrote for the latest round. It stays until this rank's next round.
    return box_of(comm, index, comm.round, size)


cdef inline uint64_t cell_for(Communicator comm, int index, uint64_t cell_size) noexcept nogil:
    # The offset of the part of a buffer that is for one reader.
    return 0 if comm.local_count == 2 else index * cell_size
