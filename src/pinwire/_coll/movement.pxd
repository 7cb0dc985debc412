from pinwire._coll.call cimport Part
from pinwire._coll.communicator cimport Communicator

cdef int move(Communicator comm, int pattern, int root, Part* sends, Part* receives) noexcept nogil
cdef int gather_summaries(Communicator comm) noexcept nogil
