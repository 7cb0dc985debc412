# Defines an operation (a send or a receive) and the envelope of an incoming message.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from pinwire._devices.engine cimport Event
from pinwire._linux.atomics cimport load
from pinwire._memory.array.layout cimport Cursor, Piece
from pinwire._memory.device.copiers cimport Failure
from pinwire._memory.host.imported cimport Bundle
from pinwire._protocol.match_queue cimport Node, Selector
from pinwire._protocol.wire cimport ControlFrame, map_size
from pinwire._transport.mr_set cimport MrTable
from pinwire._util.buffer cimport Buffer
from pinwire._util.debug cimport check
from posix.uio cimport iovec

# How an operation ended, or why a channel did.
cdef enum:
    OK
    CLOSED_HERE
    PEER_CLOSED
    PEER_LOST
    MALFORMED
    CANCELLED
    SENDER_WITHDREW   # the sender withdrew a message that a probe had claimed
    MISMATCH          # the message does not fit and is too large to keep; the sender is told
    PATH_REFUSED      # `strict` forbids the fallback
    TOO_LARGE         # the message stays queued
    NO_MEMORY         # the message stays queued
    NO_ROOM           # there is no memory to queue an earlier message; it stays in its lane
    NO_MAPPING        # as NO_ROOM, but its shared memory cannot be mapped
    NO_FILES          # as NO_ROOM, but the descriptor limit has been reached
    DEVICE_FAILED     # a local device failed; a message being received stays queued
    PEER_FAILED       # a window's owner could not serve the request
    REVOKED
    NO_LOAN           # an arena could not record one more view
    MOVED             # a framework has moved or freed the memory
    NO_DEVICE_TARGET  # from a PlaceFunction: the message needs device memory first

# The paths that `Status.path` names.
cdef enum:
    VIA_INLINE
    VIA_EAGER
    VIA_STREAM
    VIA_GET
    VIA_PUT
    VIA_MAPPING
    VIA_VIEW
    VIA_IPC
    VIA_BOUNCE
    VIA_SOCKET
    VIA_FABRIC
    PATHS

# The states of an operation. It starts and ends in FINISHED, and can go there from any other.
#
#   send:     [DEFERRED ->] WAITING [-> RTS_SENT <-> CTS_RECEIVED]
#   receive:  POSTED -> RECEIVING_EAGER
#             POSTED [-> NEEDS_DEVICE_MEMORY] [-> DEFERRED_RECEIVE] -> MATCHED -> TRANSFERRING
#
# A receive whose sender withdraws the message goes back to POSTED.
cdef enum:
    FINISHED
    DEFERRED             # it waits for its events, or behind a send that does
    WAITING              # it is in the outbox
    RTS_SENT             # it waits for a receive
    CTS_RECEIVED         # a receive has begun to take it
    POSTED               # it has no message
    RECEIVING_EAGER      # an eager message is arriving in its target
    NEEDS_DEVICE_MEMORY  # it waits for Python to allocate its target
    DEFERRED_RECEIVE     # it has its message, and waits for its events
    MATCHED              # it has its message, and waits for its turn to move the payload
    TRANSFERRING         # a RndvTransfer is moving the payload

# Holds a message from its first frame until it is received. The header follows the struct.
cdef struct Envelope:
    Node node
    uint64_t header_size
    uint64_t nbytes
    uint64_t viewed      # bytes of its views, which are no part of the payload
    Bundle* bundle
    void* proxies        # its nodes in the indexes
    int64_t queued_at
    Envelope* prev_held  # links in the circular list of held-back messages
    Envelope* next_held
    uint64_t capacity    # bytes allocated after the struct
    char* data           # the payload, if it is stored on this side
    Op* op               # the receive that is bound to it
    void* transfer       # the RndvTransfer that is moving its payload, or NULL
    uint64_t cost        # credit that the sender gets back
    uint64_t address
    uint64_t runs
    uint32_t slot
    uint32_t id
    uint16_t flags
    uint8_t space
    uint8_t path
    uint8_t at_sender    # the payload is still with the sender
    uint8_t queued
    uint8_t claimed      # owned by a probe, and not by the channel
    uint8_t error        # why a claimed message can no longer be received
    uint8_t owns_data

# Points the receive's cursor at where a payload is to go, which may be on a device only if the
# payload is still with the sender. It runs without the GIL, perhaps more than once. A message that
# does not fit is kept if it has at most `max_kept` bytes. Returns OK, MISMATCH, NO_DEVICE_TARGET
# or the error.
ctypedef int (*PlaceFunction)(Op* op, Envelope* envelope, uint64_t max_kept) noexcept nogil

# Runs once after an operation has finished, without the GIL and without any channel's lock, on
# whichever thread finished it. It may post operations, this one included, but must not wait.
ctypedef void (*CompletionHook)(Op* op) noexcept nogil

# Lists an unfinished send by its tag, for a later one to replace.
cdef struct Replaceable:
    Node node
    Op* op

cdef struct SendPart:
    bint sync
    bint is_rndv
    bint replaces      # see replace.py
    bint writable      # the peer may write to its views
    char* header
    uint64_t header_size
    uint64_t map_size  # the size of the source map that ends the header
    uint64_t written   # bytes written of the header and, if eager, of the payload
    Piece* staging     # host memory that takes a small payload after its events, or NULL
    Piece* lent        # the shared arrays: the views or, if there are none, the payload
    uint64_t lent_count
    uint64_t lent_written
    int* descriptors   # to be passed ahead of the message
    uint32_t descriptor_count
    uint32_t descriptors_written
    # The remaining fields are used only by a rendezvous. See rndv/sender.py.
    uint32_t slot
    uint32_t id
    iovec* runs
    bint reads_allowed  # a remote peer may read the payload during `epoch`
    int64_t epoch
    bint is_streaming   # it is in the channel's `streams`
    ControlFrame cts    # the latest CTS, with its offset advanced past what has been sent
    uint64_t cts_end    # the offset at which that CTS has been served
    Replaceable replaceable

cdef struct ReceivePart:
    Selector selector
    PlaceFunction place
    void* context      # for `place`
    Envelope* envelope
    Envelope* spare    # kept from an earlier receive, to save an allocation
    MrTable* mr_table  # the target's memory registrations, or NULL
    int refusal        # what `place` returned
    bint fills         # the caller gave a target to fill

# The channel touches neither an operation nor its memory once it is FINISHED. One that has a
# completion hook must stay as it is until that hook is called.
cdef struct Op:
    Node node
    uint32_t state
    int error
    int path
    int fallback
    int space
    bint held               # `owner` is kept alive until it is taken from `Channel.retired`
    bint orphaned           # nobody will ask for its result
    void* owner
    CompletionHook on_done  # or NULL
    Buffer* storages        # the storages of its tensors, which must not move, or NULL
    Cursor cursor
    uint64_t nbytes
    uint64_t viewed
    bint on_device          # some of the cursor's pieces are in device memory
    bint bounced            # some of the bytes start or end in device memory
    Failure failure
    void* event             # the first Event to complete before its memory is touched, or NULL
    SendPart send
    ReceivePart recv


cdef inline void reset(Op* op, int space) noexcept nogil:
    # Readies a finished or zeroed operation for its next use. It keeps its tag, its owner and its
    # spare envelope, and the caller sets its memory and its header or selector.
    check(op.state == FINISHED, "only a finished operation is reset")
    op.space, op.error, op.fallback, op.viewed = space, OK, 0, 0
    op.orphaned = op.on_device = op.bounced = False
    op.on_done, op.event, op.failure.outcome.call = NULL, NULL, NULL
    op.send.sync = op.send.is_rndv = op.send.replaces = op.send.writable = False
    op.send.descriptor_count = op.send.descriptors_written = 0
    op.send.map_size = op.send.written = op.send.lent_count = op.send.lent_written = 0
    op.send.staging, op.recv.mr_table, op.recv.refusal, op.recv.fills = NULL, NULL, OK, False


cdef inline bint is_finished(Op* op) noexcept nogil:
    return load(&op.state) == FINISHED


cdef inline bint is_pending_receive(Op* op) noexcept nogil:
    return op.state == POSTED or has_message(op)


cdef inline bint has_message(Op* op) noexcept nogil:
    return op.state in (
        RECEIVING_EAGER, NEEDS_DEVICE_MEMORY, DEFERRED_RECEIVE, MATCHED, TRANSFERRING
    )


cdef inline void await_events(Op* op, Event chain) noexcept:
    # The caller keeps the chain alive for as long as the operation.
    op.event = NULL if chain is None else <void*>chain


cdef inline char* header_of(Envelope* envelope) noexcept nogil:
    return <char*>(envelope + 1)


cdef inline uint64_t arrays_size(Envelope* envelope) noexcept nogil:
    # The part of the header that describes the arrays, which is all but the source map.
    return envelope.header_size - map_size(envelope.flags, envelope.address)
