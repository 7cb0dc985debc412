"""Chooses the device for a received array, and wraps its memory in a framework's array type."""

import importlib
from contextlib import suppress
from typing import Any

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._devices.names import DEFAULT_STREAMS, HOST, KINDS, Device
from pinwire._memory.array import frameworks
from pinwire._memory.device import backends, registry, strided
from pinwire._memory.device.allocators import CupyLease
from pinwire._memory.device.strided import Strided
from pinwire._memory.device.tensor import Tensor, tensor_of
from pinwire.errors import UnavailableError

_BINDINGS = {"cuda": "pinwire._devices.cuda.driver", "rocm": "pinwire._devices.rocm.hsa"}
_by_device_id: dict[bytes, Backend | None] = {}


def default_for(device_id: bytes) -> Backend | None:
    """Returns the sender's device if visible here, else the first of its kind, else None (host)."""
    kind, _, identity = registry.DEVICE_ID.unpack(device_id)
    key = bytes([kind]) + identity
    if key not in _by_device_id:
        if len(_by_device_id) > 1024:
            _by_device_id.clear()
        try:
            runtime = backends.runtime_for(KINDS[kind])
            same = [n for n in range(runtime.count) if runtime.identity(n) == identity]
            _by_device_id[key] = backends.backend_for(Device(KINDS[kind], same[0] if same else 0))
        except UnavailableError:
            _by_device_id[key] = None
    backend = _by_device_id[key]
    try:
        if backend is not None:
            backend.check()
    except UnavailableError:
        return None  # a forked child sees no device
    return backend


def in_use(device_id: bytes) -> Backend | None:
    """Returns the sender's device if this process already uses it. Never starts a driver."""
    kind, _, identity = registry.DEVICE_ID.unpack(device_id)
    name = KINDS[kind]
    if name not in _BINDINGS or not importlib.import_module(_BINDINGS[name]).is_started():
        return None
    with suppress(UnavailableError):
        runtime = backends.runtime_for(name)
        for number in range(runtime.count):
            if runtime.identity(number) == identity and runtime.is_in_use(number):
                return backends.backend_for(Device(name, number))
    return None


def reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Pickles a snapshot of a Tensor, which arrives where `recv` would put it."""
    backend = tensor._array.backend
    on_gpu = backend.device.kind in DEFAULT_STREAMS
    return _upload, (
        tensor.numpy(),
        registry.register_backend(backend).device_id if on_gpu else b"",
    )


def _upload(array: np.ndarray[Any, Any], device_id: bytes) -> object:
    backend = default_for(device_id) if device_id else None
    if backend is None:
        return array
    host = backends.backend_for(HOST)
    source = Strided(host, array, array.ctypes.data, array.shape, array.strides, array.dtype)
    target = strided.allocate(backend, array.shape, array.dtype)
    strided.copy(target, source)
    return tensor_of(target)


def wrap(array: Strided, framework: str) -> object:
    """Wraps memory, without a copy, as a "torch", "jax" or "cupy" array, or for "" as a Tensor."""
    if not framework or array.backend.device.kind == "neuron":
        return tensor_of(array)
    module = importlib.import_module(framework)
    if framework == "torch" and isinstance(array.owner, module.Tensor):
        # Once the tensor is dropped, the allocator must wait for these streams before reusing it.
        tensor = array.owner
        current = module.cuda.current_stream(tensor.device)
        tensor.record_stream(current)
        if current.cuda_stream:
            tensor.record_stream(module.cuda.default_stream(tensor.device))
        return tensor
    if framework == "torch":
        dtype = frameworks.torch_dtype(array.dtype)
        if not array.nbytes:
            device = module.device("cuda", array.backend.dlpack_number)
            return module.empty(array.shape, dtype=dtype, device=device)
        if array.dtype.isbuiltin != 1:  # this PyTorch's DLPack may not know the dtype
            array = array._replace(dtype=np.dtype(f"i{array.dtype.itemsize}"))
        return module.from_dlpack(tensor_of(array)).view(dtype)
    if framework == "jax":
        with frameworks.wide_jax():
            return module.dlpack.from_dlpack(tensor_of(array))
    if isinstance(array.owner, CupyLease):
        current = module.cuda.get_current_stream(array.backend.dlpack_number)
        array.owner.users = [current, module.cuda.Stream.null] if current.ptr else [current]
    return module.from_dlpack(tensor_of(array))
