"""The arrays of one call: where they lie, what they are, and which need a stand-in.

A stand-in is contiguous host memory that the algorithm uses in an array's place. An array gets one
if it is on a device, if no kernel has its dtype, or if it overlaps another that is written.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter

import cython
import numpy as np
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._codec import staging
from cython.cimports.pinwire._codec.header import MAX_DEPTH
from cython.cimports.pinwire._codec.key_hash import KeyHash, under_text
from cython.cimports.pinwire._codec.staging import ByteRange
from cython.cimports.pinwire._coll import kernels
from cython.cimports.pinwire._coll.call import AXES_SHOWN, DTYPE_SHOWN, Signature
from cython.cimports.pinwire._coll.operands import (
    NO_OP,
    READ,
    WRITTEN,
    Operand,
    mix,
    operand_at,
    piece_at,
    signature_at,
)
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import layout, overlap
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import device_arrays
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._util.buffer import (
    Buffer,
    empty_buffer,
    extend_or_raise,
    free_buffer,
)

from pinwire._codec import key_path
from pinwire._codec.values import classes
from pinwire._coll import names
from pinwire._memory.array import dtypes, frameworks, gaps
from pinwire._memory.device.host_copies import HostCopies
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import LimitError

cnp.import_array()

PLAIN = cython.declare(tuple, (bool, int, float, complex, str, bytes, np.generic))


@cython.final
@cython.cclass
class Operands:
    def add_array(
        self, value: object, use: cython.int, view: pointer[View], name: str
    ) -> cython.int:
        """Adds a bare array, and returns its number."""
        try:
            if not self.add(value, use, view):
                raise TypeError(f"a {key_path.type_name(value)}, and not an array")
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise located(error, name, []) from None
        return self.count - 1

    def add_structure(
        self, value: object, use: cython.int, whole: pointer[Signature], name: str
    ) -> cython.int:
        """Adds an array, or those of a structure in the order of their keys."""
        view = cython.declare(View)
        first = self.count
        if cnp.PyArray_CheckExact(value):
            self.add_array(value, use, address(view), name)
            whole[0] = signature_at(self, first)[0]
            return 0
        memset(whole, 0, sizeof(Signature))
        whole.ndim, keys, self.has_skipped_values = -1, [], False
        try:
            self.walk(value, use, whole, keys)
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise located(error, name, keys) from None
        if self.count == first and self.has_skipped_values:
            raise TypeError(f"{name} holds no array to fill. For plain values, use broadcast")
        return 0

    def walk(
        self, value: object, use: cython.int, whole: pointer[Signature], keys: list
    ) -> cython.int:
        view = cython.declare(View)
        registration = classes.by_class.get(type(value))
        if registration is not None:
            value = registration.flatten(value)
        if len(keys) > MAX_DEPTH:
            raise LimitError(f"nested more than {cast(cython.int, MAX_DEPTH)} deep")
        if isinstance(value, (list, tuple)):
            items = [(key_path.key_text(key), key, item) for key, item in enumerate(value)]
        elif isinstance(value, Mapping):
            items = [(key_path.key_text(key_path.plain_key(key)), key, value[key]) for key in value]
            items.sort(key=itemgetter(0))
        elif keys and (value is None or (self.op == NO_OP and isinstance(value, PLAIN))):
            self.has_skipped_values |= value is not None
            return 0
        elif self.add(value, use, address(view)):
            added: Signature = signature_at(self, self.count - 1)[0]
            if keys:
                added.hash, added.nbytes = mix(whole.hash, added.hash), whole.nbytes + added.nbytes
                added.arrays = whole.arrays + 1
            if whole.arrays:
                whole.hash, whole.nbytes, whole.arrays = added.hash, added.nbytes, added.arrays
            else:
                whole[0] = added
            return 0
        else:
            raise TypeError(explain_leaf(value))
        for text, key, item in items:
            before = whole.arrays
            keys.append(key)
            self.walk(item, use, whole, keys)
            keys.pop()
            if whole.arrays != before:
                whole.hash = mix(hash_of(whole.hash, text.encode()), whole.arrays - before)
        return 0

    def add(self, value: object, use: cython.int, view: pointer[View]) -> bint:
        """Returns False if the value is no array. The text of an error is a noun phrase."""
        number = self.count
        self.pieces.size = number * sizeof(Piece)
        extend_or_raise(address(self.pieces), sizeof(Piece))
        self.operands.size = number * sizeof(Operand)
        extend_or_raise(address(self.operands), sizeof(Operand))
        self.signatures.size = number * sizeof(Signature)
        extend_or_raise(address(self.signatures), sizeof(Signature))
        try:
            holder = inspection.inspect(value, view, use & WRITTEN)
        except frameworks.OpaqueTensorError:
            holder = inspection.inspect(self.host_copy(value, number, use), view, use & WRITTEN)
        if holder is None:
            return False
        piece_at(self, number)[0], self.count = view.piece, number + 1
        operand_at(self, number)[0] = Operand(use, view.code, False)
        sign(signature_at(self, number), view)
        text: bytes = None if view.code else view.text[: view.text_size]
        if number == 0:
            self.first = holder
        elif number == 1:
            self.second = holder
        elif self.holders is None:
            self.holders = [holder]
        else:
            self.holders.append(holder)
        if use & WRITTEN:
            check_target(value, view)
            if view.kind == inspection.TORCH:
                self.tensors = self.tensors or []
                self.tensors.append(value)
        if view.piece.device:
            device_arrays.wait_for_streams([holder], None)
        if self.op != NO_OP:
            self.choose_type(view, text)
        if view.piece.device:
            self.stage(number, None, None)
        if use & WRITTEN and view.piece.axes != NULL:  # noqa: SIM102
            if overlap.may_overlap_itself(address(view.piece)):
                self.stage(number, None, None).may_overlap = True
        if use & WRITTEN and text is not None and gaps.may_be_foreign(value):
            self.stage(number, None, None).gapped = value
        return True

    def host_copy(self, tensor: object, number: cython.int, use: cython.int) -> object:
        """Returns a copy on the host of a tensor whose memory only PyTorch can reach."""
        if self.host_copies is None:
            self.host_copies = HostCopies()
            self.stand_ins = self.stand_ins or []  # so that `write_back` is called
        host = self.host_copies.add(tensor, number, use & WRITTEN != 0)
        return host.copy_(tensor.detach().cpu()) if use & READ and use & WRITTEN else host

    def choose_type(self, view: pointer[View], text: bytes | None) -> cython.int:
        """Finds the kernel for the latest array, and checks that the operation suits its dtype."""
        number, op = self.count - 1, self.op
        type: cython.int = view.code
        dtype = wide = None
        if not type:
            dtype = dtypes.from_text(text)
            type, wide = names.element_type(dtype)
        # The partial sums between hosts are rounded, and could overflow where their mean does not.
        if type == kernels.F16 and op == kernels.AVG and self.widens_halves:
            dtype = np.dtype("f2") if dtype is None else dtype
            type, wide = kernels.F32, np.dtype("f4")
        is_complex: bint = type in (kernels.C64, kernels.C128, kernels.LONG_COMPLEX)
        if (
            not type
            or (type == kernels.BOOL and op <= kernels.AVG)
            or (op >= kernels.BAND if type > kernels.U64 else op == kernels.AVG)
            or (is_complex and op in (kernels.MIN, kernels.MAX))
        ):
            dtype = dtypes.CODED[type - 1] if dtype is None else dtype
            raise TypeError(f"an array of {dtype}, which {names.OPS[op]!r} does not suit")
        operand_at(self, number).type = type
        if wide is not None:
            self.stage(number, dtype, wide)
        return 0

    def stage(self, number: cython.int, dtype: object, wide: object) -> StandIn:
        """Gives an array a stand-in, unless it has one. That is of the dtype `wide`, if given."""
        piece, operand = piece_at(self, number), operand_at(self, number)
        if operand.is_staged:
            return self.stand_ins[len(self.stand_ins) - 1]
        stand_in: StandIn = StandIn.__new__(StandIn)
        stand_in.use, stand_in.dtype = operand.use, dtype
        stand_in.memory = np.empty(piece.nbytes, "u1")
        self.stand_ins = self.stand_ins or []
        self.stand_ins.append(stand_in)
        stand_in.array, piece.axes, operand.is_staged = piece[0], NULL, True
        if operand.use & READ:
            stand_in.fill()
        if wide is not None and operand.use & READ:
            stand_in.memory = stand_in.memory.view(dtype).astype(wide)
        elif wide is not None:
            stand_in.memory = np.empty(piece.nbytes // dtype.itemsize, wide)
        piece_at(self, number)[0] = flat_piece(stand_in.memory)
        return stand_in

    def separate(self) -> cython.int:
        """Gives stand-ins to arrays whose extents overlap, if any of those is written."""
        if self.tensors is not None:
            frameworks.mark_written(self.tensors)
        if self.count < 2 or (self.count == 2 and are_apart(piece_at(self, 0), piece_at(self, 1))):
            return 0
        memory = Buffer(NULL, 0, 0)
        few = cython.declare(ByteRange[8])
        ranges: pointer[ByteRange] = few
        if self.count > 8:
            size = self.count * sizeof(ByteRange)
            ranges = cast(pointer[ByteRange], extend_or_raise(address(memory), size))
        count: cython.int = 0
        low: int64_t = 0
        for number in range(self.count):
            piece = piece_at(self, number)
            if (
                piece.nbytes
                and operand_at(self, number).use
                and not operand_at(self, number).is_staged
            ):
                extent = layout.extent_of(piece, address(low))
                start: uint64_t = cast(uint64_t, piece.base) + low
                ranges[count] = ByteRange(start, start + extent, number)
                count += 1
        try:
            staging.sort_ranges(ranges, count)
            first: cython.int = 0
            while first < count:
                last: cython.int = first
                written: cython.int = 0
                reached = ranges[first].end
                while last < count and ranges[last].start < reached:
                    reached = max(reached, ranges[last].end)
                    written += operand_at(self, ranges[last].number).use & WRITTEN != 0
                    last += 1
                for position in range(first, last if written and last - first > 1 else first):
                    number = ranges[position].number
                    if written > 1 or not operand_at(self, number).use & WRITTEN:
                        self.stage(number, None, None).may_overlap = True
                first = last
        finally:
            free_buffer(address(memory))
        return 0

    def write_back(self) -> cython.int:
        """Copies the stand-ins to their arrays, and checks that overlapping ones agree."""
        stand_in: StandIn
        for only_checks in (False, True):
            for stand_in in self.stand_ins or ():
                if stand_in.use & WRITTEN and (stand_in.may_overlap or not only_checks):
                    stand_in.write_back(only_checks)
        if self.host_copies is not None:
            self.host_copies.fill(None)
        return 0

    def clear(self) -> cython.void:
        for number in range(self.count):
            if piece_at(self, number).axes != NULL:
                free(piece_at(self, number).axes)
        # Even storing None costs a few nanoseconds, and most calls have one or two plain arrays.
        if self.count > 2 or self.tensors is not None or self.stand_ins is not None:
            self.holders = self.tensors = self.stand_ins = self.host_copies = None
        if self.count > 1:
            self.second = None
        self.first, self.count = None, 0
        empty_buffer(address(self.pieces))
        empty_buffer(address(self.operands))
        empty_buffer(address(self.signatures))

    def __dealloc__(self) -> None:
        self.clear()
        free_buffer(address(self.pieces))
        free_buffer(address(self.operands))
        free_buffer(address(self.signatures))


@cython.final
@cython.cclass
class StandIn:
    def fill(self) -> cython.int:
        flat = flat_piece(self.memory)
        return staging.copy(address(flat), address(self.array))

    def write_back(self, only_checks: bint) -> cython.int:
        result = self.memory
        if self.dtype is not None:
            with np.errstate(all="ignore"):
                result = result.astype(self.dtype)
        flat = flat_piece(result)
        if self.gapped is not None:
            agrees = gaps.assign(self.gapped, result.tobytes(), only_checks)
        elif only_checks:
            found = np.empty(flat.nbytes, "u1")
            flat = flat_piece(found)
            staging.copy(address(flat), address(self.array))
            agrees = np.array_equal(found, result.view("u1"))
        else:
            return staging.copy(address(self.array), address(flat))
        if not agrees:
            raise ValueError(
                "the arrays that were written overlap, and the results differ for the memory that "
                "they share"
            )
        return 0

    def __dealloc__(self) -> None:
        free(self.array.axes)


def set_shape(
    signature: pointer[Signature], ndim: cython.int, shape: pointer[int64_t]
) -> cython.void:
    signature.ndim, signature.hash = ndim, signature.dtype_hash + ndim
    for axis in range(ndim):
        signature.hash = mix(signature.hash, shape[axis])
        if axis < AXES_SHOWN:
            signature.shape[axis] = shape[axis]


@cython.cfunc
@cython.exceptval(check=False)
def sign(signature: pointer[Signature], view: pointer[View]) -> cython.void:
    signature.dtype_hash = mix(1, view.code)
    if not view.code:
        size: cython.size_t = 0
        while size < view.text_size and view.text[size] != ord("\n"):  # equal dtypes agree so far
            size += 1
        signature.dtype_hash = under_text(KeyHash(0, 0), 1, view.text, size).low
        memset(signature.dtype, 0, DTYPE_SHOWN)
        memcpy(signature.dtype, view.text, min(size, cast(cython.size_t, DTYPE_SHOWN)))
    signature.nbytes, signature.arrays, signature.code = view.piece.nbytes, 0, view.code
    set_shape(signature, view.ndim, view.shape)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def are_apart(one: pointer[Piece], other: pointer[Piece]) -> bint:
    """The quick test for two contiguous arrays."""
    if one.axes != NULL or other.axes != NULL:
        return False
    return one.base + one.nbytes <= other.base or other.base + other.nbytes <= one.base


@cython.cfunc
@cython.exceptval(check=False)
def hash_of(hash: uint64_t, text: bytes) -> uint64_t:
    return under_text(KeyHash(hash, 0), 1, text, len(text)).low


@cython.cfunc
@cython.exceptval(check=False)
def flat_piece(array: cnp.ndarray) -> Piece:
    piece = cython.declare(Piece)
    layout.set_flat(
        address(piece), cast(p_char, cnp.PyArray_DATA(array)), cnp.PyArray_NBYTES(array)
    )
    return piece


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_target(value: object, view: pointer[View]) -> cython.int:
    if view.kind == inspection.NUMPY_SCALAR:
        raise TypeError(explain_leaf(value))
    if not view.writable:
        raise ValueError(f"a read-only {type(value).__name__}, and the collective writes to it")
    for index in range(view.piece.ndim):
        if view.piece.axes[index].stride == 0:
            raise ValueError("a broadcast view, whose items share memory")
    return 0


@cython.cfunc
def explain_leaf(value: object) -> str:
    text = f"a {key_path.type_name(value)}, and not an array or a structure of arrays"
    if isinstance(value, (int, float, complex, np.generic)):
        return f"{text}. Put a number in an array, or use allgather"
    if hasattr(value, "__next__"):
        return f"{text}. Make a list of it"
    return text


@cython.cfunc
def located(error: object, name: str, keys: list) -> object:
    kind = type(error) if type(error) in (ValueError, LimitError) else TypeError
    return kind(f"cannot use {key_path.spell(name, keys)}: it is {error}")
