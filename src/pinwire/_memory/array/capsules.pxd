from cpython.object cimport PyObject

# Declared as nogil because the deleters decide for themselves whether to take the GIL.
cdef extern from "Python.h" nogil:
    ctypedef int PyGILState_STATE

    bint Py_IsInitialized()
    PyGILState_STATE PyGILState_Ensure()
    void PyGILState_Release(PyGILState_STATE)
    void Py_IncRef(PyObject*)
    void Py_DecRef(PyObject*)
    bint PyCapsule_IsValid(PyObject*, const char*)
    void* PyCapsule_GetPointer(PyObject*, const char*)

cdef extern from "Python.h":
    object PyCapsule_New(void*, const char*, void (*)(PyObject*) noexcept nogil)
