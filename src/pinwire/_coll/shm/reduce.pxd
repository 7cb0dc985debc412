from libc.stdint cimport uint64_t
from pinwire._coll.communicator cimport Communicator
from pinwire._memory.array.layout cimport Cursor

cdef enum:
    MAX_DIRECT = 32 << 10  # the most bytes that a rank reads when every rank reduces everything
    BLOCK = 8 << 10        # a step is reduced in blocks, which stay in the first-level cache

# A reduction among the ranks of a host.
cdef struct Reduction:
    int type, op, divisor
    uint64_t nbytes
    Cursor source
    Cursor target
    int root       # the position of the only rank that has a target, or -1
    bint has_target
    bint scatters  # the target takes only this rank's share

cdef int reduce(Communicator comm, Reduction* work) noexcept nogil
