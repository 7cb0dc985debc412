from pinwire._api.endpoint cimport Endpoint
from pinwire._protocol.channel cimport Op

cdef object explain(Endpoint endpoint, Op* op)
