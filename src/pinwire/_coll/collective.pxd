from libc.stdint cimport int64_t
from pinwire._coll.call cimport Call, Part, Signature
from pinwire._coll.communicator cimport Communicator
from pinwire._coll.objects cimport Objects
from pinwire._coll.operands cimport Operands
from pinwire._memory.array.layout cimport Piece
from pinwire._util.buffer cimport Buffer

cdef class Collective:
    cdef Call call
    cdef Communicator comm
    cdef object options
    cdef Operands operands
    cdef Objects objects
    cdef object value   # what the call returns, once its objects have been built
    cdef object error   # what writing its results raised
    cdef object owner   # the group, which stays open while a posted call runs
    cdef bint is_finished
    cdef Signature signature
    cdef Buffer tables, storages

    cdef int prepare(self, int kind, object first, object second, object op, object root) except -1
    cdef void refuse(self) noexcept
    cdef int watch_storages(self) except -1
    cdef int finish(self) except -1
    cdef object take_result(self)
    cdef void clear(self) noexcept

    cdef int prepare_reduction(self, object arrays, object out) except -1
    cdef int prepare_reduce_scatter(self, object array, object out) except -1
    cdef int list_sections(self, int count, int first_target) except -1
    cdef int prepare_broadcast(self, object arrays) except -1
    cdef int prepare_allgather(self, object array, object out) except -1
    cdef int prepare_alltoall(self, object arrays, object outs) except -1
    cdef int prepare_objects(self, object given) except -1
    cdef int add_each(self, object arrays, int use, Signature* signatures, str name) except -1
    cdef void list_each(self, int first, int count, Part* parts, Piece* pieces) noexcept
    cdef char* make_tables(self, size_t size) except NULL
