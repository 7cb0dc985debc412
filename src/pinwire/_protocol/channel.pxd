from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._devices.engine cimport Event
from pinwire._linux.atomics cimport Mutex, load
from pinwire._memory.host.arenas cimport Ledger
from pinwire._memory.host.imported cimport Bundle, Imports
from pinwire._util.buffer cimport Buffer
from pinwire._memory.cache.lru cimport Stats
from pinwire._memory.device.copiers cimport Failure, Copier
from pinwire._memory.cache.mappings cimport IpcCache
from pinwire._memory.array.layout cimport Cursor, Piece
from pinwire._protocol.rndv.source_map cimport SourceMap
from pinwire._protocol.wire cimport (
    FALLBACKS, GET, MAX_INLINE, PUT, SPACES, STAGE, ControlFrame, RemoteRun, map_size
)
from pinwire._protocol.match_queue cimport List, Node, Queue, Selector, Tag
from pinwire._protocol.rndv.tuner cimport Tuner
from pinwire._transport.mr_set cimport MrTable
from pinwire._transport.link cimport Link
from posix.uio cimport iovec

# How an operation ended, or why a channel did.
cdef enum:
    OK
    CLOSED_HERE
    PEER_CLOSED
    PEER_LOST
    MALFORMED
    CANCELLED
    SENDER_WITHDREW  # a claimed message
    MISMATCH         # and too large to keep, so the sender is told
    PATH_REFUSED     # `strict`
    TOO_LARGE        # the message stays queued
    NO_MEMORY        # the message stays queued
    NO_ROOM          # no memory to queue an earlier message, which stays in its lane
    NO_MAPPING       # likewise, for its shared memory
    NO_FILES         # likewise, at the descriptor limit
    DEVICE_FAILED    # here; a message that was being received stays queued
    PEER_FAILED      # a window's owner could not serve the request
    REVOKED
    NO_LOAN          # an arena could not record one more view
    MOVED            # a framework has moved or freed the memory
    NO_DEVICE_TARGET       # from a Placer: the message needs device memory first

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

# Where an operation is.
cdef enum:
    FINISHED
    DEFERRED  # a send that waits for its events, or behind one that does
    WAITING   # a send in the outbox
    RTS_SENT   # a send that waits for a receive
    CTS_RECEIVED  # a send that a receive has begun to take
    POSTED    # a receive without a message
    RECEIVING_EAGER   # a receive that an eager message is arriving in
    MATCHED   # a receive in the list of transfers
    NEEDS_DEVICE_MEMORY     # a receive that waits for Python to allocate its device memory
    DEFERRED_RECEIVE  # it has its message, and waits for its events

# A message from its first frame until it is received. The table follows the struct.
cdef struct Envelope:
    Node node
    uint64_t header_size
    uint64_t nbytes
    uint64_t viewed    # bytes of its views, which are no part of the payload
    Bundle* bundle
    void* proxies      # its nodes in the indexes
    int64_t queued_at
    Envelope* prev_held  # a circle of those to fetch
    Envelope* next_held
    uint64_t capacity  # of what follows the struct
    char* data         # the payload, where it waits on this side
    Op* op             # the receive that has it
    uint64_t cost      # credit that the sender gets back
    uint64_t address
    uint64_t runs
    uint32_t slot
    uint32_t id
    uint8_t space
    uint8_t flags
    uint8_t path
    uint8_t at_sender    # the payload is still with the sender
    uint8_t queued
    uint8_t claimed    # owned by a probe, and not by the channel
    uint8_t error      # why a claimed message can no longer be had
    uint8_t owns_data

# Points the receive's cursor at where a payload is to go, which may be on a device only if the
# message is on offer. Runs without the GIL, perhaps more than once. A message that does not fit is
# kept if it has at most `max_kept` bytes. Returns OK, MISMATCH, NO_DEVICE_TARGET or the error.
ctypedef int (*PlaceFunction)(Op* op, Envelope* envelope, uint64_t max_kept) noexcept nogil

# A send or a receive. The channel touches neither it nor its memory once it is FINISHED.
cdef struct Op:
    Node node
    uint32_t state
    int error
    int path
    int fallback
    int space
    bint held     # its owner is kept alive for it, and is to be let go from the retired list
    bint orphaned # nobody will ask for its result
    void* owner
    Buffer* storages  # of its tensors, which must not move; or NULL
    Cursor cursor
    uint64_t nbytes
    uint64_t viewed
    bint on_device  # the cursor has pieces there
    bint bounced    # some of the bytes start or end there
    Failure failure
    void* event     # the first Event that has to complete before its memory is touched, or NULL
    # Sends
    Piece* staging  # host memory that a small payload is copied to after its events, or NULL
    bint sync
    bint is_rndv
    char* header
    uint64_t header_size
    uint64_t map_size
    uint64_t written  # of the table and, if eager, the payload
    uint32_t slot
    uint32_t id
    iovec* runs
    Piece* lent       # the views or, if there are none, the payload
    uint64_t lent_count
    uint64_t lent_written
    bint reads_allowed     # a remote peer may be reading it, in this epoch of the link
    int64_t epoch
    # Receives
    MrTable* reach      # the target's registrations, or NULL
    Selector selector
    PlaceFunction place
    void* context
    Envelope* envelope
    Envelope* spare
    int refusal
    bint fills  # it has a target

# A queue whose nodes have their tags under one mask.
cdef struct Masked:
    Queue queue
    Tag mask
    Masked* next

cdef struct Matcher:
    Queue messages
    Masked* indexes          # of the messages, for the masks that have had to look far
    Queue exact_receives
    List wildcard_receives
    Masked* masked_receives

cdef struct Split:
    uint64_t dealt  # bytes that either side has taken on
    uint64_t share  # what is left of the sender's share
    Cursor target   # where that goes
    Cursor source
    bint awaited    # the sender is writing it, and nothing else is left

# A transfer from device memory, which goes stretch by stretch.
cdef struct Route:
    bint taken
    bint downloads    # this side copies even what goes to the host
    Buffer mappings   # held until the copies have finished
    uint64_t by_ipc
    uint64_t asked    # of the staging buffer
    uint64_t staged
    char* staging
    int descriptor    # for the record in hand: -1, or AWAITED

# A transfer by a remote link's reads.
cdef struct Reading:
    int64_t epoch
    RemoteRun* source    # the next to post
    uint64_t within
    uint64_t posted

# The one inbound transfer that is under way.
cdef struct Transfer:
    Op* op
    int method
    uint32_t attempt
    uint64_t moved
    uint64_t end  # of what is being streamed
    uint64_t granted
    int64_t began  # 0 if its time says nothing about the way
    Buffer remote_pieces
    Cursor remote
    Split split
    SourceMap peer_map
    Route route
    Reading reading

cdef struct Tally:
    uint64_t messages
    uint64_t nbytes

cdef struct Spin:
    int64_t limit
    int64_t budget
    int misses
    int patience

cdef enum:
    AWAITED = -2
    MAX_RMA_OPS = 16

cdef class Channel:
    cdef Link link
    cdef Mutex mutex
    cdef uint32_t generation
    # Settings
    cdef uint64_t eager_limit, max_queued, peer_max_queued
    cdef int cma
    cdef bint strict
    cdef int remote  # the path of every message, or 0 if the link is local
    # Life
    cdef int error        # set once nothing more can arrive
    cdef int pending_error      # an error that is about to end the channel
    cdef const char* detail
    cdef bint closing, abandoned
    cdef bint peer_was_lost      # the peer was lost before the closing began
    cdef uint64_t lost_sends  # that were pending when it began
    cdef readonly bint shut
    # Work
    cdef uint32_t pending, waiters, kicked, has_work
    cdef bint wake_local, urgent, async_armed, woke_peer
    cdef bint peer_called  # the progress thread was called to read the message lane
    cdef bint is_unread # no caller has read a remote link since that thread did
    cdef bint stalled   # there was no memory for the next message
    cdef Op* retired
    cdef Spin spin
    cdef uint64_t order
    cdef Buffer control_queue
    cdef size_t controls_sent
    # Sending
    cdef List outbox
    cdef bint owes_abort
    cdef uint64_t credit, rts_bytes
    cdef Buffer rndv_sends, free_slots
    cdef uint32_t last_id
    cdef Tuner eager_tuner       # of the message lane
    cdef int eager_method         # the way of the message that is being written
    cdef int64_t eager_ns  # and its time so far, less the waits for room
    cdef Op* streaming
    cdef ControlFrame stream
    cdef uint64_t stream_end
    cdef Ledger* ledger
    # Receiving
    cdef Matcher matchers[<int>SPACES]
    cdef uint64_t newest_queued  # the order of the newest message of the user's that has been queued
    cdef uint64_t requeued       # how many have come back
    cdef Envelope* arriving
    cdef uint64_t arrived, stalled_bytes
    cdef uint64_t charged, rts_bytes_received
    cdef int64_t owed  # credit to return; below 0 after a fetch
    cdef Envelope* held_back
    cdef Op fetch
    cdef Piece fetch_piece
    cdef Op salvage
    cdef Piece salvage_piece
    cdef Buffer envelopes
    cdef List transfers
    cdef Transfer transfer
    cdef int cma_obstacle
    cdef bint cannot_split
    cdef Tuner tuner
    cdef Imports imports
    cdef Bundle* bundle  # for the next message
    # Devices
    cdef Copier inbound, outbound  # None until an operation needs them
    cdef IpcCache* device_cache
    cdef List needs_memory
    cdef bint allocating, heard
    cdef bint keeps_mappings, gdrcopy
    cdef List deferred_sends[<int>SPACES]
    cdef List deferred_receives
    cdef uint32_t deferred, polled  # how many there are; whether the progress thread is to look
    cdef int64_t deferred_at
    cdef uint64_t unmappable        # a bit for each of the peer's devices that is hidden for good
    cdef ControlFrame wanted      # a WANT to answer, unless its kind is 0
    cdef Buffer exported  # the allocations that the peer has mapped
    cdef uint64_t audited, audit_due
    # Windows
    cdef Buffer windows
    cdef void* rma_ops[<int>MAX_RMA_OPS]
    cdef int rma_op_count
    # Counters
    cdef Tally sent[<int>PATHS]
    cdef Tally received[<int>PATHS]
    cdef uint64_t unexpected, queued
    cdef uint64_t fallbacks[<int>FALLBACKS]
    cdef uint32_t unreported
    cdef Stats ipc_stats, device_stats  # as they were when the channel ended

    cdef int allocate_device(self) except -1

cdef void begin(Channel channel, Op* op, uint32_t state) noexcept nogil
cdef void finish(Channel channel, Op* op, int error) noexcept nogil
cdef void defer(Channel channel, Op* op, uint32_t state) noexcept nogil
cdef void undefer(Channel channel, Op* op) noexcept nogil
cdef void succeed(Channel channel, Op* op, Tally* tallies) noexcept nogil
cdef void fail(Channel channel, int error, const char* detail) noexcept nogil
cdef void count_fallback(Channel channel, int reason, bint report) noexcept nogil
cdef void send_control(Channel channel, ControlFrame* control) noexcept nogil
cdef void write_controls(Channel channel) noexcept nogil
cdef void* slot_holder(Buffer* table, uint32_t slot) noexcept nogil
cdef bint hold_slot(Buffer* table, uint32_t slot, void* holder) noexcept nogil
cdef void free_envelope(Envelope* envelope) noexcept nogil
cdef void free_data(Envelope* envelope) noexcept nogil


cdef inline char* header_of(Envelope* envelope) noexcept nogil:
    return <char*>(envelope + 1)


cdef inline uint64_t arrays_size(Envelope* envelope) noexcept nogil:
    return envelope.header_size - map_size(envelope.flags, envelope.address)


cdef inline int path_of_eager(Channel channel, uint64_t nbytes) noexcept nogil:
    if channel.remote:
        return channel.remote
    return VIA_INLINE if nbytes <= MAX_INLINE else VIA_EAGER


cdef inline int path_of_method(int method) noexcept nogil:
    if method >= STAGE:
        return VIA_IPC if method == STAGE else VIA_MAPPING
    return VIA_STREAM if method < GET else VIA_PUT if method == PUT else VIA_GET


cdef inline void await_events(Op* op, Event chain) noexcept:
    # The caller keeps the chain alive for as long as the operation.
    op.event = NULL if chain is None else <void*>chain


cdef inline List* deferred_list(Channel channel, Op* op) noexcept nogil:
    return &channel.deferred_sends[op.space] if op.state == DEFERRED else &channel.deferred_receives


cdef inline bint is_finished(Op* op) noexcept nogil:
    return load(&op.state) == FINISHED


cdef inline ControlFrame new_control(int kind, uint32_t slot, uint32_t id, uint32_t attempt) noexcept nogil:
    return ControlFrame(kind, 0, 0, 0, slot, id, attempt, 0, 0)
