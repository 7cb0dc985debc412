"""Finds the address, layout and dtype of an array from any supported library."""

import mmap
import sys

import cython
import numpy as np
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports import numpy as cnp
from cython.cimports.cpython.buffer import PyObject_CheckBuffer
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.cpython.memoryview import PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._memory.array import dlpack, layout, tensors
from cython.cimports.pinwire._memory.array.dlpack import (
    DL_CPU,
)
from cython.cimports.pinwire._memory.array.layout import MAX_AXES
from cython.cimports.pinwire._memory.array.tensors import TensorInfo
from cython.cimports.pinwire._memory.device import device_arrays
from cython.cimports.pinwire._memory.device.device_arrays import DeviceArray
from cython.cimports.pinwire._memory.inspection import (
    BYTEARRAY,
    BYTES,
    CUPY,
    JAX,
    NUMPY,
    NUMPY_SCALAR,
    RAW,
    TORCH,
    View,
    code_of,
    codes,
)

from pinwire._memory.array import dtypes, frameworks, gaps, interfaces
from pinwire._memory.array.tensors import NO_MEMORY

cnp.import_array()

for letter in "?bBhHiIlLqQefdFD":
    codes[np.dtype(letter).num] = dtypes.CODED.index(np.dtype(letter)) + 1
BYTE_CODE = cython.declare(cython.int, codes[np.dtype("u1").num])

torch_gpus = cython.declare(str)  # the kind of device that PyTorch calls "cuda"
cupy_types = cython.declare(set, set())
cupy_gpus = cython.declare(str)
own_type = cython.declare(object, None)
storage_type = None
torch_stream = cython.declare(object, frameworks.current_torch_stream)
cupy_stream = cython.declare(object, frameworks.current_cupy_stream)


def inspect(value: object, view: pointer[View], as_target: bint) -> object:
    """Fills in `view`, and returns what keeps its memory in place, or None if it is no array.

    The caller frees `view.piece.axes`. The text of a TypeError is a noun phrase, such as "a JAX
    tracer, which has no data", which the caller puts into its own message.
    """
    return inspect_part(value, view, as_target, 0)


def inspect_part(
    value: object, view: pointer[View], as_target: bint, structure: uint64_t
) -> object:
    """Like `inspect`, for one of the arrays in the structure that the caller numbers `structure`.

    The caller must keep every result for that structure alive, since allocation lookups are cached.
    """
    view.structure = structure
    if cnp.PyArray_CheckExact(value):
        if cnp.PyDataType_HASFIELDS(cast(cnp.ndarray, value).descr):
            return inspect_records(value, view, as_target)
        return inspect_numpy(cast(cnp.ndarray, value), view, NUMPY)
    if type(value) is bytes:
        view.writable = False
        return inspect_bytes(value, PyBytes_AS_STRING(value), len(value), view, BYTES)
    if type(value) in tensors.types:
        return inspect_torch(value, view, as_target)
    return inspect_other(value, view, as_target)


@cython.cfunc
def inspect_other(value: object, view: pointer[View], as_target: bint) -> object:
    global storage_type, torch_gpus, cupy_gpus, own_type
    if type(value) is own_type:
        return inspect_own(value, view)
    if type(value) in cupy_types:
        return inspect_cupy(value, view)
    if isinstance(value, np.generic):
        if type(value) is not value.dtype.type:
            return None
        array = np.array(value)
        if array.dtype.names is not None:
            array = gaps.without_gaps(array)
        holder = inspect_numpy(array, view, NUMPY_SCALAR)
        view.writable = False
        return holder
    if type(value) is np.memmap:
        return inspect_numpy(value, view, NUMPY)
    if type(value) is bytearray or isinstance(value, (mmap.mmap, memoryview)):
        return inspect_buffer(value, view)
    if isinstance(value, (np.ndarray, bytes, bytearray)):
        return None  # sent as its base class, a subclass would lose its meaning
    if frameworks.is_instance(value, "torch", "Tensor"):
        if not frameworks.is_plain_tensor(value):
            return None
        torch = sys.modules["torch"]
        storage_type, torch_gpus = torch.UntypedStorage, "rocm" if torch.version.hip else "cuda"
        tensors.add_type(value)
        return inspect_torch(value, view, as_target)
    if frameworks.is_instance(value, "jax", "Array"):
        array = frameworks.from_jax(value)
        holder = inspect_foreign(dlpack.import_array(value) if array is None else array, view, JAX)
        view.writable = False
        return holder
    if frameworks.is_instance(value, "cupy", "ndarray"):
        cupy_gpus = "rocm" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda"
        cupy_types.add(type(value))
        return inspect_cupy(value, view)
    if frameworks.is_instance(value, "pinwire", "Tensor"):
        own_type = type(value)
        return inspect_own(value, view)
    has_dlpack: bint = hasattr(type(value), "__dlpack__")
    # A device array may have the buffer protocol too, for the memory that the host can reach.
    if PyObject_CheckBuffer(value) and not (has_dlpack and dlpack.is_on_device(value)):
        return inspect_buffer(value, view)
    if has_dlpack:
        return inspect_foreign(dlpack.import_array(value), view, NUMPY)
    if not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"):
        return inspect_foreign(interfaces.from_cuda_interface(value), view, NUMPY)
    return None


@cython.cfunc
def inspect_records(array: object, view: pointer[View], as_target: bint) -> object:
    if not as_target and array.base is not None and gaps.hides_fields(array, False):
        array = gaps.without_gaps(array)
    return inspect_numpy(array, view, NUMPY)


@cython.cfunc
def inspect_cupy(array: object, view: pointer[View]) -> object:
    """Reads a CuPy array's own attributes.

    CuPy's DLPack export garbles negative strides, and follows only the current device's stream.
    """
    strides = cython.declare(int64_t[MAX_AXES])
    memory, dtype = array.data, array.dtype
    view.kind, view.writable = CUPY, True
    read_layout(view, strides, array.shape, array.strides, dtype)
    found = inspect_device(view, cupy_gpus, memory.device_id, memory.ptr, strides, dtype)
    found.owner, found.stream = array, cupy_stream
    return found


@cython.cfunc
def inspect_own(tensor: object, view: pointer[View]) -> object:
    """Inspects a `pinwire.Tensor`, which may be in use on any stream."""
    array = tensor._array
    device = array.backend.device
    if device.kind == "cpu":
        return inspect_numpy(array.host_view(), view, NUMPY)
    array.backend.check()
    strides = cython.declare(int64_t[MAX_AXES])
    view.kind, view.writable = NUMPY, True
    read_layout(view, strides, array.shape, array.strides, array.dtype)
    found = inspect_device(view, device.kind, device.number, array.address, strides, array.dtype)
    found.owner, found.stream = array.owner, interfaces.EVERY_STREAM
    return found


@cython.cfunc
def inspect_foreign(array: object, view: pointer[View], kind: cython.int) -> object:
    """Inspects an imported array, which is a NumPy array or a `Description`."""
    if isinstance(array, np.ndarray):
        return inspect_numpy(array, view, kind)
    strides = cython.declare(int64_t[MAX_AXES])
    view.kind, view.writable = kind, array.writable
    read_layout(view, strides, array.shape, array.strides, array.dtype)
    start: uint64_t = array.address if 0 < array.address < 2**64 else 0
    found = inspect_device(view, array.kind, array.number, start, strides, array.dtype)
    found.owner, found.stream = array.owner, array.stream
    return found


@cython.cfunc
@cython.exceptval(-1, check=False)
def read_layout(
    view: pointer[View], strides: pointer[int64_t], shape: object, steps: object, dtype: cnp.dtype
) -> cython.int:
    """Stores the shape in `view` and the strides in `strides`. No `steps` means C order.

    C-order strides may overflow here, but such an array is refused later for its size.
    """
    if len(shape) > MAX_AXES:
        raise TypeError(f"an array of more than {MAX_AXES} dimensions")
    view.ndim, view.itemsize = len(shape), dtype.itemsize
    dense: int64_t = view.itemsize
    try:
        for axis in range(view.ndim - 1, -1, -1):
            view.shape[axis] = shape[axis]
            strides[axis] = dense if steps is None else cast(int64_t, steps[axis])
            dense *= view.shape[axis]
    except OverflowError:
        raise ValueError(
            f"an array with the shape {tuple(shape)} and the strides {steps}, which is too large"
        ) from None
    return 0


@cython.cfunc
def inspect_device(
    view: pointer[View],
    kind: str,
    number: object,
    start: uint64_t,
    strides: pointer[int64_t],
    dtype: cnp.dtype,
) -> DeviceArray:
    """Completes a view whose shape is set. The caller sets the result's owner and stream."""
    array = device_arrays.locate(
        kind, number, start, view.itemsize, view.ndim, view.shape, strides, view.structure
    )
    device: cython.int = array.accelerator.number
    view.device_id = PyBytes_AS_STRING(array.accelerator.device_id)
    set_dtype(view, dtype)
    data = cast(p_char, 0 if array.first is None else start)
    layout.describe(address(view.piece), data, view.itemsize, view.ndim, view.shape, strides)
    view.piece.device, array.contiguous = device, view.piece.axes == NULL
    return array


@cython.cfunc
def inspect_numpy(array: cnp.ndarray, view: pointer[View], kind: cython.int) -> object:
    set_dtype(view, array.descr)
    view.kind, view.writable = kind, cnp.PyArray_ISWRITEABLE(array)
    view.ndim, view.itemsize = cnp.PyArray_NDIM(array), cnp.PyArray_ITEMSIZE(array)
    shape = cast(pointer[int64_t], cnp.PyArray_DIMS(array))
    strides = cast(pointer[int64_t], cnp.PyArray_STRIDES(array))
    for axis in range(view.ndim):
        view.shape[axis] = shape[axis]
    data = cnp.PyArray_BYTES(array)
    layout.describe(address(view.piece), data, view.itemsize, view.ndim, shape, strides)
    return array


@cython.cfunc
def inspect_bytes(
    holder: object, data: p_char, size: int64_t, view: pointer[View], kind: cython.int
) -> object:
    view.kind, view.code, view.itemsize, view.ndim = kind, BYTE_CODE, 1, 1
    view.shape[0] = size
    layout.set_flat(address(view.piece), data, size)
    return holder


@cython.cfunc
def inspect_buffer(value: object, view: pointer[View]) -> object:
    # The memoryview stops a bytearray or an mmap from being resized or closed meanwhile.
    try:
        memory = PyMemoryView_FromObject(value)
    except (ValueError, BufferError) as error:
        raise TypeError(f"a {type(value).__name__} that gives no buffer ({error})") from None
    if type(value) is bytearray:
        view.writable = True
        buffer = PyMemoryView_GET_BUFFER(memory)
        return inspect_bytes(memory, cast(p_char, buffer.buf), buffer.len, view, BYTEARRAY)
    plain = isinstance(value, (mmap.mmap, memoryview)) and memory.format[-1:] in "Bbc"
    try:
        array = np.asarray(memory)
    except (ValueError, RuntimeError, NotImplementedError, BufferError):
        raise TypeError(f"a buffer of format {memory.format!r}") from None
    return inspect_numpy(array, view, RAW if plain and memory.itemsize == 1 else NUMPY)


@cython.cfunc
def inspect_torch(tensor: object, view: pointer[View], as_target: bint) -> object:
    info = cython.declare(TensorInfo)
    strides = cython.declare(int64_t[MAX_AXES])
    if not tensors.describe(tensor, address(info)):
        info.layout.shape, info.layout.strides = view.shape, strides
        tensors.describe_slowly(tensor, address(info))
    return inspect_described(tensor, address(info), view, as_target)


def inspect_described(
    tensor: object, info: pointer[TensorInfo], view: pointer[View], as_target: bint
) -> object:
    """Like `inspect`, for a PyTorch tensor that has just been described."""
    strides = cython.declare(int64_t[MAX_AXES])
    found = address(info.layout)
    dtype, text, is_complex = tensors.read_dtype(tensor, info)
    if dtype is None:
        raise frameworks.explain_tensor(tensor)
    # If the negation or conjugation is lazy, the memory does not hold the tensor's values.
    is_lazy: bint = info.is_negated or (is_complex and tensor.is_conj())
    if is_lazy and not as_target:
        holder = inspect_torch(tensor.detach().resolve_conj().resolve_neg(), view, False)
        view.writable = False
        return holder
    view.writable = not is_lazy
    if found.ndim > MAX_AXES:
        raise TypeError(f"a tensor of more than {MAX_AXES} dimensions")
    view.kind, view.ndim, view.itemsize = TORCH, found.ndim, cast(cnp.dtype, dtype).itemsize
    empty: bint = False
    extent: int64_t = view.itemsize
    for axis in range(view.ndim):
        view.shape[axis], strides[axis] = found.shape[axis], found.strides[axis] * view.itemsize
        empty |= view.shape[axis] == 0
        extent += (view.shape[axis] - 1) * strides[axis]
    offset: int64_t = info.offset * view.itemsize
    if not empty and offset + extent > info.storage_size:
        raise TypeError("a tensor whose storage has been freed or shrunk")
    if not empty and cast(int64_t, found.data) in (0, offset):
        raise TypeError(NO_MEMORY)
    storage = tensor.untyped_storage()  # stays alive even after `tensor.data = ...`
    if found.device_type != DL_CPU:
        number = tensor.device.index if empty else 0
        array = inspect_device(view, torch_gpus, number, cast(uint64_t, found.data), strides, dtype)
        array.owner, array.stream = storage, torch_stream
        return array
    view.code = code_of(dtype)
    view.text, view.text_size = PyBytes_AS_STRING(text), len(cast(bytes, text))
    layout.describe(address(view.piece), found.data, view.itemsize, view.ndim, view.shape, strides)
    return storage


@cython.cfunc
@cython.exceptval(-1, check=False)
def set_dtype(view: pointer[View], dtype: cnp.dtype) -> cython.int:
    view.code = code_of(dtype)
    if not view.code:
        text: bytes = dtypes.to_text(dtype)  # the cache in `dtypes` keeps these bytes alive
        view.text, view.text_size = PyBytes_AS_STRING(text), len(text)
    return 0
