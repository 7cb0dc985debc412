from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.cache.lru cimport LruEntry, Stats, LruTable
from pinwire._memory.rcache.keys cimport KeyRange
from pinwire._memory.rcache.monitor cimport Reader

cdef struct Slot:
    LruEntry entry  # comes first, so that an LruEntry* can be cast to the slot
    PyObject* record

cdef class RegistrationRecord:
    cdef Slot slot
    cdef object handle
    cdef bint unwatched
    cdef uint64_t whole_holders  # how many holders have a key that covers the whole entry
    cdef uint32_t generation

cdef class Registry:
    cdef LruTable table
    cdef Stats stats
    cdef Reader reader
    cdef bint monitored
    cdef bint closed
    cdef uint32_t generation
    cdef LruTable pending  # ranges being registered, so that changes to them are noticed
    cdef Stats pending_stats
    cdef set records  # keeps alive what the tables point to

    cdef void catch_up(self) noexcept
    cdef RegistrationRecord find(self, KeyRange* key)
    cdef void invalidate(self, int kind, uint64_t start, uint64_t end) noexcept
    cdef KeyRange widen(self, KeyRange* key) noexcept
    cdef int begin(self, RegistrationRecord record, KeyRange* extent) except -1
    cdef int abandon(self, RegistrationRecord record) except -1
    cdef void publish(self, RegistrationRecord record, KeyRange* key, bint absorb) noexcept
    cdef void hold(self, RegistrationRecord record, KeyRange* key) noexcept
    cdef bint release(self, RegistrationRecord record, KeyRange* key) noexcept
    cdef RegistrationRecord take_finished(self)
    cdef list listed(self)
    cdef void retire_all(self) noexcept
