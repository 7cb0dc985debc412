from pinwire._transport.fabric.domain cimport Port
from pinwire._transport.fabric.packets cimport Ask, Packets

cdef bint serve(Packets packets, Port* port, void* context) noexcept nogil

cdef ssize_t push(Port* port, Ask* ask, void* source, void* descriptor, void* context) noexcept nogil
