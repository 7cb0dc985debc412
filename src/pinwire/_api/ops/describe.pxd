from pinwire._api.endpoint cimport Endpoint
from pinwire._protocol.op cimport Op

cdef str activity(Op* op, bint is_send)
cdef str queued_tags(Endpoint endpoint)
cdef list list_pending(Endpoint endpoint)
cdef list list_messages(Endpoint endpoint, unsigned long long after, size_t most)
