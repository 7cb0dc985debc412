# A growable byte buffer, for use without the GIL. A zeroed struct is an empty buffer.

from libc.stdlib cimport free, realloc

cdef struct Buffer:
    char* data
    size_t size
    size_t capacity

cdef enum:
    MAX_RETAINED = 8192


cdef inline char* extend(Buffer* buffer, size_t size) noexcept nogil:
    # Appends `size` bytes and returns their address, or NULL if out of memory. Earlier bytes may
    # move.
    cdef size_t capacity
    cdef char* data
    if buffer.size + size > buffer.capacity or buffer.data == NULL:
        capacity = max(buffer.size + size, 2 * buffer.capacity, 64)
        data = <char*>realloc(buffer.data, capacity)
        if data == NULL:
            return NULL
        buffer.data, buffer.capacity = data, capacity
    buffer.size += size
    return buffer.data + buffer.size - size


cdef inline char* extend_or_raise(Buffer* buffer, size_t size) except NULL:
    cdef char* data = extend(buffer, size)
    if data == NULL:
        raise MemoryError(f"cannot allocate {buffer.size + size} bytes to describe a message")
    return data


cdef inline void free_buffer(Buffer* buffer) noexcept nogil:
    free(buffer.data)
    buffer.data = NULL
    buffer.size = buffer.capacity = 0


cdef inline void empty_buffer(Buffer* buffer) noexcept nogil:
    # A small allocation is kept for the next message.
    buffer.size = 0
    if buffer.capacity > MAX_RETAINED:
        free_buffer(buffer)
