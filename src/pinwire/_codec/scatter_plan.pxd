from libc.stdint cimport int64_t, uint64_t
from pinwire._codec.packed cimport Packed
from pinwire._codec.header cimport ArrayInfo, ArrayTable
from pinwire._devices.engine cimport Event
from pinwire._memory.host.recv_pool cimport Block
from pinwire._memory.host.imported cimport Bundle
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport Copier
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Envelope, Op

cdef enum:
    SMALL_MESSAGE = 4096  # these, and small arrays in any message, are copied out of the scratch
    SMALL_ARRAY = 128
    AS_SENT = -1

cdef class ScatterPlan:
    cdef ArrayTable message, target
    cdef Piece* target_pieces  # by entry; NULL if the receive allocates
    cdef Bundle* views
    cdef bint partial, fits
    cdef bint touched          # some message has begun to land in the target
    cdef uint64_t max_allocated
    cdef Buffer memory, scratch, index
    cdef Piece* pieces         # the skeleton, and then one for each entry of the message
    cdef Block** blocks        # by entry
    cdef uint64_t block_count
    cdef int device            # where new arrays go: 0 for the host, or AS_SENT
    cdef bint target_on_device
    cdef bint direct           # the payload may land on a device, and need not pass the host first
    cdef Buffer given          # a piece for each entry; those on a device are its new memory
    cdef uint64_t given_for    # the order of the message
    cdef bint has_given        # for the message in hand, and not for one withdrawn since
    cdef dict made             # the new arrays that those pieces lie in, by entry
    cdef object error          # why there are none
    cdef Event events          # which complete before the target or the new arrays are written

    cdef int aim_at(self, Packed target, bint partial) except -1
    cdef int place(self, Op* op, Envelope* envelope, uint64_t max_kept) noexcept nogil
    cdef bint wants_device(self, uint64_t number) noexcept nogil
    cdef void copy_rest(self, Copier copier) noexcept nogil
    cdef void clear(self) noexcept nogil

    cdef bint has_its_views(self) noexcept nogil
    cdef bint match(self) noexcept nogil
    cdef int64_t find_target(self, uint64_t number) noexcept nogil
    cdef int lay_out(self, uint64_t most, bint may_want_devices) noexcept nogil
    cdef bint needs_memory(self, uint64_t number) noexcept nogil
    cdef bint goes_to_target(self, ArrayInfo* leaf) noexcept nogil
    cdef bint is_given(self, uint64_t number) noexcept nogil
    cdef bint in_scratch(self, ArrayInfo* leaf) noexcept nogil
    cdef void release_blocks(self) noexcept nogil

cdef int place(Op* op, Envelope* envelope, uint64_t max_kept) noexcept nogil
