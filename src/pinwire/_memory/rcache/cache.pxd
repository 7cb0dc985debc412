from libc.stdint cimport uint64_t
from pinwire._memory.rcache.keys cimport KeyRange
from pinwire._memory.rcache.table cimport RegistrationRecord, Registry

cdef class Lease

cdef class RegistrationCache:
    cdef Registry registry
    cdef object register
    cdef object deregister
    cdef uint64_t page_size
    cdef int callbacks  # how many callbacks are running, on all threads
    cdef object __weakref__

    cdef Lease new_lease(self, object key)
    cdef bint search(self, Lease lease) except -1
    cdef int check_open(self) except -1
    cdef int register_missing(self, Lease lease, object key) except -1
    cdef int register_once(self, Lease lease, object key, KeyRange* extent, RegistrationRecord record) except -1
    cdef int watch(self, RegistrationRecord record, Lease lease) except -1
    cdef int tidy(self, bint raising) except -1
    cdef int deregister_finished(self, bint raising) except -1

cdef class Lease:
    cdef RegistrationCache cache  # None unless the lease is held
    cdef RegistrationRecord record
    cdef KeyRange key
    cdef object array

    cdef bint let_go(self) noexcept
