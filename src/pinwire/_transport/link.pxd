from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._memory.array.layout cimport Piece
from pinwire._transport.mr_set cimport MrSet, Registered
from posix.uio cimport iovec

# On a local link, frames keep their order within a lane, and a full lane blocks no other. On a
# remote link, all frames and changes of peer state share one order, and `peek` returns only the
# oldest frame.
ctypedef unsigned int Lane
cdef enum:
    MESSAGES
    CONTROL
    BULK
    LANES

ctypedef unsigned int PeerState
cdef enum:
    OPEN
    CLOSING  # the peer receives no more, but is finishing its sends
    CLOSED
    LOST
    GARBLED  # the peer violated the transport's framing

# How a rendezvous message ended. The side that sets the outcome first decides it.
ctypedef unsigned int RndvOutcome
cdef enum:
    UNDECIDED
    TAKEN
    WITHDRAWN
    REFUSED_MISMATCH
    REFUSED_PATH
    REFUSED_KEY
    REFUSED_DEVICE

# Whether the peer has everything that was sent before the end of the stream.
ctypedef unsigned int Delivery
cdef enum:
    DELIVERED  # also if the peer is known to have closed or died
    UNDER_WAY
    UNDELIVERED

cdef enum:
    SLOTS = 32768  # the most rendezvous messages that one side may have outstanding
    ID_MASK = (1 << 29) - 1
    FRAME_ALIGNMENT = 56  # a cache line starts at this offset in a frame
    MAX_GRANTED_RUNS = 192
    MAX_ZCOPY_RUNS = 256

cdef class ZeroCopyOps:
    cdef uint64_t left  # payload still to come after the bulk frame that `peek` returned

    cdef uint64_t room(self) noexcept nogil
    cdef bint send(self, char* frame, iovec* runs, uint64_t count, uint32_t size) noexcept nogil
    cdef uint64_t recv(self, iovec* runs, uint64_t count) noexcept nogil

cdef class RdmaOps:
    cdef uint64_t min_read  # the shortest run that is worth a `read`
    cdef bint needs_target  # a read into host memory that is in no MR set costs a registration

    cdef MrSet hold(self, Piece* pieces, size_t count, bint for_peer)
    cdef int forget(self, MrSet mrs) except -1
    cdef int64_t allow_reads(self) noexcept nogil
    cdef void end_reads(self, int64_t epoch, bint may_be_read) noexcept nogil
    cdef int read(
        self, int64_t epoch, char* target, uint64_t size, Registered* local, uint64_t source,
        uint64_t key
    ) noexcept nogil
    cdef int count_reads(self, int64_t epoch) noexcept nogil
    cdef void stop_reading(self, int64_t epoch) noexcept nogil

cdef class CmaOps:
    cdef int64_t pull(
        self, iovec* local, uint64_t local_count, iovec* remote, uint64_t remote_count
    ) noexcept nogil
    cdef int grant(self, uint32_t attempt, iovec* runs, uint64_t count) noexcept nogil
    cdef bint recall(self) noexcept nogil
    cdef void revoke(self) noexcept nogil
    cdef int64_t push(self, uint32_t attempt, iovec* local, uint64_t count) noexcept nogil

cdef class Link:
    cdef readonly str name
    cdef int descriptor  # readable when the peer wakes our progress thread, or has gone
    cdef bint is_local  # the peer is on this host, and can be passed descriptors
    cdef bint is_self  # the peer is known to be this process
    cdef bint keeps_reserved  # an uncommitted frame is intact if its lane next reserves that size
    cdef bint retry  # an operation was refused, and no event will say when to retry it
    cdef bint was_called  # `read_socket` has taken a wake-up that was meant for the progress thread
    cdef int event_fd  # signalled once after each `watch`
    cdef bint is_silent  # the peer's host did not answer for `peer_timeout`
    cdef bint is_unfinished  # sent data still needs progress here, and wakes no thread for it
    cdef bint wrote_call  # a call was written, so the next `flush` wakes the peer's handler thread
    # Optional capabilities. Each is None on a link that lacks it.
    cdef ZeroCopyOps zcopy
    cdef RdmaOps rdma
    cdef CmaOps cma

    cdef char* reserve(self, Lane lane, uint32_t size) noexcept nogil
    cdef void commit(self, Lane lane, uint32_t size) noexcept nogil
    cdef char* peek(self, Lane lane, uint32_t* size) noexcept nogil
    cdef void consume(self, Lane lane, uint32_t size) noexcept nogil
    cdef bint flush(self, bint urgent) noexcept nogil
    cdef void call_for_room(self) noexcept nogil
    cdef void wake_peer_thread(self) noexcept nogil

    cdef bint pass_descriptor(self, int fd) noexcept nogil
    cdef int next_descriptor(self) noexcept nogil
    cdef void take_descriptor(self) noexcept nogil

    cdef PeerState peer_state(self) noexcept nogil
    cdef PeerState refresh(self) noexcept nogil
    cdef bint poll(self) noexcept nogil
    cdef void read_socket(self) noexcept nogil
    cdef void tick(self) noexcept nogil
    cdef void announce(self, PeerState peer_state) noexcept nogil
    cdef Delivery delivery(self) noexcept nogil
    cdef void release(self) noexcept

    cdef void register(self, int epoll) noexcept nogil
    cdef bint shares_core(self) noexcept nogil
    cdef uint32_t prepare_sleep(self) noexcept nogil
    cdef bint sleep(self, uint32_t ticket, int64_t ns) noexcept nogil
    cdef void watch(self) noexcept nogil
    cdef void watch_calls(self) noexcept nogil
    cdef void wake_handlers(self) noexcept nogil
    cdef bint arm_async(self, bint on) noexcept nogil
    cdef void wake_waiters(self) noexcept nogil
    cdef void set_busy(self, bint on) noexcept nogil
    cdef bint peer_is_busy(self) noexcept nogil
    cdef int peer_pid(self, bint is_open) noexcept nogil

    cdef void open_rndv(self, uint32_t slot, uint32_t id) noexcept nogil
    cdef bint is_rndv_open(self, uint32_t slot, uint32_t id) noexcept nogil
    cdef RndvOutcome resolve(
        self, bint ours, uint32_t slot, uint32_t id, RndvOutcome outcome
    ) noexcept nogil
