from pinwire._coll.call cimport Part
from pinwire._coll.communicator cimport Communicator

# Who sends what to whom.
cdef enum:
    ONE_TO_ALL    # `sends` is one part or NULL, and `receives` is one part from the root or NULL
    ALL_TO_ALL    # `sends` is one part for everyone, and `receives` has one from each rank
    EACH_TO_EACH  # both have a part for each rank

cdef int copy(
    Communicator comm, int pattern, int root, Part* sends, Part* receives
) noexcept nogil
