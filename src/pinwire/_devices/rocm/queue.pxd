from libc.stdint cimport uint16_t, uint64_t

from pinwire._devices.engine cimport Outcome, Rows
from pinwire._util.buffer cimport Buffer

cdef enum:
    MAX_SIGNALS = 1 << 17
    MAX_ENTRIES = 1024  # the runtime's limit for the copies in one descriptor
    MAX_OPS = 16        # descriptors in one batch call
    MAX_BATCH = MAX_OPS * MAX_ENTRIES
    MAX_AWAITED = 256   # signals in one wait
    FAILURE_WAIT = 1000000000  # ns
    # Batches and 2-D copies go to a DMA engine, which is slower than the runtime's copy kernel.
    # That matters for runs of this size and more.
    MIN_LARGE = 256 << 10
    COPY_OP_VERSION = 1

# The values of `hsa_amd_copy_direction_t`.
cdef enum:
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3

# `hsa_amd_memory_copy_op_t`, in its form for a list of linear copies.
cdef struct CopyOp:
    uint16_t version
    uint16_t type  # 0 is a linear copy
    uint16_t num_entries
    uint16_t traffic_class
    uint64_t completion_signal
    char** src_list
    uint64_t src_agent
    uint64_t* dst_agent_list
    char** dst_list
    size_t* size_list
    uint64_t unused[9]

cdef class CopyQueue:
    cdef uint64_t gpu, cpu
    cdef Buffer signals
    cdef size_t busy  # the number of signals that have a copy
    cdef bint has_batches, has_rectangles
    # The small copies that wait for a batch, all in one direction.
    cdef int listed, direction
    cdef char* targets[MAX_BATCH]
    cdef char* sources[MAX_BATCH]
    cdef size_t sizes[MAX_BATCH]

    cdef Outcome add(self, char* target, char* source, uint64_t size, int direction) noexcept nogil
    cdef bint add_rectangle(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome flush(self) noexcept nogil
    cdef Outcome finish(self) noexcept nogil

    cdef Outcome start(self, char* target, char* source, uint64_t size, int direction) noexcept nogil
    cdef Outcome start_batch(self, int count) noexcept nogil
    cdef void abandon(self, int count) noexcept nogil
    cdef Outcome next_signal(self, size_t ahead, uint64_t* signal) noexcept nogil
    cdef Outcome started(self, const char* call, int status) noexcept nogil
    cdef Outcome wait(self) noexcept nogil
    cdef bint wait_for_many(self, int* failure) noexcept nogil
