from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.array.layout cimport Cursor
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport RndvTransfer
from pinwire._protocol.wire cimport ControlFrame
from pinwire._util.buffer cimport Buffer

cdef enum:
    MAX_MAPPINGS = 65536
    SLOW_FAILURE = 1500000000  # ns

# What `on_handle` has done with a frame.
cdef enum:
    HANDLE_TAKEN
    HANDLE_POSTPONED  # it stays in the lane until the transfer has closed some descriptors
    HANDLE_REFUSED    # it stays in the lane, since this process is at its limit of descriptors

# What one transfer knows of a record of its source map.
cdef struct Imported:
    char* address       # NULL, or its mapping on `device`
    int device
    bint was_scattered  # the chunks of an extent that starts in it were once not side by side
    uint64_t wanted_on  # a bit for each device on which it waits for its descriptor

cdef struct Wanted:
    uint32_t record
    int device
    int fd  # valid from the answer until the mapping; -1 if the sender had none

# One transfer's mappings. It is the start of the transfer's `scratch`.
cdef struct DeviceImports:
    Buffer held      # each Mapping*, until the copies have finished
    Buffer imported  # an Imported for each record
    Buffer wanted    # the descriptors to fetch, of which the first so many have been:
    uint32_t asked, answered, mapped

cdef char* map_extent(
    Channel channel, RndvTransfer* transfer, Cursor* source, int device
) noexcept nogil
cdef void fetch(Channel channel, RndvTransfer* transfer) noexcept nogil
cdef void release(RndvTransfer* transfer) noexcept nogil
cdef int on_handle(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef void on_released(Channel channel, ControlFrame* control) noexcept nogil
cdef void on_unmap(Channel channel, ControlFrame* control) noexcept nogil
cdef void answer_unmap(Channel channel) noexcept nogil
cdef void end(Channel channel) noexcept nogil
