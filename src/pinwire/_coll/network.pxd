from libc.stdint cimport uint64_t
from pinwire._coll.call cimport Part
from pinwire._coll.communicator cimport Communicator, Schedule
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.op cimport Op

cdef enum:
    SEGMENT_SIZE = 1 << 20  # a reduction combines one segment while the next ones travel
    IN_FLIGHT = 4
    MESSAGES = 2 * <int>IN_FLIGHT
    MAX_CARRIED = 4096      # a reduction of up to this size travels with the check

# The first message of every collective, which compares the hosts' calls.
cdef struct Comparison:
    uint64_t hash
    uint64_t differs
    uint64_t balance
    uint64_t unused[5]
    char carried[<int>MAX_CARRIED]

# A send or a receive on a connection between hosts.
cdef struct HostMessage:
    Op op
    Piece piece
    Piece* pieces
    uint64_t nbytes
    uint64_t header     # the collective's number
    bint may_be_shorter

cdef int exchange(Communicator comm, int rank, Part* sent, Part* received) noexcept nogil
cdef int compare(Communicator comm, Comparison* check, int type, uint64_t size) noexcept nogil
cdef int allreduce(Communicator comm, int type, char* data, uint64_t size) noexcept nogil
cdef int broadcast(Communicator comm, int root, Part* part) noexcept nogil
cdef int allgather(Communicator comm, Part* parts) noexcept nogil
cdef bint join(Communicator comm, Part* parts, int first, int last, Part* joined) noexcept nogil
