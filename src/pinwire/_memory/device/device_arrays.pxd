from libc.stdint cimport int64_t, uint64_t
from pinwire._devices.engine cimport Event, Locator

cdef enum:
    MAX_REMEMBERED = 65536  # allocations of one kind of device
    UNSHARED = 255           # in place of a handle's size

# What has been learnt about one allocation, so that the driver is asked only once.
cdef class KnownAllocation:
    cdef object accelerator, allocation
    cdef uint64_t base, end, context
    cdef bint is_chunk
    cdef bytes record  # None until a peer needs it
    cdef bint is_shared

    cdef bytes export(self)

# The allocations of one kind of device.
cdef class Allocations:
    cdef str kind
    cdef object runtime
    cdef Locator locator
    cdef dict by_generation, by_extent
    cdef list recent         # those that one structure's arrays lie in, by address
    cdef uint64_t structure  # its number

    cdef KnownAllocation find(self, uint64_t place, uint64_t structure)
    cdef KnownAllocation look_up(self, uint64_t place)
    cdef KnownAllocation ask_driver(self, uint64_t place)

cdef class DeviceArray:
    cdef readonly object owner, accelerator
    cdef object stream          # as DLPack numbers them, or a function that names the current one
    cdef KnownAllocation first  # None if the array is empty
    cdef list chunks            # None unless the array lies in several
    cdef bint contiguous

cdef DeviceArray locate(
    str kind, object number, uint64_t start, int64_t itemsize, int ndim, int64_t* shape,
    int64_t* strides, uint64_t structure
)
cdef int wait_for_streams(list arrays, object timeout) except -1
cdef Event record_events(list arrays)
cdef Event record_event(object accelerator, object stream, uint64_t context, Event others)
cdef bytes records_of(list arrays)
cdef bytes record_of(object accelerator, object allocation, object handle, bint is_staging)
cdef list needing_staging(list arrays, bint in_rows)
