from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece

cdef bytes wanted_entries(ScatterPlan plan)
cdef dict requests_in(bytes header, bytes wanted, int device)
cdef int list_pieces(dict made, size_t count, Buffer* buffer) except -1
cdef set sender_devices(ScatterPlan plan)
cdef int finish(ScatterPlan plan, bint gdrcopy) except -1
cdef int download(Piece* piece, char* flat) except -1
