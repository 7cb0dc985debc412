from libc.stdint cimport uint32_t, uint64_t
from pinwire._devices.engine cimport BOUNCE_SIZE, Engine, Outcome, Rows
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Cursor, Piece

cdef enum:
    MAX_DEVICES = 64
    HALF = <int>BOUNCE_SIZE // 2
    MIN_DIRECT = 64 << 10
    STAGING_SIZE = 32 << 20
    MAX_IDLE = 4

# The values of DeviceId.kind, in the order of `names.KINDS`.
cdef enum:
    CUDA = 1
    ROCM
    NEURON

# Identifies a device between processes.
cdef struct DeviceId:
    uint32_t kind
    uint32_t index  # the device's number in the process that has the array
    char identity[16]

cdef struct Failure:
    Outcome outcome  # `outcome.call` is NULL if nothing has failed
    int device

cdef class DeviceCopier:
    cdef Engine engine
    cdef int device
    cdef uint32_t kind
    cdef bytes identities  # 16 bytes for each device of this kind that the process sees
    cdef char* names       # points to the bytes of `identities`, for use without the GIL
    cdef int count
    cdef object staging_owner
    cdef char* staging
    cdef bint busy, downloading
    cdef Rows held         # a copy held back so that the next can join it; none if run is 0
    cdef int held_direction
    cdef int number        # the device's number among those of its kind
    cdef uint64_t half, used  # the offset of the current bounce half, and the bytes used of it
    # For downloads: the bytes in the current half, those on their way into the other half, and
    # those still to be requested, which start at `ahead`.
    cdef uint64_t filled, coming, ahead_left
    cdef Cursor ahead
    # For uploads: the target of the last bytes put in the bounce buffer, whose copy has not
    # started.
    cdef Piece* pending
    cdef uint64_t pending_offset, pending_size

    cdef bint sees(self, DeviceId* device_id) noexcept nogil
    cdef bint is_on(self, DeviceId* device_id) noexcept nogil
    cdef uint64_t read(self, char* flat, uint64_t size) noexcept nogil

cdef class Copier:
    cdef void* device_copiers[<int>MAX_DEVICES]
    cdef list kept
    cdef uint64_t touched  # a bit for each device used since the last `finish`
    cdef uint32_t generation
    cdef Failure failure
    cdef bint stores       # whether small uploads try `Engine.store` first
    cdef Buffer pins       # pins of shared host memory, held until the copies have finished

    cdef DeviceCopier prepare(self, int device)
    cdef int prepare_for(self, Piece* pieces, size_t count) except -1
    cdef char* prepare_staging(self, int device) except NULL
    cdef void gather(self, Cursor* cursor, char* flat, uint64_t size, uint64_t left) noexcept nogil
    cdef void scatter(self, Cursor* cursor, char* flat, uint64_t size) noexcept nogil
    cdef void copy(self, Cursor* target, Cursor* source, uint64_t size) noexcept nogil
    cdef void copy_piece(self, Piece* target, Piece* source) noexcept nogil
    cdef Failure finish(self) noexcept nogil

    cdef void* enter(self, int device, bint downloading) noexcept nogil
    cdef uint64_t load(self, DeviceCopier device_copier, Cursor* cursor, char* flat, uint64_t size) noexcept nogil
    cdef void copy_within(self, Cursor* target, Cursor* source, uint64_t size) noexcept nogil
    cdef uint64_t copy_directly(
        self, Cursor* device, Cursor* host, uint64_t size, int direction
    ) noexcept nogil
    cdef char* pinned(self, DeviceCopier device_copier, Cursor* host, uint64_t* size) noexcept nogil
    cdef void refill(self, DeviceCopier device_copier, Cursor* cursor, uint64_t left) noexcept nogil
    cdef void fetch(self, DeviceCopier device_copier) noexcept nogil
    cdef void start_pending(self, DeviceCopier device_copier) noexcept nogil
    cdef void start(
        self, DeviceCopier device_copier, Cursor* target, Cursor* source, uint64_t size, int direction
    ) noexcept nogil
    cdef void queue(self, DeviceCopier device_copier, Rows* rows, int direction) noexcept nogil
    cdef void queue_held(self, DeviceCopier device_copier) noexcept nogil
    cdef void flush(self, DeviceCopier device_copier) noexcept nogil
    cdef void wait(self, DeviceCopier device_copier) noexcept nogil
    cdef void settle(self, DeviceCopier device_copier) noexcept nogil
    cdef void note(self, DeviceCopier device_copier, Outcome outcome) noexcept nogil

cdef Copier borrow(bint stores=*)
cdef int give_back(Copier copier) except -1
cdef int drop_idle() except -1
cdef int conclude(Copier copier) except -1
cdef object error_of(Failure failure)


cdef inline bint has_failed(Failure failure) noexcept nogil:
    return failure.outcome.call != NULL
