from pinwire._memory.views cimport View

cdef tuple strides_of(View* view)
