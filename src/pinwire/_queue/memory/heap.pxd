from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._queue.memory.header cimport (
    EXTENTS, SIZE_CLASSES, ItemBlock, QueueHeader, bits_of, number_of
)
from pinwire._queue.memory.segment cimport Segment


cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(uint64_t word)


cdef class QueueHeap:
    cdef Segment segment  # None once closed; the mappings then serve only arrays that were lent
    cdef QueueHeader* header
    cdef int users        # the queue while it is open, and each lease that is giving its block back
    cdef int64_t released   # the bytes that this process has freed since it last trimmed
    cdef char* extents[<int>SIZE_CLASSES][<int>EXTENTS]

    cdef int map_extent(self, uint32_t bits, uint32_t extent) except -1
    cdef uint32_t claim(self, uint32_t bits) except? 0
    cdef int grow(self, uint32_t bits) except -1
    cdef int commit(self, uint32_t block_id, uint64_t size) except -1
    cdef void punch(self, uint32_t block_id, uint32_t count) noexcept
    cdef uint64_t offset_of(self, uint32_t block_id) noexcept

cdef char* map_part(int fd, uint64_t offset, uint64_t size) noexcept


cdef inline uint32_t floor_log2(uint64_t value) noexcept nogil:
    return 63 - leading_zeros(value)


cdef inline ItemBlock* block_of(QueueHeap heap, uint32_t block_id) except NULL:
    # An extent has its blocks' bytes first, which keeps them aligned, and then their records.
    cdef uint32_t bits = bits_of(block_id), number = number_of(block_id)
    cdef uint32_t extent = floor_log2(number)
    if heap.extents[bits][extent] == NULL:
        heap.map_extent(bits, extent)
    return <ItemBlock*>(heap.extents[bits][extent] + (1ULL << (bits + extent))) + (number - (1U << extent))


cdef inline char* data_of(QueueHeap heap, uint32_t block_id) noexcept:
    # `block_of` must have been called for this block.
    cdef uint32_t bits = bits_of(block_id), number = number_of(block_id)
    cdef uint32_t extent = floor_log2(number)
    return heap.extents[bits][extent] + (<uint64_t>(number - (1U << extent)) << bits)
