from libc.stdint cimport int64_t, uint64_t
from pinwire._devices.engine cimport Event, Locator

cdef enum:
    MAX_REMEMBERED = 65536  # the most allocations cached for one kind of device
    UNSHARED = 255           # stands in for the handle's size if there is no IPC handle

# What the driver has reported about one allocation, cached so that it is asked only once.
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
    cdef list recent         # the allocations of the current structure's arrays, by address
    cdef uint64_t structure  # the number of the current structure

    cdef KnownAllocation find(self, uint64_t addr, uint64_t structure)
    cdef KnownAllocation look_up(self, uint64_t addr)
    cdef KnownAllocation ask_driver(self, uint64_t addr)

cdef class DeviceArray:
    cdef readonly object owner, accelerator
    cdef object stream          # a stream in DLPack's numbering, or a function that returns one
    cdef KnownAllocation first  # None if the array is empty
    cdef list chunks            # None unless the array spans several chunks of a mapped range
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
