from libc.stdint cimport int64_t, uint64_t
from pinwire._codec.packed cimport Packed
from pinwire._codec.header cimport ArrayInfo, ArrayTable
from pinwire._devices.engine cimport Event
from pinwire._memory.host.recv_pool cimport Block
from pinwire._memory.host.imported cimport Bundle
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport Copier
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.op cimport Envelope, Op

cdef enum:
    # A message up to SMALL_MESSAGE bytes, and an array up to SMALL_ARRAY bytes in any message, is
    # received into the scratch buffer and copied out of it.
    SMALL_MESSAGE = 4096
    SMALL_ARRAY = 128
    AS_SENT = -1

cdef class ScatterPlan:
    cdef ArrayTable message, target
    cdef Piece* target_pieces  # indexed by entry; NULL if the receive has no target
    cdef Bundle* views
    cdef Bundle* bundle        # whatever came ahead of the message, or NULL
    cdef bint partial, fits
    cdef bint touched          # some message has begun to be written to the target
    cdef uint64_t max_allocated
    cdef Buffer memory, scratch, index
    cdef Piece* pieces         # the skeleton, and then one for each entry of the message
    cdef Block** blocks        # indexed by entry
    cdef uint64_t block_count
    cdef int device            # where new arrays go: a device's number, 0 for the host, or AS_SENT
    cdef bint target_on_device
    # The payload is still at the sender, so it can go straight to a device.
    cdef bint direct
    cdef Buffer given          # a piece for each entry; the device pieces are its new memory
    cdef uint64_t given_for    # the `order` of the message that `given` was allocated for
    cdef bint has_given        # whether `given` is for this message, and not a withdrawn one
    cdef dict made             # the new arrays that those pieces lie in, by entry
    cdef object error          # the exception, if allocating them failed
    cdef Event events          # must complete before the target or the new arrays are written

    cdef int set_target(self, Packed target, bint partial) except -1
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
