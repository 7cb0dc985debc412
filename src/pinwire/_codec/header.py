"""Writes, checks and compares tables of arrays. The .pxd gives the format."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memchr, memcmp, memcpy, memset, strcpy, strlen
from cython.cimports.pinwire._codec.header import (
    LENT,
    ON_DEVICE,
    REQUIRED,
    STRUCTURE,
    UNPLACED,
    Contents,
    Entry,
    Form,
    Leaf,
    Table,
    can_be_view,
)
from cython.cimports.pinwire._memory.array.layout import MOST_AXES, overflows
from cython.cimports.pinwire._memory.device.copiers import CUDA, NEURON, Home
from cython.cimports.pinwire._memory.inspection import BYTES, KINDS, View
from cython.cimports.pinwire._protocol.channel import MALFORMED, NO_MEMORY, OK
from cython.cimports.pinwire._util.buffer import Buffer, extend, extend_or_raise

from pinwire._memory.array import dtypes

CODED = cython.declare(tuple, dtypes.CODED)
itemsizes = cython.declare(cython.char[256])  # by code; 0 for one that does not exist
coded_texts = cython.declare(cython.char[8 * 256])
for index, dtype in enumerate(CODED):
    strcpy(coded_texts + 8 * cast(cython.int, index + 1), dtypes.to_text(dtype))
    itemsizes[index + 1] = dtype.itemsize


def write_form(meta: pointer[Buffer], view: pointer[View]) -> cython.int:
    text_room: uint64_t = 0 if view.code else 8 + (view.text_size + 7) // 8 * 8
    form = cast(pointer[Form], extend_or_raise(meta, sizeof(Form) + 8 * view.ndim + text_room))
    form[0] = Form(view.kind, view.ndim, view.code, 0, 0 if view.code else view.text_size)
    words = cast(pointer[int64_t], form + 1)
    for axis in range(view.ndim):
        words[axis] = view.shape[axis]
    if text_room:
        memset(words + view.ndim, 0, text_room)
        words[view.ndim] = view.itemsize
        memcpy(words + view.ndim + 1, view.text, view.text_size)
    if view.piece.device:
        form.flags = ON_DEVICE
        memcpy(extend_or_raise(meta, sizeof(Home)), view.home, sizeof(Home))
    return 0


def read_table(table: pointer[Table], meta: p_char, size: uint64_t) -> cython.int:
    """The leaves point into `meta`. Returns OK, MALFORMED or NO_MEMORY."""
    if size < sizeof(Form):
        return MALFORMED
    end = meta + size
    table.is_structure = cast(pointer[Form], meta).kind == STRUCTURE
    table.count, table.views, table.skeleton_size, table.has_homes = 0, 0, 0, False
    count: uint32_t = 1
    if table.is_structure:
        if size < sizeof(Contents):
            return MALFORMED
        contents = cast(pointer[Contents], meta)
        count, table.skeleton_size = contents.count, contents.skeleton_size
        meta += sizeof(Contents)
        if count > size // (sizeof(Entry) + sizeof(Form)) or table.skeleton_size > INT64_MAX:
            return MALFORMED
    table.memory.size = 0
    table.leaves = cast(pointer[Leaf], extend(address(table.memory), count * sizeof(Leaf)))
    if table.leaves == NULL:
        return NO_MEMORY
    table.nbytes = table.skeleton_size
    for index in range(count):
        leaf: pointer[Leaf] = table.leaves + index
        if not table.is_structure:
            leaf.entry.place.low = leaf.entry.place.high = leaf.entry.source = 0
            leaf.entry.role = REQUIRED
        elif cast(uint64_t, end - meta) >= sizeof(Entry):
            leaf.entry = cast(pointer[Entry], meta)[0]
            meta += sizeof(Entry)
        else:
            return MALFORMED
        meta = read_form(leaf, meta, end)
        if meta == NULL or leaf.entry.source > index or leaf.entry.role > UNPLACED:
            return MALFORMED
        source: pointer[Leaf] = table.leaves + leaf.entry.source
        table.has_homes |= leaf.home != NULL
        if source == leaf and leaf.form.flags & LENT:
            if not can_be_view(leaf.form.kind):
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
    return OK if meta == end else MALFORMED


def read_form(leaf: pointer[Leaf], position: p_char, end: p_char) -> p_char:
    """Returns the position after it, or NULL."""
    if cast(uint64_t, end - position) < sizeof(Form):
        return NULL
    form = leaf.form = cast(pointer[Form], position)
    size: uint64_t = sizeof(Form) + 8 * form.ndim
    if not form.code:
        size += 8 + (cast(uint64_t, form.text_size) + 7) // 8 * 8
    leaf.home = cast(pointer[Home], position + size) if form.flags & ON_DEVICE else NULL
    size += 0 if leaf.home == NULL else sizeof(Home)
    if size > cast(uint64_t, end - position) or form.kind >= KINDS or form.ndim > MOST_AXES:
        return NULL
    if leaf.home != NULL and not CUDA <= leaf.home.kind <= NEURON:
        return NULL
    leaf.shape = cast(pointer[int64_t], form + 1)
    leaf.text = cast(p_char, leaf.shape + form.ndim + 1)
    leaf.itemsize = itemsizes[form.code] if form.code else leaf.shape[form.ndim]
    if leaf.itemsize < 0 or (form.code and (form.text_size or not leaf.itemsize)):
        return NULL
    nbytes: int64_t = leaf.itemsize
    for axis in range(form.ndim):
        if leaf.shape[axis] < 0 or overflows(nbytes, leaf.shape[axis], address(nbytes)):
            return NULL
    leaf.nbytes, leaf.partner, leaf.filled_from, leaf.view = nbytes, -1, -1, -1
    return position + size


def agree(message: pointer[Leaf], target: pointer[Leaf], partial: bint) -> bint:
    sent, wanted = message.form, target.form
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


def have_equal_dtypes(one: pointer[Leaf], other: pointer[Leaf]) -> bint:
    """Compares the first lines of their texts."""
    size: uint64_t = 0
    other_size: uint64_t = 0
    text = first_line(one, address(size))
    other_text = first_line(other, address(other_size))
    return size == other_size and not memcmp(text, other_text, size)


def first_line(leaf: pointer[Leaf], size: pointer[uint64_t]) -> p_char:
    if leaf.form.code:
        size[0] = strlen(coded_texts + 8 * leaf.form.code)
        return coded_texts + 8 * leaf.form.code
    end = cast(p_char, memchr(leaf.text, ord("\n"), leaf.form.text_size))
    size[0] = leaf.form.text_size if end == NULL else end - leaf.text
    return leaf.text


def dtype_of(leaf: pointer[Leaf]) -> object:
    """Raises ValueError if the text is no dtype of the leaf's item size."""
    if leaf.form.code:
        return CODED[leaf.form.code - 1]
    dtype = dtypes.from_text(leaf.text[: leaf.form.text_size])
    if dtype.itemsize != leaf.itemsize:
        raise ValueError("a dtype of the wrong size")
    return dtype


def shape_of(leaf: pointer[Leaf]) -> tuple:
    return tuple([leaf.shape[axis] for axis in range(leaf.form.ndim)])
