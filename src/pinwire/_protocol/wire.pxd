# The frames, in the host's byte order. docs/architecture.md describes them.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    # The message lane
    WHOLE = 1   # Label, then the whole table and payload
    START = 2   # Head, then the first bytes of the table and, unless it is an offer, the payload
    MORE = 3    # the next bytes
    ABORT = 4   # the message in progress will not be finished
    # The control lane: each is a Note
    CTS = 5   # receiver: move the offer this way, from `offset`
    STOP = 6    # receiver: that attempt is off; the offer stands
    FIN = 7    # receiver: the offer has its verdict
    CANCEL = 8  # sender: the offer is withdrawn
    PUSHED = 9  # sender: a put wrote `value` bytes, or failed with errno -`value`
    CREDIT = 10 # receiver: `value` bytes have left the queue
    # The bulk lane
    DATA = 11   # Note, then payload from `offset`; if it is poured, `value` bytes
    # The message lane again, for shared arrays
    ARENA = 12  # Region: the descriptor passed with it is this arena
    FREED = 13  # Region: that arena is gone
    LEND = 14   # Lend, then axes: an array of the next message
    # For device memory. Each is a Note, and the first travels in the message lane.
    HANDLE = 15   # sender: the descriptor that was wanted comes with this, unless `value` is 0
    WANT = 16     # receiver: the descriptor of the chart's record number `offset`
    OPENED = 17   # receiver: it has mapped the allocation at `offset`, of generation `value`
    RELEASED = 18 # sender: that allocation is gone

# Each space has its own tags and queues.
cdef enum:
    USER
    CALLS
    REPLIES
    WINDOWS  # requests, which the progress thread serves
    ANSWERS  # to reads; one that nobody waits for is dropped
    SPACES

# How an offer's payload moves.
cdef enum:
    STREAM
    STREAM_NONTEMPORAL  # the sender fills the ring with non-temporal stores
    STREAM_NONTEMPORAL_TARGET   # the receiver fills the target with them
    GET
    SPLIT              # a put of one share, while the receiver gets the others
    PUT
    STAGE              # the sender copies `value` bytes to its staging buffer
    MAPPED             # the receiver copies it from the loans
    MAPPED_SPLIT       # a put of one share, while the receiver copies the others from the loans
    METHODS

# The `cma` option.
cdef enum:
    CMA_AUTO
    CMA_GET
    CMA_PUT
    CMA_OFF

# Head.label.flags
cdef enum:
    CMA_BITS = 3  # the sender's option
    RTS = 4     # a rendezvous: the payload waits for a receive
    SMALL = 8     # offered only for `sync` or for lack of credit
    STRICT = 16
    LENT = 32     # the loans before it are its payload; without this they are views
    HELD = 64     # offered only for lack of credit
    HAS_SOURCE_MAP = 128 # the table ends with a chart of `address` bytes

# Why cross-memory attach gave way to streaming.
cdef enum:
    NO_FALLBACK
    CMA_DENIED
    CMA_ABSENT
    CMA_UNSEEN
    CMA_FAILED
    CMA_SCATTERED
    IPC_FAILED  # and why device IPC gave way to the bounce buffer
    IPC_UNSEEN
    MAPPING_FAILED
    FALLBACKS

cdef enum:
    MAX_INLINE = 2048    # up to here an eager message's path is called "inline"
    MAX_WHOLE = 4096
    FRAGMENT = 8192          # small, so that the receiver copies one while the next is written
    CHUNK = 16 << 10         # of a streamed payload
    MIN_RUN = 1024      # on average; below it the kernel's cost for each run outweighs CMA
    ENVELOPE_COST = 256      # charged against the credit for each message, beside its bytes
    MAX_RTS_BYTES = 64 << 20
    MAX_LOANS = 16000001
    MAX_HEADER = 2047 << 20

cdef struct Label:
    uint8_t kind
    uint8_t space
    uint16_t flags  # in a WHOLE frame, the size of the table
    uint32_t tag_high
    uint64_t tag_low

cdef struct Head:
    Label label
    uint64_t header_size
    uint64_t nbytes
    uint32_t slot
    uint32_t id
    uint64_t address  # of the payload if it is one run, else of a list of iovecs
    uint64_t runs     # 0 if the payload is not to be read directly

cdef struct ControlFrame:
    uint8_t kind
    uint8_t method
    uint8_t fallback
    uint8_t outcome  # of a FIN
    uint32_t slot
    uint32_t id
    uint32_t attempt
    uint64_t offset
    int64_t value

# A run of a remote offer's chart, in the terms of the link's `read`.
cdef struct RemoteRun:
    uint64_t address
    uint64_t size
    uint64_t key

cdef struct ArenaFrame:
    uint8_t kind
    uint8_t unused[7]
    uint64_t generation
    uint64_t base  # in the sender
    uint64_t length

cdef struct LendFrame:
    uint8_t kind
    uint8_t ndim
    uint16_t unused
    uint32_t word  # of the arena's header, to count up when done
    uint64_t generation
    uint64_t offset
    uint64_t run
    uint64_t nbytes


cdef inline bint is_split(int method) noexcept nogil:
    return method == SPLIT or method == MAPPED_SPLIT


cdef inline uint64_t map_size(int flags, uint64_t address) noexcept nogil:
    return address if flags & HAS_SOURCE_MAP else 0


cdef inline uint64_t cost(uint64_t size, uint64_t viewed, uint64_t max_queued) noexcept nogil:
    # Views count up to what an empty queue is sure to have, as credit returns in sixteenths.
    size += ENVELOPE_COST
    return size if not viewed else max(size, min(size + viewed, max_queued - max_queued // 16))
