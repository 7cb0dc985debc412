"""Finds a library that the process has loaded, under whatever name a wheel gave its copy.

It is compiled because the loader holds its lock during the walk, which must not wait for the GIL.
"""

import cython
from cython import NULL, address, cast, p_void, pointer, size_t
from cython.cimports.libc.string import strlen, strncmp, strncpy, strrchr
from cython.cimports.pinwire._devices.rocm.libraries import Search, dl_iterate_phdr, dl_phdr_info


def loaded_library(prefix: bytes) -> object:
    """Returns the path of the first library whose file name starts with `prefix`, or None."""
    search = cython.declare(Search)
    search.prefix, search.length = prefix, len(prefix)
    with cython.nogil:
        found = dl_iterate_phdr(visit, address(search))
    return search.path[: strlen(search.path)] if found else None


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def visit(library: pointer[dl_phdr_info], size: size_t, data: p_void) -> cython.int:
    search = cast(pointer[Search], data)
    if library.dlpi_name == NULL or strlen(library.dlpi_name) >= cython.sizeof(search.path):
        return 0
    slash = strrchr(library.dlpi_name, ord("/"))
    if slash == NULL or strncmp(slash + 1, search.prefix, search.length):
        return 0
    strncpy(search.path, library.dlpi_name, cython.sizeof(search.path))
    return 1
