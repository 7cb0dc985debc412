from libc.stdint cimport uint64_t
from pinwire._protocol.rndv.device_import cimport DeviceImports
from pinwire._protocol.rndv.method cimport Method

cdef enum:
    MAX_PARTS = 1024    # the most copies that one step starts
    MAX_ROWS = 1 << 16  # the most rows in one of those copies
    # One step downloads at most this much, since the driver blocks on a copy to unpinned memory.
    MAX_DOWNLOADED = 8 << 20

cdef struct IpcState:
    DeviceImports imports
    bint downloads   # this side also copies the extents whose target is host memory
    uint64_t by_ipc  # bytes that were copied from a mapping
    uint64_t asked   # bytes that the sender is to put in its staging buffer
    uint64_t staged  # bytes that it has put there
    char* staging

cdef class DeviceIpc(Method):
    pass
