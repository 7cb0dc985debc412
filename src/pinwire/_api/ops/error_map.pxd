from pinwire._api.endpoint cimport Endpoint
from pinwire._protocol.op cimport Op

cdef object explain(Endpoint endpoint, Op* op)
