"""The arrays of one message or target: their header, and where their bytes lie."""

from __future__ import annotations

import cython
import numpy as np
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.pinwire._codec import header
from cython.cimports.pinwire._codec.header import ArrayEntry, Contents
from cython.cimports.pinwire._codec.key_hash import KeyHash, under_text
from cython.cimports.pinwire._codec.packed import Staged, is_same_view
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import layout, overlap
from cython.cimports.pinwire._memory.array.layout import Axis, Piece
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._protocol.wire import MAX_HEADER
from cython.cimports.pinwire._util.buffer import empty_buffer, extend_or_raise, free_buffer

from pinwire._memory.array import gaps
from pinwire._memory.array.frameworks import OpaqueTensorError
from pinwire._memory.device.host_copies import HostCopies
from pinwire.errors import LimitError

structures = cython.declare(uint64_t, 0)


def next_structure() -> uint64_t:
    global structures
    structures += 1
    return structures


@cython.final
@cython.no_gc
@cython.cclass
class Packed:
    """A packed message or target.

    A structure's first piece is its skeleton, and one piece for each entry follows it.
    """

    def inspect(
        self, value: object, view: pointer[View], number: uint32_t, structure: uint64_t
    ) -> object:
        """Inspects the array of an entry or, if only PyTorch can reach that, a host stand-in."""
        try:
            return inspection.inspect_part(value, view, self.is_target, structure)
        except OpaqueTensorError:
            pass
        if self.host_copies is None:
            self.host_copies = HostCopies()
        host = self.host_copies.add(value, number, self.is_target)
        return inspection.inspect_part(host, view, self.is_target, structure)

    def add_bare(self, value: object) -> bint:
        """Adds an array that is the whole message or target. Returns False if it is no array."""
        view = cython.declare(View)
        holder = self.inspect(value, address(view), 0, 0)
        if holder is None:
            return False
        self.add_piece()[0] = view.piece
        header.write_array_header(address(self.header), address(view))
        self.first, self.nbytes, self.count = holder, view.piece.nbytes, 1
        self.on_device = view.piece.device != 0
        if self.is_target:
            self.root = value
            self.add_target(value, address(view), 0)
        return True

    def begin_structure(self) -> cython.int:
        self.structure = next_structure()
        memset(extend_or_raise(address(self.header), sizeof(Contents)), 0, sizeof(Contents))
        self.add_piece()
        self.holders = []
        if self.is_target or self.is_template:
            self.arrays = []
        return 0

    def add_entry(
        self, value: object, key_hash: KeyHash, role: cython.int, may_tie: bint
    ) -> cython.long:
        """Adds an array of a structure. Returns its entry number, or -1 if the value is no array.

        With `may_tie`, an array that is the same view as an earlier entry is sent only once, and
        both arrive as one object.
        """
        view = cython.declare(View)
        holder = self.inspect(value, address(view), self.count, self.structure)
        if holder is None:
            if self.is_template and isinstance(value, np.ndarray):
                self.has_objects = True  # a subclass is pickled whole, which a Template warns of
            return -1
        if view.kind == inspection.NUMPY_SCALAR or view.kind == inspection.BYTES:
            if self.is_target:
                return 0  # in a target these are plain values, and are not filled
            role = max(role, cast(cython.int, header.OPTIONAL))
        elif view.kind == inspection.BYTEARRAY:
            role = max(role, cast(cython.int, header.OPTIONAL))
        piece = self.add_piece()
        piece[0] = view.piece
        self.on_device |= piece.device != 0
        entry_at = self.header.size
        extend_or_raise(address(self.header), sizeof(ArrayEntry))
        header.write_array_header(address(self.header), address(view))
        if self.header.size > MAX_HEADER:
            raise LimitError("the shapes and dtypes of this structure's arrays take over 2 GiB")
        self.holders.append(holder)
        source = self.find_source(piece, entry_at + sizeof(ArrayEntry))
        # A template fixes the bytes of an unmatched entry, so those must be its own.
        if not may_tie or (self.is_template and role == header.UNMATCHED):
            source = self.count
        cast(pointer[ArrayEntry], self.header.data + entry_at)[0] = ArrayEntry(
            key_hash, source, role
        )
        if self.arrays is not None:
            self.arrays.append(value)
        if self.is_target:
            self.add_target(value, address(view), self.count)
        elif source != self.count:
            piece.nbytes = 0
        self.nbytes += piece.nbytes
        self.count += 1
        return self.count - 1

    def find_source(self, piece: pointer[Piece], header_at: size_t) -> uint32_t:
        """Returns the first entry that is the same view of the same memory, as tied weights are."""
        cast(pointer[size_t], extend_or_raise(address(self.offsets), sizeof(size_t)))[0] = header_at
        if piece.nbytes == 0:
            return self.count
        pieces = cast(pointer[Piece], self.pieces.data) + 1
        offsets = cast(pointer[size_t], self.offsets.data)
        array_header, array_header_size = self.header.data + header_at, self.header.size - header_at
        axes_size: size_t = piece.ndim * sizeof(Axis)
        first: uint32_t = 0
        last: uint32_t = self.count
        if self.count >= 16:  # the first 16 entries are searched linearly, and the rest by hash
            if self.seen is None:
                self.seen = {}
            key = under_text(
                KeyHash(cast(uint64_t, piece.base), 0), 1, array_header, array_header_size
            )
            key = under_text(key, 1, cast(p_char, piece.axes), axes_size)
            first, last = self.seen.setdefault(key.low, self.count), 16
        for turn in range(last + 1):
            index: uint32_t = turn if turn < last else first
            other: pointer[Piece] = pieces + index
            if (
                is_same_view(other, piece)
                and other.nbytes == piece.nbytes
                and not memcmp(self.header.data + offsets[index], array_header, array_header_size)
            ):
                return index
        return self.count

    def end_structure(self, skeleton: bytes) -> cython.int:
        contents = cast(pointer[Contents], self.header.data)
        contents.kind, contents.count = header.STRUCTURE, self.count
        contents.skeleton_size = len(skeleton)
        piece = cast(pointer[Piece], self.pieces.data)
        layout.set_flat(piece, PyBytes_AS_STRING(skeleton), len(skeleton))
        self.first = skeleton
        self.nbytes += piece.nbytes
        self.seen = None
        return 0

    def add_target(self, value: object, view: pointer[View], number: uint32_t) -> cython.int:
        self.check_target(value, view, number)
        if view.kind == inspection.TORCH:
            if self.tensors is None:
                self.tensors = []
            self.tensors.append(value)
        return 0

    def check_target(self, value: object, view: pointer[View], number: uint32_t) -> cython.int:
        """Checks that an array can be received into, and marks it for staging if it needs that.

        The text of a ValueError is a noun phrase, which `key_path.locate` puts into a sentence.
        """
        if not view.writable:
            raise ValueError(f"a read-only {type(value).__name__}")
        for index in range(view.piece.ndim):
            if view.piece.axes[index].stride == 0:
                raise ValueError("a broadcast view, whose items share memory")
        if view.piece.axes != NULL and overlap.may_overlap_itself(address(view.piece)):
            self.mark_staged(number)
        if not view.code and gaps.may_be_foreign(value):
            self.mark_staged(number)
            self.gapped[number] = value
        return 0

    def mark_staged(self, number: uint32_t) -> cython.int:
        if self.to_stage is None:
            self.to_stage, self.gapped = set(), {}
        self.to_stage.add(number)
        return 0

    def add_piece(self) -> pointer[Piece]:
        piece = cast(pointer[Piece], extend_or_raise(address(self.pieces), sizeof(Piece)))
        layout.set_flat(piece, NULL, 0)
        return piece

    def copy_from(self, original: Packed) -> cython.int:
        """Makes an empty instance a copy of a template's, which has no `root` or `arrays`."""
        size: size_t = original.header.size
        memcpy(extend_or_raise(address(self.header), size), original.header.data, size)
        size = original.offsets.size
        if size:
            memcpy(extend_or_raise(address(self.offsets), size), original.offsets.data, size)
        pieces = cast(pointer[Piece], extend_or_raise(address(self.pieces), original.pieces.size))
        self.pieces.size = 0  # counts the pieces that own their axes
        for index in range(original.pieces.size // sizeof(Piece)):
            pieces[index] = cast(pointer[Piece], original.pieces.data)[index]
            if pieces[index].axes != NULL:
                size = pieces[index].ndim * sizeof(Axis)
                axes = malloc(size)
                if axes == NULL:
                    raise MemoryError(f"cannot allocate {size} bytes to describe an array")
                pieces[index].axes = cast(pointer[Axis], memcpy(axes, pieces[index].axes, size))
            self.pieces.size += sizeof(Piece)
        self.count, self.nbytes = original.count, original.nbytes
        self.is_target, self.on_device = original.is_target, original.on_device
        self.first, self.holders = original.first, original.holders
        self.has_objects, self.host_copies = original.has_objects, original.host_copies
        if original.to_stage is not None:
            self.to_stage, self.gapped = set(original.to_stage), original.gapped
        return 0

    def clear(self) -> cython.void:
        pieces = cast(pointer[Piece], self.pieces.data)
        for index in range(self.pieces.size // sizeof(Piece)):
            if pieces[index].axes != NULL:
                free(pieces[index].axes)
        if self.lent.size:
            for index in range(self.lent.size // sizeof(Piece)):
                free(cast(pointer[Piece], self.lent.data)[index].axes)
            empty_buffer(address(self.lent))
        if self.to_stage is not None:
            for index in range(self.staged.size // sizeof(Staged)):
                free(cast(pointer[Staged], self.staged.data)[index].array.axes)
            free_buffer(address(self.staged))
            self.to_stage = self.gapped = None
        if self.attachments is not None:
            self.attachments = None
            free_buffer(address(self.descriptors))
        empty_buffer(address(self.header))
        empty_buffer(address(self.pieces))
        empty_buffer(address(self.offsets))
        self.count = self.nbytes = self.viewed = self.on_device = self.has_objects = 0
        self.first = self.root = self.holders = self.arrays = self.tensors = self.seen = None
        self.stand_ins = self.host_copies = None

    def __dealloc__(self) -> None:
        self.clear()
        free_buffer(address(self.header))
        free_buffer(address(self.lent))
        free_buffer(address(self.pieces))
        free_buffer(address(self.offsets))
