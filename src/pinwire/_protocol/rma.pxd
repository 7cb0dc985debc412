from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.rows cimport Choice
from pinwire._protocol.rndv.source_map cimport Record
from pinwire._protocol.channel cimport Channel, Envelope, Op
from pinwire._transport.mr_set cimport Reach

# Ask.verb
cdef enum:
    READ
    READ_BY_OFFER  # the reader's arrays are on a device
    WRITE          # the message's payload is what to write

# The table of a request, which its index follows if `listed`.
cdef struct Ask:
    uint8_t verb
    uint8_t listed
    uint8_t unused[2]
    uint32_t window
    char secret[16]
    int64_t start
    int64_t step
    int64_t count

# The table of an answer is one of these, in 8 bytes.
cdef enum:
    SERVED
    NOT_OPEN
    NOT_SERVED

# Like arrays, for one-sided access.
cdef struct Pools:
    Piece* pools
    uint64_t count
    int64_t rows
    bint on_device
    Piece* spans  # NULL unless all are shared
    Record* records
    uint64_t record_count
    Reach* shown   # what a remote peer may read, or NULL
    Reach* target  # and what this side may read into

cdef struct Exposed:
    Pools* arrays
    char secret[16]
    bint writable
    Buffer storages

cdef struct Job:
    Op op
    Exposed* window
    Envelope* request  # of a read, for its index
    Buffer pieces
    Buffer meta

cdef void serve(Channel channel) noexcept nogil
cdef void revoke(Channel channel, uint32_t slot) noexcept nogil
cdef void end_reads(Channel channel) noexcept nogil
cdef void end(Channel channel) noexcept nogil
cdef bint load(
    Channel channel, Op* op, Buffer* meta, Pools* arrays, Choice* choice, Piece* pieces,
    uint64_t nbytes
) noexcept nogil

cdef void start(Channel channel, Envelope* envelope) noexcept nogil
cdef int look_up(Channel channel, Job* job, Envelope* envelope, Choice* choice) noexcept nogil
cdef void answer(Channel channel, Job* job, int status, Choice* choice, int64_t size) noexcept nogil
cdef int place(Op* op, Envelope* envelope, uint64_t most_kept) noexcept nogil
cdef void withdraw(Channel channel, Job* job, int error) noexcept nogil
cdef void reap(Channel channel) noexcept nogil
