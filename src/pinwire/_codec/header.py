"""Writes, validates and compares message headers. header.pxd describes the format."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memchr, memcmp, memcpy, memset, strcpy, strlen
from cython.cimports.pinwire._codec.header import (
    LENT,
    ON_DEVICE,
    REQUIRED,
    STRUCTURE,
    UNMATCHED,
    ArrayEntry,
    ArrayHeader,
    ArrayInfo,
    ArrayTable,
    Contents,
    can_be_view,
)
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, overflows
from cython.cimports.pinwire._memory.device.copiers import CUDA, NEURON, DeviceId
from cython.cimports.pinwire._memory.inspection import BYTES, KINDS, View
from cython.cimports.pinwire._protocol.op import MALFORMED, NO_MEMORY, OK
from cython.cimports.pinwire._util.buffer import Buffer, extend, extend_or_raise

from pinwire._memory.array import dtypes

CODED = cython.declare(tuple, dtypes.CODED)
itemsizes = cython.declare(cython.char[256])  # by dtype code; 0 for an unused code
coded_texts = cython.declare(cython.char[8 * 256])
for index, dtype in enumerate(CODED):
    strcpy(coded_texts + 8 * cast(cython.int, index + 1), dtypes.CODED_TEXTS[index])
    itemsizes[index + 1] = dtype.itemsize


def write_array_header(header: pointer[Buffer], view: pointer[View]) -> cython.int:
    text_room: uint64_t = 0 if view.code else 8 + (view.text_size + 7) // 8 * 8
    array_header = cast(
        pointer[ArrayHeader],
        extend_or_raise(header, sizeof(ArrayHeader) + 8 * view.ndim + text_room),
    )
    array_header[0] = ArrayHeader(
        view.kind, view.ndim, view.code, 0, 0 if view.code else view.text_size
    )
    words = cast(pointer[int64_t], array_header + 1)
    for axis in range(view.ndim):
        words[axis] = view.shape[axis]
    if text_room:
        memset(words + view.ndim, 0, text_room)
        words[view.ndim] = view.itemsize
        memcpy(words + view.ndim + 1, view.text, view.text_size)
    if view.piece.device:
        array_header.flags = ON_DEVICE
        memcpy(extend_or_raise(header, sizeof(DeviceId)), view.device_id, sizeof(DeviceId))
    return 0


def read_table(table: pointer[ArrayTable], header: p_char, size: uint64_t) -> cython.int:
    """Parses and validates `header`, and returns OK, MALFORMED or NO_MEMORY.

    The table's leaves point into `header`, which must outlive them.
    """
    if size < sizeof(ArrayHeader):
        return MALFORMED
    end = header + size
    table.is_structure = cast(pointer[ArrayHeader], header).kind == STRUCTURE
    table.count, table.views, table.skeleton_size, table.has_device_arrays = 0, 0, 0, False
    count: uint32_t = 1
    if table.is_structure:
        if size < sizeof(Contents):
            return MALFORMED
        contents = cast(pointer[Contents], header)
        count, table.skeleton_size = contents.count, contents.skeleton_size
        header += sizeof(Contents)
        if (
            count > size // (sizeof(ArrayEntry) + sizeof(ArrayHeader))
            or table.skeleton_size > INT64_MAX
        ):
            return MALFORMED
    table.memory.size = 0
    table.leaves = cast(
        pointer[ArrayInfo], extend(address(table.memory), count * sizeof(ArrayInfo))
    )
    if table.leaves == NULL:
        return NO_MEMORY
    table.nbytes = table.skeleton_size
    for index in range(count):
        leaf: pointer[ArrayInfo] = table.leaves + index
        if not table.is_structure:
            leaf.entry.key_hash.low = leaf.entry.key_hash.high = leaf.entry.source = 0
            leaf.entry.role = REQUIRED
        elif cast(uint64_t, end - header) >= sizeof(ArrayEntry):
            leaf.entry = cast(pointer[ArrayEntry], header)[0]
            header += sizeof(ArrayEntry)
        else:
            return MALFORMED
        header = read_array_header(leaf, header, end)
        if header == NULL or leaf.entry.source > index or leaf.entry.role > UNMATCHED:
            return MALFORMED
        source: pointer[ArrayInfo] = table.leaves + leaf.entry.source
        table.has_device_arrays |= leaf.device_id != NULL
        if source == leaf and leaf.array_header.flags & LENT:
            if not can_be_view(leaf.array_header.kind):
                return MALFORMED
            leaf.view = table.views
            table.views += 1
        elif source == leaf:
            table.nbytes += leaf.nbytes
        elif source.entry.source != leaf.entry.source or source.nbytes != leaf.nbytes:
            return MALFORMED
        if table.nbytes > INT64_MAX:
            return MALFORMED
    table.count = count
    return OK if header == end else MALFORMED


def read_array_header(leaf: pointer[ArrayInfo], position: p_char, end: p_char) -> p_char:
    """Parses one array header, and returns the position after it, or NULL if it is malformed."""
    if cast(uint64_t, end - position) < sizeof(ArrayHeader):
        return NULL
    array_header = leaf.array_header = cast(pointer[ArrayHeader], position)
    size: uint64_t = sizeof(ArrayHeader) + 8 * array_header.ndim
    if not array_header.code:
        size += 8 + (cast(uint64_t, array_header.text_size) + 7) // 8 * 8
    leaf.device_id = (
        cast(pointer[DeviceId], position + size) if array_header.flags & ON_DEVICE else NULL
    )
    size += 0 if leaf.device_id == NULL else sizeof(DeviceId)
    if (
        size > cast(uint64_t, end - position)
        or array_header.kind >= KINDS
        or array_header.ndim > MAX_AXES
    ):
        return NULL
    if leaf.device_id != NULL and not CUDA <= leaf.device_id.kind <= NEURON:
        return NULL
    leaf.shape = cast(pointer[int64_t], array_header + 1)
    leaf.text = cast(p_char, leaf.shape + array_header.ndim + 1)
    leaf.itemsize = (
        itemsizes[array_header.code] if array_header.code else leaf.shape[array_header.ndim]
    )
    if leaf.itemsize < 0 or (array_header.code and (array_header.text_size or not leaf.itemsize)):
        return NULL
    nbytes: int64_t = leaf.itemsize
    for axis in range(array_header.ndim):
        if leaf.shape[axis] < 0 or overflows(nbytes, leaf.shape[axis], address(nbytes)):
            return NULL
    leaf.nbytes, leaf.partner, leaf.filled_from, leaf.view = nbytes, -1, -1, -1
    return position + size


def agree(message: pointer[ArrayInfo], target: pointer[ArrayInfo], partial: bint) -> bint:
    sent, wanted = message.array_header, target.array_header
    if message.nbytes > target.nbytes:
        return False
    if wanted.kind >= BYTES:
        return True
    may_be_longer: bint = partial and wanted.ndim == 1
    if sent.kind >= BYTES:
        whole_items: bint = not target.itemsize or message.nbytes % target.itemsize == 0
        return message.nbytes == target.nbytes or (may_be_longer and whole_items)
    if not (sent.code and sent.code == wanted.code) and not have_equal_dtypes(message, target):
        return False
    if may_be_longer:
        return True
    return sent.ndim == wanted.ndim and not memcmp(message.shape, target.shape, 8 * sent.ndim)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def have_equal_dtypes(one: pointer[ArrayInfo], other: pointer[ArrayInfo]) -> bint:
    """Compares two dtypes by the first line of their text."""
    size: uint64_t = 0
    other_size: uint64_t = 0
    text = first_line(one, address(size))
    other_text = first_line(other, address(other_size))
    return size == other_size and not memcmp(text, other_text, size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def first_line(leaf: pointer[ArrayInfo], size: pointer[uint64_t]) -> p_char:
    if leaf.array_header.code:
        size[0] = strlen(coded_texts + 8 * leaf.array_header.code)
        return coded_texts + 8 * leaf.array_header.code
    end = cast(p_char, memchr(leaf.text, ord("\n"), leaf.array_header.text_size))
    size[0] = leaf.array_header.text_size if end == NULL else end - leaf.text
    return leaf.text


def dtype_of(leaf: pointer[ArrayInfo]) -> object:
    """Raises ValueError if the text is no dtype of the leaf's item size."""
    if leaf.array_header.code:
        return CODED[leaf.array_header.code - 1]
    dtype = dtypes.from_text(leaf.text[: leaf.array_header.text_size])
    if dtype.itemsize != leaf.itemsize:
        raise ValueError("a dtype of the wrong size")
    return dtype


def shape_of(leaf: pointer[ArrayInfo]) -> tuple:
    return tuple([leaf.shape[axis] for axis in range(leaf.array_header.ndim)])
