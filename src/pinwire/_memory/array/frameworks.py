"""Adapters for PyTorch, CuPy and JAX, none of which is imported until an array needs it."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._devices.names import DEFAULT_STREAMS
from pinwire._memory.array import dtypes
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire.errors import UnavailableError

# A dtype that only PyTorch has becomes a NumPy dtype with one field, whose name has this prefix.
_OPAQUE = "torch."


class OpaqueTensorError(UnavailableError):
    """A PyTorch tensor is on a device whose memory only PyTorch can reach."""


def refuse_device(device: object) -> UnavailableError:
    return UnavailableError(f"pinwire has no back end for {device}")


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may not have been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


@cache
def has_gpus(framework: str) -> bool:
    """Whether "torch" or "jax" can use a GPU here. Both also come in CPU-only builds."""
    try:
        module = __import__(framework)
        return bool(module.cuda.is_available() if framework == "torch" else module.devices("gpu"))
    except (ImportError, RuntimeError) as error:
        reraise_interrupt(error)
        return False


def current_torch_stream(backend: Backend) -> int:
    """Returns PyTorch's current stream, in DLPack's numbering.

    It uses a private call, since `torch.cuda.current_stream` takes as long as a 4 MiB copy.
    """
    stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(backend.dlpack_number)
    return stream or DEFAULT_STREAMS[backend.device.kind]


def current_cupy_stream(backend: Backend) -> int:
    """Returns CuPy's current stream, in DLPack's numbering."""
    stream: int = sys.modules["cupy"].cuda.get_current_stream(backend.dlpack_number).ptr
    return stream or DEFAULT_STREAMS[backend.device.kind]


def empty_caches(backend: Backend) -> None:
    """Makes PyTorch and CuPy release their cached memory on the current device."""
    if backend.device.kind not in DEFAULT_STREAMS:
        return
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        with suppress(RuntimeError):  # if CuPy cannot use this driver, it has nothing cached
            cupy.get_default_memory_pool().free_all_blocks()


def is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def explain_tensor(tensor: Any) -> Exception:
    """Returns the error for a tensor that is not dense memory on the host or a GPU."""
    if tensor.is_meta:
        return TypeError("a tensor on the meta device, which has no data")
    quantized = numpy_dtype(tensor.dtype) is None
    is_dense = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    if is_dense and not (quantized or tensor.is_cpu or tensor.is_cuda):
        return OpaqueTensorError(
            f"pinwire has no back end for PyTorch's tensors on {tensor.device}. Only sends, "
            "receives and collectives take them, through the host; here use tensor.cpu()"
        )
    kind = "nested" if tensor.is_nested else "quantized" if quantized else tensor.layout
    return TypeError(f"a {kind} tensor")


def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Converts a PyTorch dtype. Returns None for a quantized one, whose bytes need their scale."""
    name = str(dtype).removeprefix(_OPAQUE)
    if name.startswith(("qint", "quint")):
        return None
    found = dtypes.named(name)
    if found is not None and (
        name.startswith(("bfloat", "float8")) or not dtypes.is_extended(found)
    ):
        return found
    return np.dtype([(_OPAQUE + name, f"V{dtype.itemsize}")])


def read_dtype(dtype: Any) -> tuple[np.dtype[Any] | None, bytes, bool]:
    """Returns a PyTorch dtype's `numpy_dtype`, the text of that, and whether it is complex."""
    found = numpy_dtype(dtype)
    return found, b"" if found is None else dtypes.to_text(found), dtype.is_complex


@cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    torch = sys.modules["torch"]
    name = dtype.names[0].removeprefix(_OPAQUE) if dtype.names else dtype.name
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype) or numpy_dtype(found) != dtype:
        raise ImportError(f"this version has no dtype {name!r}")
    return found


def to_torch(array: np.ndarray[Any, Any]) -> Any:
    torch = __import__("torch")  # unlike sys.modules, this waits for another thread's import
    dtype = torch_dtype(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def mark_written(tensors: Sequence[Any]) -> None:
    """Bumps the tensors' versions, so that autograd notices that a receive overwrote them."""
    increment = sys.modules["torch"].autograd.graph.increment_version
    try:
        increment(tensors)
    except TypeError as error:  # an older PyTorch takes one at a time
        reraise_interrupt(error)
        for tensor in tensors:
            if not tensor.is_inference():
                increment(tensor)


def fastest_mark_written() -> Callable[[Sequence[Any]], None]:
    """Returns `mark_written` or, if it can, the private call behind that: three times as fast."""
    try:
        increment: Callable[[Sequence[Any]], None] = sys.modules["torch"]._C._increment_version
        increment(())
    except (AttributeError, TypeError) as error:
        reraise_interrupt(error)
        return mark_written
    return increment


def from_jax(array: Any) -> np.ndarray[Any, Any] | None:
    """Returns a NumPy view of a JAX array on the host, or None for an array on one GPU."""
    if not isinstance(array.dtype, np.dtype):
        raise TypeError(f"a JAX array of dtype {array.dtype}")
    if is_instance(array, "jax.core", "Tracer"):
        raise TypeError("a JAX tracer, which has no data")
    if array.is_deleted():
        raise TypeError("a JAX array that has been deleted or donated")
    devices = array.devices()
    for device in devices:
        if device.platform in ("gpu", "cuda", "rocm"):
            if len(devices) > 1:
                raise TypeError("a JAX array that is spread over several devices")
            return None
        if device.platform != "cpu":
            raise refuse_device(device)
    return np.asarray(array)  # a read-only view, made once the array is ready


def to_jax(array: np.ndarray[Any, Any]) -> Any:
    jax = __import__("jax")
    with wide_jax():
        return jax.device_put(array, jax.devices("cpu")[0])


def wide_jax() -> Any:
    """Returns a context that stops JAX from silently narrowing 64-bit values."""
    jax = sys.modules["jax"]
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def weaken(array: Any) -> Any:
    """Makes a JAX array weakly typed, like a Python number. JAX has no public call for this."""
    if not is_instance(array, "jax", "Array"):
        return array
    with wide_jax():
        return sys.modules["jax._src.lax.lax"]._convert_element_type(array, weak_type=True)
