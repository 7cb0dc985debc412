from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._codec.packed cimport Packed
from pinwire._memory.host.imported cimport Bundle

cdef class Rebuild:
    cdef list values, arrays
    cdef bytes steps
    cdef Py_ssize_t next_value, next_step, step_count
    cdef object pickled  # an iterator over the stream's values, or None
    cdef object missing  # the error for the first part that could not be made
    cdef bint has_instances, may_pickle
    cdef Bundle* bundle
    cdef size_t next_descriptor

    cdef int unpickle(self, ScatterPlan plan) except -1
    cdef object instance(self, dict known, int depth)
    cdef int fail(self, object name, str problem, object cause) except -1
    cdef object attached(self, int depth)
    cdef object node(self, int depth)
    cdef object container(self, int step, int depth)
    cdef object rare(self, int step, int depth)
    cdef object take(self, object kind)

cdef object unpack(ScatterPlan plan, Packed target, bint may_pickle, list kept)
