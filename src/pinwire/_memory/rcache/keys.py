"""The keys of the registration cache, and the addresses that each one stands for."""

import operator

import cython
import numpy as np
from cython import address as address_of
from cython import cast, pointer
from cython.cimports.libc.limits import INT_MAX
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._memory import inspection, rows
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.inspection import NUMPY_SCALAR, View
from cython.cimports.pinwire._memory.rcache.keys import DMABUF, SPAN, KeyRange

from pinwire._memory.array import frameworks
from pinwire._memory.device import backends
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import UnavailableError


@cython.final
@cython.cclass
class Span:
    """`length` bytes at `address`. A cache rounds it outward to whole pages."""

    __match_args__ = ("address", "length")

    def __cinit__(self, address: object, length: object) -> None:
        address, length = whole_number("address", address), whole_number("length", length)
        check_range(address, length)
        self.address, self.length = address, length

    def __reduce__(self) -> tuple:
        return Span, (self.address, self.length)

    def __eq__(self, other: object) -> object:
        return self.__reduce__() == other.__reduce__() if type(other) is Span else NotImplemented

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __repr__(self) -> str:
        return f"Span(address={self.address:#x}, length={self.length})"


@cython.final
@cython.cclass
class DmaBuf:
    """`length` bytes at `offset` in a dma-buf that starts at `base_address`. Never rounded."""

    __match_args__ = ("fd", "offset", "length", "base_address")

    def __cinit__(self, fd: object, offset: object, length: object, base_address: object) -> None:
        fd, offset = whole_number("fd", fd), whole_number("offset", offset)
        length = whole_number("length", length)
        base_address = whole_number("base_address", base_address)
        if fd > INT_MAX:
            raise ValueError(f"fd {fd} is too large for a file descriptor")
        check_range(base_address + offset, length)
        self.fd, self.offset, self.length, self.base_address = fd, offset, length, base_address

    def __reduce__(self) -> tuple:
        return DmaBuf, (self.fd, self.offset, self.length, self.base_address)

    def __eq__(self, other: object) -> object:
        return self.__reduce__() == other.__reduce__() if type(other) is DmaBuf else NotImplemented

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __repr__(self) -> str:
        return (
            f"DmaBuf(fd={self.fd}, offset={self.offset}, length={self.length}, "
            f"base_address={self.base_address:#x})"
        )


def whole_number(name: str, value: object) -> object:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return number


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_range(start: object, length: object) -> cython.int:
    if not length:
        raise ValueError("a key must not be empty, but its length is 0")
    if start + length > UINT64_MAX:
        raise ValueError(f"{length} bytes at {start:#x} wrap around the end of the address space")
    return 0


def locate(key: object, page_size: uint64_t, extent: pointer[KeyRange]) -> object:
    """Fills in `extent`. For an array, returns what keeps its memory in place."""
    holder = None
    if type(key) is Span:
        span = cast(Span, key)
        extent.start, extent.end = span.address, span.address + span.length
    elif type(key) is DmaBuf:
        buffer = cast(DmaBuf, key)
        extent.kind, extent.start = DMABUF, buffer.base_address + buffer.offset
        extent.end = extent.start + buffer.length
        return None
    else:
        holder = locate_array(key, extent)
    extent.kind = SPAN
    extent.start &= -page_size
    extent.end = (extent.end + page_size - 1) & -page_size
    if extent.end == 0:
        raise ValueError(f"rounded to pages, {key!r} wraps around the end of the address space")
    return holder


def is_on_device(holder: object, extent: pointer[KeyRange]) -> cython.bint:
    """Whether a key is device memory, given the results of `locate`.

    For a `Span`, only the drivers that are already loaded are asked.
    """
    if holder is not None:
        return frameworks.is_instance(holder, "pinwire._memory.device.device_arrays", "DeviceArray")
    for runtime in list(backends.runtimes.values()):
        try:
            if runtime.device_of(extent.start) is not None:
                return True
        except UnavailableError:
            continue  # a forked child has no device memory
    return False


@cython.cfunc
def locate_array(value: object, extent: pointer[KeyRange]) -> object:
    """Sets `extent` to the range from the array's lowest byte to its highest, gaps included."""
    view = cython.declare(View)
    try:
        holder = inspection.inspect(value, address_of(view), True)
        if holder is None and isinstance(value, np.ndarray):  # a subclass
            holder = inspection.inspect(np.asarray(value), address_of(view), True)
    except (TypeError, ValueError) as noun:
        reraise_interrupt(noun)
        kind = TypeError if isinstance(noun, TypeError) else ValueError
        raise kind(f"cannot register {noun}") from None
    if holder is None or view.kind == NUMPY_SCALAR:
        raise TypeError(f"a key is a Span, a DmaBuf or an array, not {type(value).__name__}")
    span = cython.declare(Piece)
    rows.span_of(address_of(view.piece), address_of(span))
    extent.start = cast(uintptr_t, span.base)
    extent.end = extent.start + span.nbytes
    free(view.piece.axes)
    if not view.piece.nbytes:
        raise ValueError("a key must not be empty, but the array has no bytes")
    return holder
