"""Chooses the device for a received array, and wraps its memory in a framework's array type."""

import importlib
from contextlib import suppress

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._devices.names import KINDS, Device
from pinwire._memory.array import frameworks
from pinwire._memory.device import backends, registry
from pinwire._memory.device.allocators import CupyLease
from pinwire._memory.device.strided import Strided
from pinwire._memory.device.tensor import tensor_of
from pinwire.errors import UnavailableError

_CUDA = "pinwire._devices.cuda.driver"
_homes: dict[bytes, Backend | None] = {}


def default_for(home: bytes) -> Backend | None:
    """Returns the sender's device if visible here, else the first of its kind, else None (host)."""
    kind, _, identity = registry.HOME.unpack(home)
    key = bytes([kind]) + identity
    if key not in _homes:
        if len(_homes) > 1024:
            _homes.clear()
        try:
            runtime = backends.runtime_for(KINDS[kind])
            same = [n for n in range(runtime.count) if runtime.identity(n) == identity]
            _homes[key] = backends.backend_for(Device(KINDS[kind], same[0] if same else 0))
        except UnavailableError:
            _homes[key] = None
    backend = _homes[key]
    try:
        if backend is not None:
            backend.check()
    except UnavailableError:
        return None  # a forked child sees no device
    return backend


def in_use(home: bytes) -> Backend | None:
    """Returns the sender's device if this process has a context on it. Never starts a driver."""
    kind, _, identity = registry.HOME.unpack(home)
    if KINDS[kind] != "cuda" or not importlib.import_module(_CUDA).is_started():
        return None
    with suppress(UnavailableError):
        runtime = backends.runtime_for("cuda")
        for number in range(runtime.count):
            if runtime.identity(number) == identity and runtime.is_in_use(number):
                return backends.backend_for(Device("cuda", number))
    return None


def wrap(placed: Strided, framework: str) -> object:
    """Wraps memory, without a copy, as a "torch", "jax" or "cupy" array, or for "" as a Tensor."""
    if not framework or placed.backend.device.kind == "neuron":
        return tensor_of(placed)
    module = importlib.import_module(framework)
    if framework == "torch" and isinstance(placed.owner, module.Tensor):
        # Once the tensor is dropped, the allocator must wait for these streams before reusing it.
        tensor = placed.owner
        current = module.cuda.current_stream(tensor.device)
        tensor.record_stream(current)
        if current.cuda_stream:
            tensor.record_stream(module.cuda.default_stream(tensor.device))
        return tensor
    if framework == "torch":
        dtype = frameworks.torch_dtype(placed.dtype)
        if not placed.nbytes:
            device = module.device("cuda", placed.backend.dlpack_number)
            return module.empty(placed.shape, dtype=dtype, device=device)
        if placed.dtype.isbuiltin != 1:  # this PyTorch's DLPack may not know the dtype
            placed = placed._replace(dtype=np.dtype(f"i{placed.dtype.itemsize}"))
        return module.from_dlpack(tensor_of(placed)).view(dtype)
    if framework == "jax":
        with frameworks.wide_jax():
            return module.dlpack.from_dlpack(tensor_of(placed))
    if isinstance(placed.owner, CupyLease):
        current = module.cuda.get_current_stream(placed.backend.dlpack_number)
        placed.owner.users = [current, module.cuda.Stream.null] if current.ptr else [current]
    return module.from_dlpack(tensor_of(placed))
