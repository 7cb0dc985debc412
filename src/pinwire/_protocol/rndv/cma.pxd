from libc.stdint cimport uint64_t
from pinwire._memory.array.layout cimport Cursor
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport Method

cdef enum:
    MAX_RUNS = 256
    SPLIT_STEP = 256 << 10  # one read of a split; the sender may idle that long between shares
    MIN_HUGE_ARRAY = 8 << 20  # an array from malloc has up to 2 MiB of small pages at its ends
    MIN_SHARE = 32 << 10
    MAX_SHARE = 4 << 20

# The state of a put or a split.
cdef struct Shares:
    uint64_t granted  # bytes of the put that is awaited
    uint64_t dealt    # bytes that have been assigned to either side
    uint64_t share    # what is left of the sender's share
    Cursor target     # where that share goes
    Cursor source
    bint awaited      # the sender is writing its share, and the receiver has nothing left

cdef int wanted(Channel channel, int flags) noexcept nogil

cdef class CmaGet(Method):
    pass

cdef class CmaPut(Method):
    pass

cdef class CmaSplit(CmaPut):
    pass
