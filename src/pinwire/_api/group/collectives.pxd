from pinwire._coll.executor cimport Executor

cdef class Collectives:
    cdef public Executor _executor  # None once the group has been closed

    cdef object run(
        self, int kind, object first, object second, object op, object root, object timeout
    )
