from pinwire._transport.tls.records cimport Records

cdef class Session:
    cdef Records records
    cdef str version, cipher

    cdef void release(self) noexcept
    cdef object explain(self)
