from cpython.object cimport PyTypeObject
from libc.stdint cimport int64_t

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyArray_Descr
    ctypedef Py_ssize_t npy_intp

    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(
        PyTypeObject*, PyArray_Descr*, int, npy_intp*, npy_intp*, void*, int, void*
    )

cdef object new_array(object dtype, int ndim, int64_t* shape)
cdef object array_over(
    char* data, object owner, object dtype, int ndim, int64_t* shape, int64_t* strides,
    bint writable
)
