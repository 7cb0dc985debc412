/* The entry to the library that holds every compiled module. CMake lists them in modules.h. */

#include <Python.h>

#define MODULE(name, initialiser) PyObject *initialiser(void);
#include "modules.h"
#undef MODULE

static const struct {
    const char *name;
    PyObject *(*initialiser)(void);
} modules[] = {
#define MODULE(name, initialiser) {name, initialiser},
#include "modules.h"
#undef MODULE
};
enum { COUNT = sizeof modules / sizeof modules[0] };

static PyObject *names(PyObject *self, PyObject *unused)
{
    PyObject *found = PyTuple_New(COUNT);
    for (int index = 0; found != NULL && index < COUNT; index++) {
        PyObject *name = PyUnicode_FromString(modules[index].name);
        if (name == NULL)
            Py_CLEAR(found);
        else
            PyTuple_SET_ITEM(found, index, name);
    }
    return found;
}

static PyObject *create(PyObject *self, PyObject *arguments)
{
    int index;
    PyObject *spec;
    if (!PyArg_ParseTuple(arguments, "iO", &index, &spec))
        return NULL;
    if (index < 0 || index >= COUNT)
        return PyErr_Format(PyExc_IndexError, "there is no compiled module %d", index);
    /* Cython's modules initialise in two phases (PEP 489), so this returns only a definition. */
    PyModuleDef *definition = (PyModuleDef *)modules[index].initialiser();
    return definition == NULL ? NULL : PyModule_FromDefAndSpec(definition, spec);
}

static PyMethodDef functions[] = {
    {"names", names, METH_NOARGS, "Returns the full names of the modules."},
    {"create", create, METH_VARARGS, "Creates the module at an index of names(), from its spec."},
    {NULL},
};

static PyModuleDef library = {PyModuleDef_HEAD_INIT, .m_name = "compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit_compiled(void)
{
    return PyModuleDef_Init(&library);
}
