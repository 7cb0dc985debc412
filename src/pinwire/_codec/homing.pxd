from pinwire._codec.landing cimport Landing
from pinwire._memory.buffers cimport Buffer
from pinwire._memory.ferries cimport Fleet
from pinwire._memory.layout cimport Piece

cdef bytes wanted_entries(Landing landing, bint late)
cdef dict allocate(bytes meta, bytes wanted, int device)
cdef int list_pieces(dict made, size_t count, Fleet fleet, Buffer* buffer) except -1
cdef int finish(Landing landing, bytes table) except -1
cdef int download(Piece* piece, char* flat) except -1
