from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._linux.atomics cimport Mutex, unlock
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.cache.lru cimport Stats
from pinwire._memory.cache.mappings cimport IpcCache
from pinwire._memory.device.copiers cimport Copier
from pinwire._memory.host.arenas cimport Borrower
from pinwire._memory.host.imported cimport Bundle, Imports
from pinwire._protocol.match_queue cimport List, Queue, Tag
from pinwire._protocol.op cimport DEFERRED, PATHS, VIA_EAGER, VIA_INLINE, Envelope, Op
from pinwire._protocol.rndv.tuner cimport Tuner
from pinwire._protocol.wire cimport FALLBACKS, MAX_INLINE, SPACES, ControlFrame
from pinwire._transport.link cimport Link
from pinwire._util.buffer cimport Buffer

cdef enum:
    MAX_RMA_OPS = 16

# A queue whose nodes have their tags under one mask.
cdef struct Masked:
    Queue queue
    Tag mask
    Masked* next

cdef struct Matcher:
    Queue messages
    Masked* indexes  # indexes of `messages`, one for each mask with a long search
    Queue exact_receives
    List wildcard_receives
    Masked* masked_receives

cdef struct Tally:
    uint64_t messages
    uint64_t nbytes

cdef struct Spin:
    int64_t limit
    int64_t budget
    int misses
    int max_misses

cdef struct Settings:
    uint64_t eager_limit
    uint64_t max_queued
    uint64_t peer_max_queued
    int cma
    bint strict
    uint64_t max_mapped  # bytes of the peer's device memory that stay mapped between messages
    bint gdrcopy

# Owned by send.py and rndv/sender.py.
cdef struct SendSide:
    Op* prefilled  # the send whose first chunk lies uncommitted in the bulk lane, or NULL
    List outbox
    uint64_t credit
    bint owes_abort     # a send was withdrawn after its first frame
    Borrower* borrower      # what the peer has been lent
    Buffer rndv_sends   # the Op in each slot
    Buffer free_slots
    uint64_t rts_bytes  # the total header size of those sends
    uint32_t last_id
    List streams        # the sends that have a CTS to serve, oldest CTS first
    bint small_first    # whether a send that overtakes goes first in the next pass
    int eager_method    # how the current eager message is being copied
    int64_t eager_ns    # the time spent on it so far, excluding waits for room
    int eager_key       # its class, for the tuner
    Queue replaceable   # the unfinished sends that a later one would replace
    bint awaits_ack     # a message with WANTS_ACK may still be unread

# Owned by receive.py, match.py, credit.py and rndv/receiver.py.
cdef struct ReceiveSide:
    Envelope* arriving         # the message whose frames are being read
    Bundle* bundle             # the loans for the next message
    uint64_t arrived           # the bytes of `arriving` that have been read
    uint32_t handler_receives  # how many receives are POSTED in a HANDLED space
    uint32_t user_streak       # the user's receives since the last call arrived
    bint stalled               # there was no memory for the next message
    uint64_t stalled_bytes
    uint64_t charged           # credit that the peer has spent and not got back
    int64_t owed               # credit to return; below 0 after a fetch
    Envelope* held_back        # small messages that were sent as an RTS for lack of credit
    Matcher matchers[<int>SPACES]
    uint64_t queued
    uint64_t newest_queued     # the highest `order` of any USER message queued so far
    uint64_t requeued          # how many USER messages were queued behind that order
    Buffer envelopes           # the Envelope in each of the peer's slots
    uint64_t rts_bytes_received
    List matched               # receives that wait for a RndvTransfer, oldest first
    bint may_start             # one of those receives may have become able to start
    void* transfers            # the RndvTransfers under way, newest first
    void* spare_transfer
    void* granted              # the RndvTransfer that holds the link's only put grant, or NULL
    uint32_t last_attempt
    uint32_t passes            # counts the passes over `transfers`
    int cma_obstacle
    bint cannot_split
    Op fetch                   # the internal receive that fetches a held-back message
    Piece fetch_piece
    Imports imports
    bint has_replacements      # a message with REPLACES has come at some time
    bint fetches_replacements  # their sender is closing, so their payloads are fetched at once
    bint is_posting            # `post_receive` is making this pass

# Owned by progress/deferred.py, progress/allocator.py and the device IPC method.
cdef struct DeviceSide:
    uint32_t deferred    # how many operations wait for events
    uint32_t polled      # whether the progress thread has to poll those events
    int64_t deferred_at
    List needs_memory
    bint allocating
    Buffer wanted        # the WANT frames to answer
    uint64_t audit_due
    uint64_t audited
    Buffer exported      # the allocations that the peer has mapped
    uint64_t opened      # how many of those were added since duplicates were last dropped
    bint may_be_mapped   # the peer has chosen device IPC at some time
    uint64_t unmaps_sent, unmaps_answered
    uint64_t unmap_owed    # the number of the peer's UNMAP that has no answer yet, or 0
    uint64_t unmap_ticket  # which is due when `releasing` has reached this
    List deferred_sends[<int>SPACES]
    List deferred_receives
    IpcCache* device_cache
    uint64_t unmappable  # a bit for each hidden device of the peer that failed to map
    bint knows_peer           # the link has been asked whether the peer is this process

# The eventfd that `Connection.fileno` gives. Owned by progress/ready_fd.py.
cdef struct ReadyFd:
    bint is_open
    int fd
    bint is_readable
    bint is_watched  # on a local link, the peer's next frame wakes the progress thread

# Owned by rma.py.
cdef struct RmaSide:
    int rma_op_count
    Buffer windows
    void* rma_ops[<int>MAX_RMA_OPS]

cdef struct Counters:
    uint32_t unreported  # a bit for each fallback reason that has not been logged yet
    uint64_t fast_path   # messages sent or received by the fast path
    Tally sent[<int>PATHS]
    Tally received[<int>PATHS]
    uint64_t unexpected
    uint64_t lost_sends  # sends that were pending at `close`, and lost with the peer
    uint64_t fallbacks[<int>FALLBACKS]
    Stats ipc_stats      # this and `device_stats` are snapshots from when the channel ended
    Stats device_stats

# The states of a channel. It never returns to an earlier one.
#
#   open       none of the fields below is set
#   closing    `closing`: this side receives no more, and finishes its sends
#   failing    `pending_error`: the pass that is under way will end the channel
#   ended      `error`: nothing moves, but messages that are wholly here can be received
#   shut       `shut`, with `error`: the queues are empty, and the link may be released
#
# It may skip closing or failing. `closing` can also be set after it has ended.
cdef class Channel:
    cdef Link link
    cdef Mutex mutex
    cdef uint32_t generation
    cdef int remote  # the path of every message, or 0 if the link is local

    cdef int error, pending_error
    cdef const char* detail  # describes the cause of the error
    cdef bint closing
    cdef readonly bint shut
    cdef bint abandoned      # its user has dropped it, so it ends once nothing is pending
    cdef bint peer_was_lost  # the peer had gone before closing began

    cdef uint32_t pending   # unfinished operations
    cdef uint32_t waiters   # threads that are driving it
    cdef uint32_t has_work  # another pass could do more without the peer
    cdef uint32_t kicked    # this process has asked its progress thread to serve it
    cdef bint async_armed   # the peer's urgent frames wake the progress thread
    cdef bint peer_called   # the peer woke that thread to read the message lane
    cdef bint is_unread     # no caller has read a remote link since that thread last did
    cdef bint urgent, wake_local, wake_handlers  # whom the next flush wakes
    cdef bint woke_peer
    cdef Op* retired        # finished operations whose owners are to be released
    cdef List completed     # finished operations whose hooks are to run
    cdef bint runs_hooks
    cdef ReadyFd ready
    cdef Spin spin
    cdef Tuner tuner
    cdef uint64_t order     # counts operations and messages, to tell which is older
    cdef Buffer control_queue
    cdef size_t controls_sent

    cdef Copier inbound, outbound  # None until an operation needs a device
    cdef Settings settings
    cdef DeviceSide devices
    cdef RmaSide rma
    cdef Counters counters
    cdef SendSide sending
    cdef ReceiveSide receiving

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
cdef void run_hooks(Channel channel) noexcept nogil


cdef inline void unlock_channel(Channel channel) noexcept nogil:
    # Always release the lock through this function, so that pending completion hooks run.
    if channel.completed.first != NULL and not channel.runs_hooks:
        run_hooks(channel)
    unlock(&channel.mutex)


cdef inline int path_of_eager(Channel channel, uint64_t nbytes) noexcept nogil:
    if channel.remote:
        return channel.remote
    return VIA_INLINE if nbytes <= MAX_INLINE else VIA_EAGER


cdef inline List* deferred_list(Channel channel, Op* op) noexcept nogil:
    if op.state == DEFERRED:
        return &channel.devices.deferred_sends[op.space]
    return &channel.devices.deferred_receives
