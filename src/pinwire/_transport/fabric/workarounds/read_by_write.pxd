from pinwire._transport.fabric.domain cimport Port
from pinwire._transport.fabric.packets cimport Packets

cdef bint serve(Packets packets, Port* port, void* context) noexcept nogil
