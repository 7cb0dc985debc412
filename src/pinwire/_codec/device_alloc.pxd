from pinwire._codec.scatter_plan cimport Landing
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece

cdef bytes wanted_entries(Landing landing)
cdef dict requests_in(bytes meta, bytes wanted, int device)
cdef int list_pieces(dict made, size_t count, Buffer* buffer) except -1
cdef set homes_of(Landing landing)
cdef int finish(Landing landing, bint gdrcopy) except -1
cdef int download(Piece* piece, char* flat) except -1
