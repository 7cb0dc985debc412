from libc.stdint cimport uint32_t, uint64_t

from pinwire._devices.engine cimport Engine, Outcome, Rows
from pinwire._devices.rocm.queue cimport CopyQueue
from pinwire._devices.rocm.streams cimport Fence

cdef enum:
    MAX_REMEMBERED = 64

# The address range of an allocation.
cdef struct AllocationBounds:
    char* low
    char* high
    bint is_managed

cdef class RocmEngine(Engine):
    cdef CopyQueue queue
    cdef Fence fence
    cdef bint has_written        # whether the device has been written to since the last wait
    cdef char* bounce_on_device  # NULL until the buffer is locked
    # The latest allocations that were copied since the last wait, so none of them has been freed.
    cdef AllocationBounds remembered[MAX_REMEMBERED]
    cdef uint64_t lookups

    cdef bint copy_rectangle(self, Rows rows, int direction) noexcept nogil
    cdef Outcome copy_run(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome clip(self, char* start, uint64_t* size, bint* is_managed) noexcept nogil
    cdef Outcome ask_runtime(self, char* start, AllocationBounds* bounds) noexcept nogil
    cdef char* on_device(self, char* host, uint64_t size) noexcept nogil
