# One call of a collective, as the algorithms see it. They run without the GIL.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from pinwire._memory.array.layout cimport Piece
from pinwire._util.buffer cimport Buffer

# Those from BROADCAST on carry objects.
cpdef enum CallKind:
    BARRIER
    REFUSED  # stands in for a call whose arguments this rank has refused
    ALLREDUCE
    REDUCE
    REDUCE_SCATTER
    BROADCAST_INTO
    ALLGATHER_INTO
    ALLTOALL_INTO
    BROADCAST
    ALLGATHER
    GATHER
    SCATTER
    ALLTOALL
    SPLIT

# How a call ended.
cpdef enum Ending:
    DONE
    FAULTED      # the communicator has a fault that applies to it
    DIFFERENT    # the ranks have made different calls
    RAISED       # a signal handler has raised, and its exception is set
    CLOSED       # this rank has closed the group
    NO_MEMORY
    TOO_LARGE
    MALFORMED
    MOVED        # a framework has moved or freed a tensor's memory

cpdef enum FaultKind:
    NO_FAULT
    RANK_LOST
    RANK_CLOSED
    RANK_LATE
    RANK_GAVE_UP
    RANK_SHRINKS
    CALLS_DIFFERED

cdef enum:
    AXES_SHOWN = 6
    DTYPE_SHOWN = 32

# Bytes that one rank sends to others or receives from one: some whole pieces.
cdef struct Part:
    Piece* pieces
    uint64_t count
    uint64_t nbytes

# An array or a structure: a hash to compare it by, and enough to describe it in an error.
cdef struct Signature:
    uint64_t hash
    uint64_t dtype_hash
    uint64_t nbytes
    uint32_t arrays  # 0 for a bare array; otherwise the rest describes the first of so many
    int32_t ndim     # -1 if there is no array
    int32_t code
    int32_t unused
    int64_t shape[<int>AXES_SHOWN]
    char dtype[<int>DTYPE_SHOWN]

# What the ranks tell each other once they know that their calls differ.
cdef struct Summary:
    uint64_t hash
    int32_t kind, op, root
    int32_t sender  # for an all-to-all: a rank that sent `sent` where `arrays` was expected, or -1
    Signature arrays, sent

# The arrays of one dtype in a reduction, which are reduced as if they were one.
cdef struct Section:
    int type
    Part source, target

cdef struct Call:
    int kind, op, root
    uint64_t hash      # equal on all ranks, if they have made the same call
    uint64_t balance   # for an all-to-all: these add up to 0, if each pair of ranks agrees
    int64_t timeout
    Signature* arrays  # what `hash` covers; for an all-to-all, the sends and then the receives
    Part* sends        # one, or one for each rank
    Part* receives
    Section* sections
    int section_count
    void* objects      # the `Objects` of a call that carries them
    Buffer* storages   # the storages of its tensors, which must not move, or NULL
    # The remaining fields are for a call that the group's thread runs.
    Call* next
    int ending
    uint32_t state     # a futex word; see executor.py
