from pinwire._memory.views cimport View

cdef object dtype_in(View* view)
