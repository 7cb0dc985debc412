from libc.stdint cimport uint64_t
from pinwire._util.buffer cimport Buffer

cdef enum:
    WORDS_SEARCHED = 8

cdef struct Watch:
    uint64_t* word  # the field of the storage's C++ object that holds its data pointer
    uint64_t address

cdef int watch(list holders, object bare, Buffer* watches) except -1
cdef bint locate(object holder, Watch* found) except -1


cdef inline bint have_moved(Buffer* watches) noexcept nogil:
    if watches == NULL:
        return False
    cdef Watch* each = <Watch*>watches.data
    cdef size_t index
    for index in range(watches.size // sizeof(Watch)):
        if each[index].word[0] != each[index].address:
            return True
    return False
