from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport Method
from pinwire._protocol.wire cimport ControlFrame
from pinwire._util.buffer cimport Buffer

cdef enum:
    MAX_MAPPINGS = 65536
    MAX_PARTS = 1024    # the most copies that one step starts
    MAX_ROWS = 1 << 16  # the most rows in one of those copies
    # One step downloads at most this much, since the driver blocks on a copy to unpinned memory.
    MAX_DOWNLOADED = 8 << 20
    SLOW_FAILURE = 1500000000  # ns
    AWAITED = -2  # stands for a descriptor that the sender has been asked for

cdef struct IpcState:
    bint downloads   # this side also copies the extents whose target is host memory
    Buffer mappings  # held until the copies have finished
    uint64_t by_ipc  # bytes that were copied from a mapping
    uint64_t asked   # bytes that the sender is to put in its staging buffer
    uint64_t staged  # bytes that it has put there
    char* staging
    int descriptor   # for the allocation that is being mapped, or -1, or AWAITED

cdef bint on_handle(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef void on_released(Channel channel, ControlFrame* control) noexcept nogil
cdef void end(Channel channel) noexcept nogil

cdef class DeviceIpc(Method):
    pass
