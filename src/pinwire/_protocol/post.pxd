from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.cache.lru cimport Stats
from pinwire._protocol.rma cimport Exposed
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.match_queue cimport Selector, Tag

# A message in the queue.
cdef struct Seen:
    Tag tag
    uint64_t nbytes
    uint64_t order
    int64_t queued_at

cdef void post_send(Channel channel, Op* op, bint will_wait) noexcept nogil
cdef bint has_no_room(Channel channel, Op* op) noexcept nogil
cdef void post_receive(Channel channel, Op* op, Envelope* claimed, bint will_wait) noexcept nogil
cdef bint withdraw(Channel channel, Op* op) noexcept nogil
cdef void give_back(Channel channel, Op* op) noexcept nogil
cdef void make_progress(Channel channel, Op* goal) noexcept nogil
cdef int probe(
    Channel channel, int space, Selector* selector, Envelope* seen, Envelope** claimed
) noexcept nogil
cdef void unclaim(Channel channel, Envelope* envelope, bint discard) noexcept nogil
cdef int open_ready_fd(Channel channel, int fd) noexcept nogil
cdef int expose(Channel channel, uint32_t slot, Exposed* window) noexcept nogil
cdef void revoke(Channel channel, uint32_t slot) noexcept nogil
cdef void reject(Channel channel, const char* detail) noexcept nogil
cdef Stats ipc_stats(Channel channel, bint of_devices) noexcept nogil
cdef bint list_messages(Channel channel, Buffer* seen, uint64_t after, size_t most) noexcept nogil
cdef int peer_pid(Channel channel) noexcept nogil
cdef void unmap_idle(Channel channel) noexcept nogil
cdef uint64_t ask_to_unmap(Channel channel) noexcept nogil
cdef bint has_unmapped(Channel channel, uint64_t request) noexcept nogil
cdef Op* take_retired(Channel channel) noexcept nogil
