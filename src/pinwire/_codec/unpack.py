"""Builds the object of a message that has arrived. The skeleton is untrusted input."""

from collections import OrderedDict

import cython
import numpy as np
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._codec import device_alloc, skeleton
from cython.cimports.pinwire._codec.header import MAX_DEPTH, WRITABLE, ArrayInfo, dtype_of, shape_of
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.scatter_plan import ScatterPlan
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, Cursor, Piece
from cython.cimports.pinwire._memory.array.ndarray import array_over, new_array
from cython.cimports.pinwire._memory.host import imported, recv_pool
from cython.cimports.pinwire._memory.host.recv_pool import Owner

from pinwire._codec.values import attachments, classes, objects, pickling, standard
from pinwire._memory.array import frameworks
from pinwire._memory.device import placement
from pinwire._util import lazy
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import ProtocolError, UnavailableError

cnp.import_array()

_decode = cython.declare(object, None)
REGISTERED = cython.declare(dict, classes.by_name)
STANDARD = cython.declare(dict, standard.by_name)
NEW_OBJECT = cython.declare(object, object.__new__)
FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "cupy": "CuPy"}
MALFORMED = (ValueError, TypeError, IndexError, OverflowError, RecursionError)


class MalformedError(ProtocolError):
    """This connection's peer sent a malformed message.

    The subclass tells that apart from a ProtocolError that unpickled code may raise.
    """


def unpack(plan: ScatterPlan, target: Packed, may_pickle: bint, kept: list) -> object:
    """Returns the message's object.

    The owners of the received bytes are added to `kept`, so that the bytes outlive an interrupt.
    """
    message = address(plan.message)
    if not message.is_structure and not plan.fits and not plan.has_given:  # noqa: SIM102
        if message.leaves.array_header.kind == inspection.NUMPY:
            return build_array(plan, 0, kept)
    arrays = []
    missing = None
    for number in range(message.count):
        leaf: pointer[ArrayInfo] = message.leaves + number
        source: pointer[ArrayInfo] = message.leaves + leaf.entry.source
        if plan.fits and leaf.partner >= 0:
            arrays.append(target.root if target.arrays is None else target.arrays[leaf.partner])
        elif source != leaf and not (plan.fits and source.partner >= 0):
            arrays.append(arrays[leaf.entry.source])
        else:
            try:
                arrays.append(build_leaf(plan, leaf.entry.source, kept))
            except UnavailableError as error:
                missing = error
                arrays.append(error.value)
    if message.is_structure:
        rebuild: Rebuild = Rebuild.__new__(Rebuild)
        rebuild.arrays, rebuild.missing = arrays, missing
        rebuild.may_pickle = may_pickle
        rebuild.bundle = plan.bundle
        decode = decoder()
        try:
            rebuild.values = decode(plan.pieces.base[: message.skeleton_size])
            rebuild.steps = cast(bytes, rebuild.values.pop(), typecheck=True)
            rebuild.step_count = len(rebuild.steps)
        except MALFORMED as error:
            reraise_interrupt(error)
            raise MalformedError from None
        if may_pickle and rebuild.step_count > 1 and rebuild.steps[-1] == skeleton.STREAM:
            rebuild.unpickle(plan)
        value = rebuild.node(0)
        missing, rebuild.missing = rebuild.missing, None
        if rebuild.next_step != rebuild.step_count or rebuild.next_value != len(rebuild.values):
            raise MalformedError
    else:
        value = arrays[0]
    if missing is not None:
        missing.value = value
        try:
            raise missing
        finally:
            missing = None
    return value


@cython.cfunc
def build_leaf(plan: ScatterPlan, number: uint64_t, kept: list) -> object:
    kind = plan.message.leaves[number].array_header.kind
    if kind == inspection.BYTES or kind == inspection.BYTEARRAY:
        return build_bytes(plan, number, kept)
    on_device = plan.made.get(number) if plan.has_given else None
    array = build_array(plan, number, kept) if on_device is None else placement.wrap(on_device, "")
    if kind == inspection.NUMPY_SCALAR:
        return array[()]
    if (
        kind == inspection.NUMPY
        or kind == inspection.RAW
        or (kind == inspection.CUPY and on_device is None)
    ):
        return array
    module = "torch" if kind == inspection.TORCH else "jax" if kind == inspection.JAX else "cupy"
    try:
        if on_device is not None:
            return placement.wrap(on_device, module)
        return frameworks.to_torch(array) if kind == inspection.TORCH else frameworks.to_jax(array)
    except Exception as error:
        reraise_interrupt(error)
        missing = UnavailableError(
            f"the message holds arrays of {FRAMEWORKS[module]} ({module}), which cannot be made "
            f"here: {error}. This error's value is the message, with "
            f"{'NumPy arrays' if on_device is None else 'Tensors'} in their places"
        )
        missing.value = array
        raise missing from error


@cython.cfunc
def build_array(plan: ScatterPlan, number: uint64_t, kept: list) -> object:
    leaf: pointer[ArrayInfo] = plan.message.leaves + number
    block = plan.blocks[number]
    try:
        dtype = dtype_of(leaf)
        if leaf.nbytes == 0:
            return np.ndarray(shape_of(leaf), dtype)
        if leaf.view >= 0:
            return build_view(plan, leaf, dtype)
        if block == NULL:
            array = new_array(dtype, leaf.array_header.ndim, leaf.shape)
            read_piece(plan.pieces + number + 1, cnp.PyArray_BYTES(cast(cnp.ndarray, array)))
            return array
        owner: Owner = Owner.__new__(Owner)
        kept.append(owner)
        owner.block, owner.size, plan.blocks[number] = block, leaf.nbytes, NULL
        return array_over(block.data, owner, dtype, leaf.array_header.ndim, leaf.shape, NULL, True)
    except MALFORMED as error:
        reraise_interrupt(error)
        raise MalformedError from None


@cython.cfunc
def decoder() -> object:
    global _decode, MALFORMED
    if _decode is None:
        msgspec = lazy.load("msgspec")
        MALFORMED += (msgspec.DecodeError,)
        _decode = msgspec.msgpack.Decoder(list).decode
    return _decode


@cython.cfunc
def build_view(plan: ScatterPlan, leaf: pointer[ArrayInfo], dtype: object) -> object:
    piece = imported.pieces_of(plan.views) + leaf.view
    strides = cython.declare(int64_t[MAX_AXES])
    if not layout.find_strides(piece, leaf.itemsize, leaf.array_header.ndim, leaf.shape, strides):
        raise MalformedError
    owner = imported.see(plan.views, leaf.view)
    writable: bint = leaf.array_header.kind == inspection.TORCH  # PyTorch has no read-only tensors
    writable |= leaf.array_header.flags & WRITABLE != 0
    return array_over(
        piece.base, owner, dtype, leaf.array_header.ndim, leaf.shape, strides, writable
    )


@cython.cfunc
def build_bytes(plan: ScatterPlan, number: uint64_t, kept: list) -> object:
    piece: pointer[Piece] = plan.pieces + number + 1
    block, size = plan.blocks[number], piece.nbytes
    data: p_char
    try:
        if plan.message.leaves[number].array_header.kind == inspection.BYTES:
            result = PyBytes_FromStringAndSize(NULL, size)
            data = PyBytes_AS_STRING(result)
        else:
            result = PyByteArray_FromStringAndSize(NULL, size)
            data = PyByteArray_AS_STRING(result)
    except MemoryError:
        raise MemoryError(f"cannot allocate {size} bytes for a message") from None
    step: uint64_t = 32 << 20
    if block == NULL or size <= step:
        read_piece(piece, data)
        return result
    # bytes and bytearray cannot adopt memory, so the block's pages are freed as they are copied.
    kept.append(result)
    done: uint64_t = 0
    with cython.nogil:
        while size - done > step:
            memcpy(data + done, block.data + done, step)
            recv_pool.discard_pages(block, done, done + step)
            done += step
        memcpy(data + done, block.data + done, size - done)
        recv_pool.release(block)
    piece.base, plan.blocks[number] = data, NULL
    return result


@cython.cfunc
@cython.exceptval(-1, check=False)
def read_piece(piece: pointer[Piece], flat: p_char) -> cython.int:
    if piece.device:
        return device_alloc.download(piece, flat)
    cursor = cython.declare(Cursor)
    layout.start(address(cursor), piece)
    if piece.nbytes <= 128 << 10:
        layout.copy(address(cursor), flat, piece.nbytes, layout.GATHER)
    else:
        with cython.nogil:
            layout.copy(address(cursor), flat, piece.nbytes, layout.GATHER)
    return 0


@cython.final
@cython.no_gc
@cython.freelist(4)
@cython.cclass
class Rebuild:
    def take(self, kind: object) -> object:
        """Returns the next value, which must be of type `kind` or, if that is None, a plain one."""
        if self.next_value == len(self.values):
            raise MalformedError
        value = self.values[self.next_value]
        self.next_value += 1
        found = type(value)
        if found is kind:
            return value
        if kind is None and (
            found is str or found is int or found is float or found is bool or value is None
        ):
            return value
        raise MalformedError

    def unpickle(self, plan: ScatterPlan) -> cython.int:
        if not self.values:
            raise MalformedError
        leaves, count = plan.message.leaves, plan.message.count if plan.fits else 0
        filled = {number for number in range(count) if leaves[number].partner >= 0}
        self.pickled = iter(pickling.load(self.values.pop(), self.arrays, filled))
        self.step_count -= 1
        return 0

    def instance(self, known: dict, depth: cython.int) -> object:
        """Rebuilds an instance of a registered or standard class.

        If that fails, the flattened value takes its place, and `unpack` raises at the end.
        """
        name, flat = self.take(str), self.node(depth)
        self.has_instances = True
        registration = known.get(name)
        if registration is None:
            cure = "call pinwire.register" if known is REGISTERED else "import its module"
            self.fail(name, f"is not registered here: {cure} on both ends", None)
            return flat
        try:
            _, _, unflatten, plain = cast(tuple, registration)
            if plain is None or not skeleton.has_exactly(flat, cast(tuple, plain)[1]):
                return unflatten(flat)
            value = NEW_OBJECT(cast(tuple, plain)[0])
            cast(dict, value.__dict__).update(flat)
            return value
        except MemoryError:
            raise
        except Exception as error:
            reraise_interrupt(error)
            self.fail(name, f"could not be unflattened: {error!r:.500}", error)
            return flat

    def fail(self, name: object, problem: str, cause: object) -> cython.int:
        if self.missing is None:
            self.missing = UnavailableError(
                f"the message holds a {name!r:.200}, which {problem}. This error's value is the "
                "message, with the flattened parts in that place"
            )
            self.missing.__cause__ = cause
        return 0

    def attached(self, depth: cython.int) -> object:
        count, state = self.take(int), self.node(depth)
        total = 0 if self.bundle == NULL else self.bundle.descriptors.size // sizeof(cython.int)
        if not 0 < count <= total - self.next_descriptor:
            raise MalformedError
        first = cast(cython.p_int, self.bundle.descriptors.data) + self.next_descriptor
        descriptors = [first[index] for index in range(cast(cython.size_t, count))]
        self.next_descriptor += len(descriptors)
        return attachments.rebuild(state, descriptors, self.may_pickle)

    def node(self, depth: cython.int) -> object:
        if self.next_step == self.step_count or depth > MAX_DEPTH + 2:
            raise MalformedError
        step: cython.int = PyBytes_AS_STRING(self.steps)[self.next_step]
        self.next_step += 1
        if step == skeleton.VALUE:
            return self.take(None)
        if step == skeleton.ARRAY or step == skeleton.WEAK:
            number = self.take(int)
            if not 0 <= number < len(self.arrays):
                raise MalformedError
            if step == skeleton.WEAK:
                self.arrays[number] = frameworks.weaken(self.arrays[number])
            return self.arrays[number]
        if skeleton.LIST <= step <= skeleton.ORDERED:
            return self.container(step, depth + 1)
        return self.rare(step, depth + 1)

    def container(self, step: cython.int, depth: cython.int) -> object:
        length = self.take(int)
        if not 0 <= length <= self.step_count:
            raise MalformedError
        count: cython.Py_ssize_t = length
        if step == skeleton.LIST or step == skeleton.TUPLE:
            items = [self.node(depth) for _ in range(count)]
            return items if step == skeleton.LIST else tuple(items)
        mapping = {} if step == skeleton.DICT else OrderedDict()
        for _ in range(count):
            key, item = self.node(depth), self.node(depth)
            try:
                mapping[key] = item
            except TypeError as error:
                reraise_interrupt(error)
                if not (self.has_instances or self.pickled is not None):
                    raise MalformedError from None
                self.fail(type(key).__name__, "cannot be a key here", error)
                mapping[repr(key)] = item
        if step == skeleton.ORDERED:
            metadata = self.node(depth)
            if metadata is not None:
                mapping._metadata = metadata
        return mapping

    def rare(self, step: cython.int, depth: cython.int) -> object:
        if step == skeleton.NAMED and depth == 1:
            return self.node(depth), self.node(depth)
        if step == skeleton.PICKLE and self.pickled is not None:
            for value in self.pickled:
                return value
        if step == skeleton.REGISTERED or step == skeleton.STANDARD:
            return self.instance(REGISTERED if step == skeleton.REGISTERED else STANDARD, depth)
        try:
            if step == skeleton.COMPLEX:
                return complex(self.take(float), self.take(float))
            if step == skeleton.LONG_INT:
                return int.from_bytes(self.take(bytes), "little", signed=True)
            if step == skeleton.RAW_STR:
                return self.take(bytes).decode("utf-8", "surrogatepass")
            if step == skeleton.ATTACHED:
                return self.attached(depth)
            if step == skeleton.STRINGS:
                return objects.join_strings(*self.node(depth))
        except MALFORMED as error:
            reraise_interrupt(error)
            pass
        raise MalformedError
