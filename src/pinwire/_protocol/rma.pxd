from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.rows cimport RowSelection
from pinwire._protocol.rndv.source_map cimport DeviceAllocation
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._transport.mr_set cimport MrTable

# RmaRequest.verb
cdef enum:
    READ
    READ_BY_RNDV  # the reader's arrays are on a device
    WRITE         # the message's payload is what to write

# The header of a request. If `listed` is set, the row indices follow it.
cdef struct RmaRequest:
    uint8_t verb
    uint8_t listed
    uint8_t unused[2]
    uint32_t window
    char secret[16]
    int64_t start
    int64_t step
    int64_t count

# The header of an answer is one of these values, in 8 bytes.
cdef enum:
    SERVED
    NOT_OPEN
    NOT_SERVED

# A set of arrays with the same number of rows, prepared for one-sided access.
cdef struct WindowArrays:
    Piece* pools
    uint64_t count
    int64_t rows
    bint on_device
    Piece* spans         # each array's shared memory, or NULL unless all are shared
    DeviceAllocation* records
    uint64_t record_count
    MrTable* remote_mrs  # the registrations that a remote peer may read, or NULL
    MrTable* target      # the registrations that this side may read into, or NULL

cdef struct Exposed:
    WindowArrays* arrays
    char secret[16]
    bint writable
    Buffer storages

cdef struct RmaOp:
    Op op
    Exposed* window
    Envelope* request  # the request, which is kept because it holds the row indices
    Buffer pieces
    Buffer header

cdef void serve(Channel channel) noexcept nogil
cdef void revoke(Channel channel, uint32_t slot) noexcept nogil
cdef void fail_reads(Channel channel) noexcept nogil
cdef void end(Channel channel) noexcept nogil
cdef bint load(
    Channel channel, Op* op, Buffer* header, WindowArrays* arrays, RowSelection* selection,
    Piece* pieces, uint64_t nbytes
) noexcept nogil
