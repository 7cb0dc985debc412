from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.cache.lru cimport Entry, Stats, Table
from pinwire._memory.rcache.keys cimport Extent
from pinwire._memory.rcache.monitor cimport Reader

cdef struct Slot:
    Entry entry  # first, so that what a table finds is the slot
    PyObject* record

cdef class Record:
    cdef Slot slot
    cdef object handle
    cdef bint unwatched
    cdef uint64_t whole_holders  # whose keys cover all of the entry
    cdef uint32_t generation

cdef class Registry:
    cdef Table table
    cdef Stats stats
    cdef Reader reader
    cdef bint monitored
    cdef bint closed
    cdef uint32_t generation
    cdef Table pending  # ranges being registered, so that changes to them are noticed
    cdef Stats pending_stats
    cdef set records  # keeps alive what the tables point to

    cdef void catch_up(self) noexcept
    cdef Record find(self, Extent* key)
    cdef void invalidate(self, int kind, uint64_t start, uint64_t end) noexcept
    cdef Extent widen(self, Extent* key) noexcept
    cdef int begin(self, Record record, Extent* extent) except -1
    cdef int abandon(self, Record record) except -1
    cdef void publish(self, Record record, Extent* key, bint absorb) noexcept
    cdef void hold(self, Record record, Extent* key) noexcept
    cdef bint release(self, Record record, Extent* key) noexcept
    cdef Record take_finished(self)
    cdef list listed(self)
    cdef void retire_all(self) noexcept

cdef Record record_of(Entry* entry)
cdef bint covers(Extent* key, Entry* entry) noexcept
