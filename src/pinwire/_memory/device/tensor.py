"""An array in memory that pinwire allocated, on any device."""

import operator
import threading
from typing import Any, NoReturn, final

import numpy as np

from pinwire._linux.fork import PerProcess
from pinwire._memory.array import capsules
from pinwire._memory.device.strided import Strided, allocate, copy, host_copy

_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "rocm": 10, "neuron": 18}
_DLPACK_HOST = (1, 0)
_FORBIDDEN_STREAMS = {"cuda": (0,), "rocm": (1, 2)}  # other kinds have no streams
_handle_guard = PerProcess(threading.RLock)


@final
class Tensor:
    """An array on any device. Its slices and DLPack imports share its memory without a copy."""

    __slots__ = ("__weakref__", "_array", "_handle")
    __module__ = "pinwire"
    _array: Strided
    _handle: tuple[int, object]  # with its owner; unset until it is asked for

    def __init__(self, *args: object, **keywords: object) -> None:
        raise TypeError("a Tensor cannot be made directly; use empty() or a domain's allocate()")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the items, as a NumPy or ml_dtypes dtype."""
        return self._array.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes as in NumPy."""
        return self._array.strides

    @property
    def device(self) -> str:
        """The device that holds the memory, such as "cuda:0"."""
        return str(self._array.backend.device)

    @property
    def nbytes(self) -> int:
        """The total size of the items, in bytes."""
        return self._array.nbytes

    @property
    def address(self) -> int:
        """The address of the first element."""
        return self._array.address

    @property
    def handle(self) -> int | None:
        """On Neuron, an `nrt_tensor_t*` for these bytes, which is valid while this object lives."""
        array = self._array
        if array.backend.device.kind != "neuron":
            return None
        if not (array.contiguous and array.nbytes):
            raise ValueError("only a contiguous Tensor that is not empty has a handle")
        with _handle_guard.get():  # a second handle would free the first
            if not hasattr(self, "_handle"):
                self._handle = array.backend.handle_for(array.address, array.nbytes, array.owner)
        return self._handle[0]

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy in host memory, in C order."""
        array = host_copy(self._array).owner
        assert isinstance(array, np.ndarray)
        return array

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor of no dimensions has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tensor":
        """A view, by NumPy's rules for integers, slices, `...` and None."""
        address, shape, strides = self.address, [], []
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        for part in _expand(key, len(self.shape)):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            axis, (length, stride) = next(axes)
            if isinstance(part, slice):
                chosen = range(length)[part]
                address += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(chosen.step * stride if len(chosen) > 1 else stride)
            elif -length <= part < length:
                address += part % length * stride
            else:
                raise IndexError(f"index {part} is out of range for axis {axis} of length {length}")
        array = self._array._replace(address=address, shape=tuple(shape), strides=tuple(strides))
        return tensor_of(array)

    def __repr__(self) -> str:
        return f"<pinwire.Tensor of {self.dtype}, shape {self.shape}, on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tensor cannot be pickled or copied so; send it, or use its numpy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if not self._array.on_host:
            raise TypeError(f"NumPy cannot view memory on {self.device}; numpy() gives a copy")
        view = self._array.host_view()
        if copy is False and dtype is not None and np.dtype(dtype) != self.dtype:
            raise ValueError(f"a Tensor of {self.dtype} cannot become {dtype} without a copy")
        return view.astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._array.backend.device.kind != "cuda":
            raise AttributeError(f"a Tensor on {self.device} has no CUDA array interface")
        if np.dtype(self.dtype.str) != self.dtype:
            raise AttributeError(f"the CUDA array interface has no type for {self.dtype}")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.nbytes else 0, False),
            "strides": None if self._array.contiguous else self.strides,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        backend = self._array.backend
        return _DLPACK_TYPES[backend.device.kind], backend.dlpack_number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports a capsule. `stream` need not wait, as pinwire's own work on it has finished."""
        here = self.__dlpack_device__()
        device = here if dl_device is None else _pair(dl_device, "dl_device")
        version = None if max_version is None else _pair(max_version, "max_version")
        if device not in (here, _DLPACK_HOST):
            raise BufferError(f"a Tensor on {self.device} cannot go to DLPack device {device}")
        if device != here and copy is not None and not copy:
            raise BufferError(f"a Tensor on {self.device} cannot go to the host without a copy")
        _check_stream(stream, "cpu" if device != here else self._array.backend.device.kind)
        if device == here and not copy:
            return capsules.export(self._array, device, version, False)
        duplicate = host_copy if device == _DLPACK_HOST else _device_copy
        return capsules.export(duplicate(self._array), device, version, True)


def tensor_of(array: Strided) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._array = array
    return tensor


def _device_copy(source: Strided) -> Strided:
    target = allocate(source.backend, source.shape, source.dtype)
    copy(target, source)
    return target


def _expand(key: Any, ndim: int) -> list[int | slice | None]:
    """Expands an index to one integer or slice for each axis, keeping any None in its place."""
    parts = list(key) if isinstance(key, tuple) else [key]
    for number, part in enumerate(parts):
        if isinstance(part, int | np.integer) and not isinstance(part, bool):
            parts[number] = int(part)
        elif part is not None and part is not ... and not isinstance(part, slice):
            raise TypeError(
                f"a Tensor is indexed by integers, slices, ... and None; got {type(part).__name__}"
            )
    if ... not in parts:
        parts.append(...)
    if parts.count(...) > 1:
        raise IndexError("an index can hold only one ...")
    given = len(parts) - 1 - parts.count(None)
    if given > ndim:
        raise IndexError(f"{given} indices for a Tensor of {ndim} dimensions")
    gap = parts.index(...)
    return parts[:gap] + [slice(None)] * (ndim - given) + parts[gap + 1 :]


def _pair(value: Any, name: str) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be None or a pair of integers; got {value!r}") from None
    if first < 0 or second < 0:
        raise ValueError(f"{name} must not be negative; got {value!r}")
    return first, second


def _check_stream(stream: object, kind: str) -> None:
    if stream is None:
        return
    if kind not in _FORBIDDEN_STREAMS:
        raise ValueError(f"stream must be None for {kind} memory; got {stream!r}")
    if not isinstance(stream, int) or stream < -1 or stream in _FORBIDDEN_STREAMS[kind]:
        raise ValueError(f"{stream!r} is not a stream that DLPack allows for {kind} memory")
