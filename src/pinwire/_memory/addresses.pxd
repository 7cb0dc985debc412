from pinwire._memory.inspection cimport View

cdef object dtype_in(View* view)
