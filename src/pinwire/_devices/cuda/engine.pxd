from libc.stdint cimport int64_t, uint32_t, uint64_t

from pinwire._devices.cuda.gdrcopy cimport Mappings
from pinwire._devices.cuda.kernel cimport Kernel, TaskTable
from pinwire._devices.engine cimport Engine, Locator, Outcome, Release, Rows

cdef enum:
    # The kernel is set up only once this many copies come between two waits.
    FEW = 8
    MIN_LARGE = 8 << 20    # from this size, a copy takes longer than the driver call that starts it

cdef class CudaEngine(Engine):
    cdef void* context
    cdef void* stream
    cdef int number
    cdef int64_t max_pitch
    cdef Kernel kernel
    cdef TaskTable table
    cdef uint64_t started  # the number of driver copies since the last wait
    cdef bint queued  # whether copies may be running
    cdef Mappings mappings  # None unless GDRCopy was asked for, and works
    cdef bint tried_gdrcopy
    cdef bint has_mapped    # whether GDRCopy has mapped a page since the last wait

    cdef Outcome copy(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome finish(self) noexcept nogil
    cdef Outcome export_descriptor(self, uint64_t base, uint64_t length, int* fd) noexcept nogil
    cdef bint is_current(self, uint64_t base, uint64_t generation) noexcept nogil
    cdef Outcome open(
        self, char* handle, uint32_t handle_size, int fd, uint64_t length, char** base
    ) noexcept nogil
    cdef void close(self, char* base, uint64_t length, bint by_descriptor) noexcept nogil

    cdef Outcome flush(self) noexcept nogil
    cdef Outcome pin(self, char* base, uint64_t length, Release* undo) noexcept nogil
    cdef int prepare_stores(self) except -1
    cdef bint store(self, char* target, char* source, uint64_t size) noexcept nogil

    cdef Outcome reserve(self, uint64_t length, char** base) noexcept nogil
    cdef void unreserve(self, char* base, uint64_t length) noexcept nogil
    cdef Outcome map_chunk(self, int fd, char* base, uint64_t length) noexcept nogil
    cdef void unmap_chunk(self, char* base, uint64_t length) noexcept nogil

    cdef void free_host(self, char* base) noexcept nogil
    cdef Outcome copy_by_kernel(self, Rows* rows) noexcept nogil
    cdef Outcome copy_by_driver(self, Rows* rows, int direction, bint may_stop) noexcept nogil
    cdef Outcome copy_pitched(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome copy_run(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome start(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome copy_and_wait(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome copy_by_bounce(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome open_handle(self, char* handle, uint64_t length, uint64_t* base) noexcept nogil
    cdef Outcome open_descriptor(self, int fd, uint64_t length, uint64_t* base) noexcept nogil
    cdef Outcome import_chunk(self, int fd, uint64_t base, uint64_t length) noexcept nogil

cdef class CudaLocator(Locator):
    cdef uint64_t generation_at(self, uint64_t addr) noexcept nogil
