from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    UPLOAD    # from the host
    DOWNLOAD  # to the host
    WITHIN    # from this device, or from what `open` has mapped, to this device

cdef enum:
    BOUNCE_SIZE = 4 << 20
    MOST_HANDLE_BYTES = 64

# `count` runs of `run` bytes. A step may be negative, and the source's may be 0.
cdef struct Rows:
    char* target
    int64_t target_step
    char* source
    int64_t source_step
    uint64_t run
    uint64_t count

# How a driver call ended. All zeros is success.
cdef struct Outcome:
    const char* call  # its name, a constant
    int code          # the vendor's own
    int meaning

# Outcome.meaning, for the failures that a caller can do something about.
cdef enum:
    FAILED
    NO_DEVICE_MEMORY
    IS_MAPPED      # a stale mapping of the same addresses is in the way
    NEEDS_BOUNCE   # that host memory cannot be copied directly

cdef class Engine:
    cdef readonly object backend
    cdef char* bounce  # BOUNCE_SIZE bytes of pinned host memory

    cdef Outcome copy(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome finish(self) noexcept nogil

    cdef Outcome export_descriptor(self, uint64_t base, uint64_t length, int* fd) noexcept nogil
    cdef bint is_current(self, uint64_t base, uint64_t generation) noexcept nogil
    cdef Outcome open(
        self, char* handle, uint32_t handle_size, int fd, uint64_t length, char** base
    ) noexcept nogil
    cdef void close(self, char* base, uint64_t length, bint by_descriptor) noexcept nogil


cdef inline Outcome outcome_of(const char* call, int code) noexcept nogil:
    if not code:
        call = NULL
    return Outcome(call, code, FAILED)
