from libc.stdint cimport int64_t, uint32_t, uint64_t

from pinwire._devices.cuda.calls cimport Calls
from pinwire._devices.engine cimport Engine, Outcome, Rows

cdef class CudaEngine(Engine):
    cdef Calls cu
    cdef void* context
    cdef void* stream
    cdef int number
    cdef int64_t max_pitch
    cdef uint32_t generation
    cdef bint queued  # whether copies may be running

    cdef Outcome copy(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome finish(self) noexcept nogil
    cdef Outcome export_descriptor(self, uint64_t base, uint64_t length, int* fd) noexcept nogil
    cdef bint is_current(self, uint64_t base, uint64_t generation) noexcept nogil
    cdef Outcome open(
        self, char* handle, uint32_t handle_size, int fd, uint64_t length, char** base
    ) noexcept nogil
    cdef void close(self, char* base, uint64_t length, bint by_descriptor) noexcept nogil

    cdef Outcome enter(self) noexcept nogil
    cdef void leave(self) noexcept nogil
    cdef Outcome copy_rows(self, Rows rows, int direction) noexcept nogil
    cdef Outcome copy_pitched(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome copy_run(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome start(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef uint64_t within_allocation(self, char* where, uint64_t size) noexcept nogil
    cdef Outcome copy_and_wait(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome copy_by_bounce(
        self, char* target, char* source, uint64_t size, int direction
    ) noexcept nogil
    cdef Outcome open_handle(self, char* handle, uint64_t length, uint64_t* base) noexcept nogil
    cdef Outcome open_descriptor(self, int fd, uint64_t length, uint64_t* base) noexcept nogil

cdef Outcome status(const char* call, int code) noexcept nogil
