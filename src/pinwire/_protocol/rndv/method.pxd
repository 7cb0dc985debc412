from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._memory.array.layout cimport Copy, Cursor, Piece
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.rndv.source_map cimport SourceMap
from pinwire._protocol.wire cimport METHODS, ControlFrame
from pinwire._util.buffer cimport Buffer

cdef enum:
    STEP = 2 << 20  # the most bytes that are copied while the lock is held once

# RndvTransfer.source: where the payload lies.
cdef enum:
    SOURCE_HERE     # in the envelope
    SOURCE_REMOTE   # on another host
    SOURCE_SHARED   # in shared arrays that are mapped here
    SOURCE_DEVICE   # at least partly in the sender's device memory
    SOURCE_PRIVATE  # in the sender's own host memory
    SOURCE_HIDDEN   # where only the sender can reach it

# What `applies` returns.
cdef enum:
    NO
    YES
    IF_FASTEST      # the tuner chooses among the methods that return this or the next
    LIKELY_FASTEST  # the first method that returns this is the tuner's first choice

# What `next_work` returns.
cdef enum:
    NO_WORK     # it waits for the peer
    LIGHT_WORK  # `step` is quick, and is called in every pass
    COPYING     # `step` copies, so it is called only in a HEAVY pass

# What `send` returns.
cdef enum:
    BLOCKED      # there was no room for any bytes
    SENT_SOME
    SENT_ALL     # it has sent all that the CTS asked for
    SEND_FAILED  # the device's copier has failed

# What a step of the receiver has achieved.
cdef struct Step:
    uint64_t size    # bytes that have landed
    bint falls_back  # the rest, from `RndvTransfer.moved` on, is to be streamed
    int reason       # why it falls back, or NO_FALLBACK if that is not to be reported

# The receiver's state for one payload that is moving.
cdef struct RndvTransfer:
    RndvTransfer* next
    Op* op
    Envelope* envelope
    int method
    uint32_t attempt    # numbers the latest CTS; answers to an earlier one are ignored
    uint32_t last_pass  # the pass in which it was last stepped
    uint64_t moved
    int64_t began       # the start time, or 0 if the tuner is not to time this transfer
    # What `select` has found out about the payload.
    int source
    int cma           # the `cma` setting that applies to it
    int cma_obstacle  # why CMA cannot move it, or NO_FALLBACK
    bint is_tuned     # no side has asked for a method, and it is worth timing
    uint64_t runs     # how many runs the more scattered side has, if it is tuned
    int tuner_key
    SourceMap peer_map
    Buffer remote_pieces
    Cursor remote     # the position in the source
    # The state for DATA frames, which any method may ask for.
    bint streaming
    uint64_t stream_end
    Copy scatter
    int fallback          # why the last method gave up, which the sender is told
    bint is_committed     # the sender may finish without a FIN, so a restart is impossible
    uint64_t scratch[20]  # the method's own state, zeroed when it starts
    # An internal receive that replaces a withdrawn one, so that the transfer can go on.
    Op salvage
    Piece salvage_piece

cdef class Method:
    cdef int number
    cdef int path
    cdef bint reads_source

    cdef int applies(self, Channel channel, RndvTransfer* transfer) noexcept nogil
    cdef Step start(self, Channel channel, RndvTransfer* transfer) noexcept nogil
    cdef int next_work(self, Channel channel, RndvTransfer* transfer) noexcept nogil
    cdef Step step(self, Channel channel, RndvTransfer* transfer) noexcept nogil
    cdef Step on_control(
        self, Channel channel, RndvTransfer* transfer, ControlFrame* control
    ) noexcept nogil
    cdef int confirm(self, Channel channel, RndvTransfer* transfer) noexcept nogil
    cdef void abort(self, Channel channel, RndvTransfer* transfer) noexcept nogil

    cdef const char* check_cts(self, Channel channel, Op* op, ControlFrame* cts) noexcept nogil
    cdef bint sends(self, ControlFrame* cts) noexcept nogil
    cdef int send(self, Channel channel, Op* op, int chunks) noexcept nogil

cdef void* methods[<int>METHODS]  # each Method, by its number

cdef int install(Method method, int number, int path) except -1
cdef ControlFrame next_control(Channel channel, RndvTransfer* transfer, int kind) noexcept nogil
cdef void send_cts(
    Channel channel, RndvTransfer* transfer, int method, uint64_t size
) noexcept nogil


cdef inline Step landed(uint64_t size) noexcept nogil:
    return Step(size, False, 0)


cdef inline Step fall_back(int reason) noexcept nogil:
    return Step(0, True, reason)


cdef inline uint64_t remaining(RndvTransfer* transfer) noexcept nogil:
    return transfer.op.nbytes - transfer.moved
