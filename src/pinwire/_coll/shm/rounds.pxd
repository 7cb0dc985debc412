from libc.stdint cimport uint32_t, uint64_t
from pinwire._coll.communicator cimport Communicator
from pinwire._transport.shm.group_segment cimport BUFFER_SIZE, INLINE_SIZE, PAGE, RankSlot, slot_of

# The flags of a round. The lowest two are BY_MAPPING and BY_CMA, for a way that has failed.
cdef enum:
    MORE = 4       # this rank needs another round
    OFFERS = 8     # it has offered its memory to be read directly
    DECLINED = 16  # it could not read what was offered

cdef int synchronize(Communicator comm, uint32_t flags) noexcept nogil


cdef inline char* buffer_of(RankSlot* slot, uint32_t round, uint64_t size) noexcept nogil:
    if size <= INLINE_SIZE:
        return slot.stamps[round & 1].data
    return <char*>slot + PAGE + (round & 1) * BUFFER_SIZE


cdef inline char* outbox(Communicator comm, uint64_t size) noexcept nogil:
    # Where this rank writes for the coming round. The readers must give the same `size`.
    return buffer_of(comm.slot, comm.round + 1, size)


cdef inline char* inbox(Communicator comm, int index, uint64_t size) noexcept nogil:
    # What a rank of this host wrote for the latest round. It stays until this rank's next round.
    return buffer_of(slot_of(comm.header, index), comm.round, size)
