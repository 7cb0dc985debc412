# The frame formats. All fields are in the host's byte order. docs/architecture.md describes them.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from pinwire._protocol.match_queue cimport Tag

cdef enum:
    # The message lane
    WHOLE = 1  # a Label, then the whole header and payload
    START = 2  # a Head, then the first bytes of the header and, unless it is an RTS, the payload
    MORE = 3   # the next bytes
    ABORT = 4  # the message in progress will not be finished
    # The control lane. Each is a ControlFrame.
    CTS = 5      # receiver: clear to send, by this method and from `offset`
    STOP = 6     # receiver: ignore the last CTS, and wait for another
    FIN = 7      # receiver: the rendezvous has ended with `outcome`; `value` is its path
    CANCEL = 8   # sender: the RTS is withdrawn
    PUSHED = 9   # sender: a put wrote `value` bytes, or failed with errno -`value`
    CREDIT = 10  # receiver: `value` bytes have left the queue
    # The bulk lane
    DATA = 11  # a ControlFrame, then payload from `offset` (`value` bytes, if zero-copy)
    # The message lane again, for shared arrays
    ARENA = 12  # an ArenaFrame: the descriptor passed with it maps this arena
    FREED = 13  # an ArenaFrame: the sender has freed that arena
    LEND = 14   # a LendFrame, then axes: an array of the next message
    # For device memory. Each is a ControlFrame. HANDLE is in the message lane, the rest in the
    # control lane.
    HANDLE = 15    # sender: answers a WANT, and passes the descriptor unless `value` is 0
    WANT = 16      # receiver: it needs the descriptor of the source map's allocation `offset`
    OPENED = 17    # receiver: it has mapped the allocation at `offset`, of generation `value`
    RELEASED = 18  # sender: that allocation has been freed
    # Also for a local link alone
    ACK = 19         # control lane, from the receiver: it has read the message with WANTS_ACK
    DESCRIPTOR = 20  # message lane, a Label: the descriptor passed with it is the next message's
    # For device memory again, in the control lane. `offset` numbers the requests, from 1.
    UNMAP = 21     # sender: close the idle mappings of its memory
    UNMAPPED = 22  # receiver: the driver has closed them

# Each message space has its own tags and queues. `space_has` says how each is treated.
cdef enum:
    USER
    CALLS
    REPLIES
    WINDOWS  # requests to read or write a window
    ANSWERS  # the answers to window reads
    SPACES

cdef enum:
    COUNTED = 1            # even an empty message counts in the statistics, and may be "unexpected"
    SALVAGED = 2           # a committed transfer goes on if its receive is withdrawn
    REPORTS_LOSS = 4       # `close` raises if the peer dies before it receives such a message
    HANDLED = 8            # the handler thread keeps a receive posted, and wakes for each message
    SERVED_BY_THREAD = 16  # the peer's progress thread takes it, and always answers with a FIN
    EXPECTED = 32          # a message that finds no receive is dropped
    IN_ORDER = 64          # payloads land in the order of matching, whatever their tags

# The rendezvous methods, as a CTS names them. rndv/select.py has the table.
cdef enum:
    STREAM
    STREAM_NONTEMPORAL
    STREAM_NONTEMPORAL_TARGET
    GET
    SPLIT
    PUT
    DEVICE_IPC
    MAPPED
    MAPPED_SPLIT
    RDMA_READ
    LOCAL_COPY
    METHODS

# The `cma` option.
cdef enum:
    CMA_AUTO
    CMA_GET
    CMA_PUT
    CMA_OFF

# Head.label.flags
cdef enum:
    CMA_BITS = 3  # the sender's `cma` option
    RTS = 4       # a rendezvous: the payload waits for a receive
    SMALL = 8     # the payload is small: it is an RTS only for `sync` or for lack of credit
    STRICT = 16
    LENT = 32     # the preceding LEND frames are its payload; without this flag they are views
    HELD = 64     # it is an RTS only for lack of credit
    HAS_SOURCE_MAP = 128  # the header ends with a source map of `address` bytes
    REPLACES = 256        # it takes the place of a queued message with this flag and its tag
    WANTS_ACK = 512

# LendFrame.flags
cdef enum:
    PROVISIONAL = 1  # the loan counts only if the rendezvous ends as TAKEN
    MUST_MAP = 2     # the view is writable, so a copy cannot stand in for it

# Why a transfer fell back to a slower method: from cross-memory attach (CMA) or a mapping to
# streaming, or from device IPC to the bounce buffer.
cdef enum:
    NO_FALLBACK
    CMA_DENIED
    CMA_ABSENT
    CMA_UNSEEN
    CMA_FAILED
    CMA_SCATTERED
    IPC_FAILED
    IPC_UNSEEN
    MAPPING_FAILED
    FALLBACKS

cdef enum:
    MAX_INLINE = 2048     # an eager message of up to this size reports the path "inline"
    MAX_WHOLE = 4096
    CHUNK = 32 << 10      # the most payload that is copied into one DATA frame
    MIN_RUN = 1024        # with shorter runs on average, the kernel's cost per run outweighs CMA
    ENVELOPE_COST = 256   # charged against the credit for each message, beside its bytes
    OVERTAKING_RATIO = 8  # a payload may overtake one with this many times its size left
    MAX_WANTED = 32       # the most WANT frames of one attempt that await an answer
    MAX_RTS_BYTES = 64 << 20
    MAX_LOANS = 16000001
    MAX_HEADER = 2047 << 20

cdef struct Label:
    uint8_t kind
    uint8_t space
    uint16_t flags  # in a WHOLE frame, the size of the header instead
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
    uint8_t outcome  # set only in a FIN
    uint32_t slot
    uint32_t id
    uint32_t attempt
    uint64_t offset
    int64_t value

# One run in the source map of a remote RTS, as `RdmaOps.read` takes it.
cdef struct RemoteRun:
    uint64_t address
    uint64_t size
    uint64_t key

cdef struct ArenaFrame:
    uint8_t kind
    uint8_t unused[7]
    uint64_t generation
    uint64_t base  # the arena's address in the sender
    uint64_t length

cdef struct LendFrame:
    uint8_t kind
    uint8_t ndim
    uint16_t flags
    uint32_t word  # the counter in the arena's header that the receiver increments when done
    uint64_t generation
    uint64_t offset
    uint64_t run
    uint64_t nbytes


cdef inline bint space_has(int space, int flag) noexcept nogil:
    cdef int flags = 0
    if space == USER:
        flags = COUNTED | SALVAGED | REPORTS_LOSS
    elif space == CALLS:
        flags = COUNTED | SALVAGED | REPORTS_LOSS | HANDLED
    elif space == REPLIES:
        flags = COUNTED | SALVAGED
    elif space == WINDOWS:
        flags = SERVED_BY_THREAD | IN_ORDER
    elif space == ANSWERS:
        flags = EXPECTED | IN_ORDER
    return flags & flag != 0


cdef inline bint keep_order(int space, Tag tag, int other_space, Tag other_tag) noexcept nogil:
    # Whether the payloads of two messages must land in the order in which they were matched.
    if space != other_space:
        return False
    return space_has(space, IN_ORDER) or (tag.low == other_tag.low and tag.high == other_tag.high)


cdef inline ControlFrame new_control(
    int kind, uint32_t slot, uint32_t id, uint32_t attempt
) noexcept nogil:
    return ControlFrame(kind, 0, 0, 0, slot, id, attempt, 0, 0)


cdef inline uint64_t map_size(int flags, uint64_t address) noexcept nogil:
    return address if flags & HAS_SOURCE_MAP else 0


cdef inline uint64_t cost(uint64_t size, uint64_t viewed, uint64_t max_queued) noexcept nogil:
    # Returns the credit that a message costs. Views count too, but only up to the credit that is
    # sure to be free when the queue is empty: up to a sixteenth may not have been returned yet.
    size += ENVELOPE_COST
    return size if not viewed else max(size, min(size + viewed, max_queued - max_queued // 16))
