"""GDRCopy, which maps GPU memory so that the CPU can store a few bytes in it directly."""

import ctypes

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer
from cython.cimports.libc.stdint import uint64_t, uintptr_t
from cython.cimports.pinwire._devices.cuda.gdrcopy import MAX_PAGES, PAGE, Library, Page
from cython.cimports.pinwire._linux import fork

from pinwire.errors import UnavailableError

SONAME = "libgdrapi.so.2"
CALLS = (
    "gdr_open",
    "gdr_close",
    "gdr_pin_buffer",
    "gdr_unpin_buffer",
    "gdr_map",
    "gdr_unmap",
    "gdr_copy_to_mapping",
)
gdr = cython.declare(Library)


def load() -> str:
    """Loads the library, and returns its version."""
    slots = cast(pointer[p_void], address(gdr))
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        library = ctypes.CDLL(SONAME)
        for index, name in enumerate(CALLS):
            addr: uintptr_t = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
            slots[cast(cython.int, index)] = cast(p_void, addr)
        library.gdr_runtime_get_version(ctypes.byref(major), ctypes.byref(minor))
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"cannot load {SONAME}: {error}") from None
    return f"{major.value}.{minor.value}"


@cython.final
@cython.cclass
class Mappings:
    """The pages that one engine has mapped, in a session of its own: sessions are not thread-safe.

    A mapping may outlive its memory without notice, so each is keyed by the buffer id.
    """

    def __init__(self) -> None:
        load()
        self.session, self.generation = gdr.gdr_open(), fork.generation
        if self.session == NULL:
            raise UnavailableError(f"{SONAME} cannot open its driver")

    def __dealloc__(self) -> None:
        if self.session != NULL and self.generation == fork.generation:
            for index in range(cast(cython.int, MAX_PAGES)):
                self.drop(address(self.pages[index]))
            gdr.gdr_close(self.session)

    def find(self, start: uint64_t, buffer_id: uint64_t) -> pointer[Page]:
        for index in range(cast(cython.int, MAX_PAGES)):
            page = address(self.pages[index])
            if page.start == start and page.buffer_id == buffer_id:
                return page
            if page.start == start:
                self.drop(page)
        return NULL

    def add(self, start: uint64_t, buffer_id: uint64_t, is_suitable: bint) -> pointer[Page]:
        """Maps a page in place of the oldest. A failure is cached too, so it is not retried."""
        page = address(self.pages[self.oldest])
        self.oldest = (self.oldest + 1) % MAX_PAGES
        self.drop(page)
        page.start, page.buffer_id = start, buffer_id
        if not is_suitable or gdr.gdr_pin_buffer(
            self.session, start, PAGE, 0, 0, address(page.handle)
        ):
            return page
        if gdr.gdr_map(self.session, page.handle, address(page.mapped), PAGE):
            page.mapped = NULL
            gdr.gdr_unpin_buffer(self.session, page.handle)
        return page

    def write(self, page: pointer[Page], target: uint64_t, source: p_char, size: uint64_t) -> bint:
        if page.mapped == NULL:
            return False
        addr: p_char = cast(p_char, page.mapped) + (target - page.start)
        return not gdr.gdr_copy_to_mapping(page.handle, addr, source, size)

    def drop(self, page: pointer[Page]) -> cython.void:
        if page.mapped != NULL:
            gdr.gdr_unmap(self.session, page.handle, page.mapped, PAGE)
            gdr.gdr_unpin_buffer(self.session, page.handle)
        page.start, page.buffer_id, page.mapped = 0, 0, NULL
