from libc.stdint cimport uint32_t, uint64_t

from pinwire._devices.engine cimport Engine, Outcome, Rows
from pinwire._devices.rocm cimport calls

cdef enum:
    MAX_SIGNALS = 1024

# The address range of an allocation.
cdef struct AllocationBounds:
    char* low
    char* high

cdef class RocmEngine(Engine):
    cdef calls.amd_pointer_info pointer_info
    cdef calls.memory_copy blocking_copy
    cdef calls.amd_memory_async_copy async_copy
    cdef calls.signal_create create_signal
    cdef calls.signal_destroy destroy_signal
    cdef calls.signal_store_screlease set_signal
    cdef calls.signal_wait_scacquire wait_for_signal
    cdef calls.amd_memory_unlock unlock
    cdef calls.amd_ipc_memory_attach attach
    cdef calls.amd_ipc_memory_detach detach

    cdef uint64_t gpu, cpu
    cdef uint32_t fork_generation
    cdef char* bounce_on_device  # NULL until the buffer is locked
    cdef uint64_t signals[MAX_SIGNALS]
    cdef int created, busy       # how many signals there are, and how many have a copy
    # A copy within the device that is held back, in case the next one continues it.
    cdef Rows held

    cdef Outcome copy_run(
        self, char* target, char* source, uint64_t size, int direction, AllocationBounds* extents
    ) noexcept nogil
    cdef Outcome clip(self, char* start, uint64_t* size, AllocationBounds* extent) noexcept nogil
    cdef Outcome hold(
        self, char* target, char* source, uint64_t size, AllocationBounds* extents
    ) noexcept nogil
    cdef Outcome queue_held(self) noexcept nogil
    cdef Outcome start(self, char* target, char* source, uint64_t size, int direction) noexcept nogil
    cdef Outcome queue(
        self, char* target, uint64_t target_agent, char* source, uint64_t source_agent, uint64_t size
    ) noexcept nogil
