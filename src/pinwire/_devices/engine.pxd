from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    UPLOAD    # from the host
    DOWNLOAD  # to the host
    WITHIN    # from this device, or from what `open` has mapped, to this device

cdef enum:
    BOUNCE_SIZE = 4 << 20
    MAX_HANDLE_BYTES = 64

# Describes a strided copy of `count` runs of `run` bytes. A step may be negative, and the source's
# may be 0.
cdef struct Rows:
    char* target
    int64_t target_step
    char* source
    int64_t source_step
    uint64_t run
    uint64_t count

# The result of a driver call. All zeros means success.
cdef struct Outcome:
    const char* call  # the call's name, as a static string
    int code          # the vendor's status code
    int meaning

# Values of Outcome.meaning, which mark the failures that a caller can act on.
cdef enum:
    FAILED
    NO_DEVICE_MEMORY
    IS_MAPPED      # a stale mapping of the same addresses is in the way
    NEEDS_BOUNCE   # that host memory cannot be copied directly

# A callback that returns an address range to its driver. It may outlive the engine that made it.
cdef struct Release:
    void (*call)(void* context, char* base, uint64_t length) noexcept nogil
    void* context

cdef class Engine:
    cdef readonly object backend
    cdef char* bounce       # BOUNCE_SIZE bytes of pinned host memory
    # `pin` works, and downloads are as fast to any host memory as to `bounce`.
    cdef bint pins_host
    cdef bint maps_hidden   # `open` may work on memory of a device that this process cannot see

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

cdef class Event:
    cdef Event next  # the next event of a chain, all of which must complete
    cdef int device  # as `_memory.device.registry` numbers it

    cdef Outcome query(self, bint* complete) noexcept nogil

cdef class Locator:
    cdef uint64_t generation_at(self, uint64_t addr) noexcept nogil


cdef inline Outcome outcome_of(const char* call, int code) noexcept nogil:
    if not code:
        call = NULL
    return Outcome(call, code, FAILED)
