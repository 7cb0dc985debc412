from libc.stdint cimport uintptr_t


cdef inline int store_addresses(void** slots, tuple names, dict addresses) except -1:
    # Fills a struct of function pointers, whose fields are in the order of `names`. A function that
    # the library lacks is NULL.
    cdef Py_ssize_t index
    for index in range(len(names)):
        slots[index] = <void*><uintptr_t>addresses.get(names[index], 0)
    return 0
