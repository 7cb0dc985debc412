"""A message or target that is packed once, and then kept true to its arrays for many transfers.

Before each transfer, a quick check shows for most arrays that nothing has changed. Any other is
inspected again, which follows its memory if that has moved, and refuses a new shape or dtype.
"""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.list import PyList_GET_ITEM
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcmp, memset
from cython.cimports.pinwire._codec import header, pack, staging
from cython.cimports.pinwire._codec.header import ArrayEntry, ArrayHeader
from cython.cimports.pinwire._codec.packed import Packed, is_same_view, next_structure
from cython.cimports.pinwire._codec.staging import arrays_of
from cython.cimports.pinwire._codec.template import PREFETCH_DISTANCE, TensorState
from cython.cimports.pinwire._linux.memcpy import prefetch
from cython.cimports.pinwire._memory import inspection, storages
from cython.cimports.pinwire._memory.array import tensors
from cython.cimports.pinwire._memory.array.dlpack import DL_COMPLEX, DL_CPU
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.array.tensors import TensorInfo
from cython.cimports.pinwire._memory.device import device_arrays
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._util.buffer import extend_or_raise, free_buffer

from pinwire._util.interrupts import reraise_interrupt
from pinwire._util.warn import warn

cnp.import_array()


def for_message(value: object, may_pickle: bint) -> Template:
    template = new_template(value)
    template.packed.may_attach = True  # so that a connection is found, and not pickled
    pack.pack(template.packed, value, may_pickle, None)
    if template.packed.attachments is not None:
        raise TypeError("an end of a pair can be sent only once, so a Transfer cannot hold one")
    template.finish()
    return template


def for_target(target: object, may_pickle: bint) -> Template:
    template = new_template(target)
    pack.pack_target(template.packed, target, may_pickle)
    template.finish()
    return template


@cython.cfunc
def new_template(root: object) -> Template:
    template: Template = Template.__new__(Template)
    template.root, template.packed = root, Packed.__new__(Packed)
    template.packed.is_template = True
    return template


@cython.final
@cython.cclass
class Template:
    def refresh(self) -> cython.int:
        """Brings `packed` up to date, or raises ValueError if an array no longer suits it."""
        packed, arrays = self.packed, self.arrays
        packed.host_copies = None  # each transfer gets new ones
        if packed.on_device:
            packed.structure = next_structure()  # so that no allocation is taken from the last time
        number: uint32_t
        for number in range(packed.count):
            if number + PREFETCH_DISTANCE < packed.count:
                prefetch(cast(p_char, PyList_GET_ITEM(arrays, number + PREFETCH_DISTANCE)))
            array = arrays[number]
            if array is not None and not self.is_unchanged(array, number):
                self.inspect_again(array, number)
        if self.has_moved:
            self.untie()
            if packed.is_target and packed.count > 1:
                staging.mark_overlaps(packed)
            self.has_moved = False
        return 0

    def copy_to(self, packed: Packed) -> cython.int:
        """Fills in an operation's empty `Packed`, which the operation is then free to change."""
        packed.copy_from(self.packed)
        if packed.is_target and packed.holders is None:
            packed.root = self.root
        elif packed.is_target:
            packed.arrays = self.arrays
        return 0

    def finish(self) -> cython.int:
        packed = self.packed
        # A tensor can refer back to its Transfer, as through a hook. The garbage collector cannot
        # see into a Packed, so only the template may hold the arrays themselves.
        self.arrays = [self.root] if packed.holders is None else packed.arrays
        self.tensors, packed.tensors, packed.arrays, packed.root = packed.tensors, None, None, None
        size: size_t = packed.count * sizeof(TensorState)
        memset(extend_or_raise(address(self.states), size), 0, size)
        if packed.holders is not None and not packed.is_target:
            self.fix_unmatched()
        for number in range(packed.count):
            if self.header_of(number).kind in (inspection.BYTES, inspection.NUMPY_SCALAR):
                self.arrays[number] = None
            self.remember(self.arrays[number], number)
        self.has_moved = True
        return 0

    def fix_unmatched(self) -> cython.int:
        """Copies the arrays that stand for other values, such as those inside a pickled object."""
        packed, pieces = self.packed, arrays_of(self.packed)
        has_arrays: bint = packed.has_objects
        for number in range(packed.count):
            if self.entry_of(number).role != header.UNMATCHED:
                continue
            if pieces[number].device:
                device_arrays.wait_for_streams([packed.holders[number]], None)
            packed.mark_staged(number)
            has_arrays |= self.header_of(number).kind in (
                inspection.NUMPY,
                inspection.TORCH,
                inspection.CUPY,
            )
        if packed.to_stage is not None:
            staging.snapshot(packed)
            for number in packed.to_stage:
                self.arrays[number], packed.holders[number] = None, packed.stand_ins
            packed.to_stage, packed.on_device = None, False
            for number in range(packed.count):
                packed.on_device |= pieces[number].device != 0
        if has_arrays:
            warn(
                "obj holds arrays of strings, or arrays that are pickled or inside pickled values, "
                "which its Transfer will always send as they are now. To send a model's current "
                "weights, give send_init its state_dict(); for another class, call pinwire.register"
            )
        return 0

    def is_unchanged(self, array: object, number: uint32_t) -> bint:
        """The quick check, which only contiguous NumPy arrays and CPU tensors can pass."""
        piece: pointer[Piece] = arrays_of(self.packed) + number
        known = self.header_of(number)
        shape = cast(pointer[int64_t], known + 1)
        if piece.axes != NULL:
            return False
        if cnp.PyArray_CheckExact(array):
            ndarray = cast(cnp.ndarray, array)
            return (
                cnp.PyArray_BYTES(ndarray) == piece.base
                and 0 < inspection.code_of(ndarray.descr) == known.code
                and cnp.PyArray_NDIM(ndarray) == known.ndim
                and has_shape(cast(pointer[int64_t], cnp.PyArray_DIMS(ndarray)), known)
                and cnp.PyArray_IS_C_CONTIGUOUS(ndarray)
                and (cnp.PyArray_ISWRITEABLE(ndarray) or not self.packed.is_target)
            )
        state = cast(pointer[TensorState], self.states.data)[number]
        info = cython.declare(TensorInfo)
        found = address(info.layout)
        if not (state.storage_size and tensors.describe(array, address(info))) or info.is_negated:
            return False
        if found.data != piece.base or found.device_type != DL_CPU or found.ndim != known.ndim:
            return False
        if info.dtype != state.dtype or info.storage_size != state.storage_size:
            return False
        if not has_shape(found.shape, known):
            return False
        stride: int64_t = 1
        for axis in range(found.ndim - 1, -1, -1):
            if shape[axis] > 1 and found.strides[axis] != stride:
                return False
            stride *= shape[axis]
        # If the storage that is held has been freed, the tensor has another at the old address.
        return state.held.word[0] == state.held.address

    def inspect_again(self, array: object, number: uint32_t) -> cython.int:
        packed = self.packed
        view = cython.declare(View)
        view.piece.axes, self.scratch.size = NULL, 0
        try:
            holder = packed.inspect(array, address(view), number, packed.structure)
            if holder is None:
                raise ValueError("no array")
            header.write_array_header(address(self.scratch), address(view))
            known = cast(p_char, self.header_of(number))
            room: size_t = packed.header.data + packed.header.size - known
            if self.scratch.size > room or memcmp(self.scratch.data, known, self.scratch.size):
                raise ValueError("an array of another shape, dtype or device")
            if packed.is_target:
                packed.check_target(array, address(view), number)
        except BaseException as error:
            free(view.piece.axes)
            if not isinstance(error, (TypeError, ValueError)):
                raise
            reraise_interrupt(error)
            raise self.refusal(number, error) from None
        piece: pointer[Piece] = arrays_of(packed) + number
        self.has_moved |= not is_same_view(piece, address(view.piece))
        view.piece.nbytes = piece.nbytes  # which is 0 for a message's tied array
        free(piece.axes)
        piece[0] = view.piece
        if packed.holders is None:
            packed.first = holder
        else:
            packed.holders[number] = holder
        return self.remember(array, number)

    def remember(self, array: object, number: uint32_t) -> cython.int:
        """Records what the quick check needs of a tensor that has just been inspected."""
        state = cast(pointer[TensorState], self.states.data) + number
        piece: pointer[Piece] = arrays_of(self.packed) + number
        info = cython.declare(TensorInfo)
        state.storage_size = 0
        if not tensors.describe(array, address(info)) or info.layout.data != piece.base:
            return 0
        # The quick check cannot see a lazy conjugation.
        if info.layout.code == DL_COMPLEX or piece.device:
            return 0
        if storages.locate(self.holder_of(number), address(state.held)):
            state.dtype, state.storage_size = info.dtype, info.storage_size
        return 0

    def untie(self) -> cython.int:
        """Gives its own bytes to each entry that is no longer the same view as its source."""
        packed, pieces = self.packed, arrays_of(self.packed)
        for number in range(0 if packed.holders is None else packed.count):
            entry = self.entry_of(number)
            piece: pointer[Piece] = pieces + number
            if self.arrays[number] is not None and not is_same_view(piece, pieces + entry.source):
                packed.nbytes += pieces[entry.source].nbytes - piece.nbytes
                piece.nbytes, entry.source = pieces[entry.source].nbytes, number
        return 0

    def refusal(self, number: uint32_t, problem: object) -> object:
        root = name = "target" if self.packed.is_target else "obj"
        if self.packed.holders is not None:
            names = pack.paths_by_hash(self.root, root)
            name = names.get(self.entry_of(number).key_hash.low, f"an array of {root}")
        return ValueError(
            f"{name} has changed since its Transfer was made: it is now {problem}. Nothing was "
            "moved; make a new Transfer"
        )

    def header_of(self, number: uint32_t) -> pointer[ArrayHeader]:
        offsets = cast(pointer[size_t], self.packed.offsets.data)
        offset: size_t = 0 if self.packed.holders is None else offsets[number]
        return cast(pointer[ArrayHeader], self.packed.header.data + offset)

    def entry_of(self, number: uint32_t) -> pointer[ArrayEntry]:
        return cast(pointer[ArrayEntry], self.header_of(number)) - 1

    def holder_of(self, number: uint32_t) -> object:
        return self.packed.first if self.packed.holders is None else self.packed.holders[number]

    def __dealloc__(self) -> None:
        free_buffer(address(self.states))
        free_buffer(address(self.scratch))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def has_shape(shape: pointer[int64_t], known: pointer[ArrayHeader]) -> bint:
    axis: cython.int
    for axis in range(known.ndim):  # noqa: SIM110
        if shape[axis] != cast(pointer[int64_t], known + 1)[axis]:
            return False
    return True
