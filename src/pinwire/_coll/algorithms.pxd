from pinwire._coll.call cimport Call
from pinwire._coll.communicator cimport Communicator

cdef enum:
    BLOCK_SIZE = 16 << 20  # a reduction among hosts takes this much at a time, to bound its memory

cdef int run(Communicator comm, Call* call) noexcept nogil
