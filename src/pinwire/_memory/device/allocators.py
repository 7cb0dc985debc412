"""Allocates device memory for received arrays, from the framework that they will belong to.

A framework holds most of a device's memory in its own cache, so the driver may have none left. Each
array is allocated on a private stream of pinwire's. A receive therefore does not wait for the
user's kernels, unless one of them may still be using the same memory.
"""

import importlib
import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._devices.names import DEFAULT_STREAMS
from pinwire._memory.array import frameworks
from pinwire._memory.array.interfaces import EVERY_STREAM
from pinwire._memory.device.recv_pool import Recycler, size_class
from pinwire._memory.device.strided import Strided, c_strides
from pinwire.errors import UnavailableError

recycler = Recycler()
os.register_at_fork(after_in_child=recycler.reset)


class Request(NamedTuple):
    backend: Backend
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    framework: str  # "" for a Tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def at(self, address: int, owner: object) -> Strided:
        strides = c_strides(self.shape, self.dtype)
        return Strided(self.backend, owner, address, self.shape, strides, self.dtype)


Requests = Mapping[int, Request]
Made = dict[int, Strided]
Stream = tuple[Backend, int | None]


def allocate(requests: Requests, exact: bool = False) -> tuple[Made, set[Stream]]:
    """Returns the memory, and the streams whose queued work must finish before it is written."""
    groups: dict[tuple[Backend, str], dict[int, Request]] = {}
    for number, request in requests.items():
        if request.framework and request.backend.device.kind in DEFAULT_STREAMS and request.nbytes:
            groups.setdefault((request.backend, request.framework), {})[number] = request
    made: Made = {}
    streams: set[Stream] = set()
    for (backend, framework), group in groups.items():
        # If the framework cannot allocate, the driver does. Whether the framework can wrap that
        # memory is decided later.
        with suppress(ImportError, MemoryError, UnavailableError):
            arrays, stream = backend.run(_ALLOCATORS[framework], backend, group)
            made |= arrays
            streams.add((backend, stream))
    rest = {number: request for number, request in requests.items() if number not in made}
    if rest:
        blocks, reused = recycler.allocate(
            {number: (one.backend, one.nbytes) for number, one in rest.items()}, exact
        )
        made |= {number: rest[number].at(*block) for number, block in blocks.items()}
        streams |= {(backend, EVERY_STREAM) for backend in reused}
    return made, streams


def allocate_in_shortage(requests: Requests) -> tuple[Made, set[Stream]]:
    """Makes this process's caches return their idle memory to the driver, and then allocates."""
    recycler.flush()
    backends = {request.backend for request in requests.values()}
    for backend in backends:
        backend.run(frameworks.empty_caches, backend)
    try:
        return allocate(requests, exact=True)
    except MemoryError as error:
        cause = str(error)
    needs = []
    for backend in backends:
        nbytes = sum(one.nbytes for one in requests.values() if one.backend is backend)
        free = backend.free_memory()
        room = "" if free is None else f", which has {free} free"
        needs.append(f"{nbytes} bytes on {backend.device}{room}")
    raise MemoryError(
        f"a message needs {' and '.join(needs)} ({cause}). It stays queued: free some memory, "
        'or use recv_into or device="cpu"'
    )


def _from_torch(backend: Backend, requests: Requests) -> tuple[Made, int]:
    """Allocates tensors. `placement.wrap` later records the user's streams on them."""
    torch = _with_gpus("torch")
    _check_vendor(backend, bool(torch.version.hip))
    made, stream = {}, _torch_stream(backend)
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        for number, request in requests.items():
            dtype = frameworks.torch_dtype(request.dtype)
            try:
                tensor = torch.empty(request.shape, dtype=dtype, device=stream.device)
            except torch.cuda.OutOfMemoryError:
                raise MemoryError from None
            made[number] = request.at(tensor.data_ptr(), tensor)
    return made, stream.cuda_stream


@cache
def _torch_stream(backend: Backend) -> Any:
    """Creates a private stream. PyTorch's come from a small pool that the user shares."""
    torch = sys.modules["torch"]
    device = torch.device("cuda", backend.dlpack_number)
    return torch.cuda.ExternalStream(backend.new_stream(), device)


class CupyLease:
    """Does for CuPy's pool what `record_stream` does for PyTorch's allocator.

    When the array is dropped, the stream that allocated it is made to wait for the user's streams,
    so that the memory is not reused too early.
    """

    def __init__(self, backend: Backend, memory: Any, stream: Any) -> None:
        self._backend, self._memory, self._stream = backend, memory, stream
        self.users: list[Any] = []  # the streams on which the user may use the array

    def __del__(self) -> None:
        for user in self.users:
            self._backend.order_streams(user.ptr, self._stream.ptr)


def _from_cupy(backend: Backend, requests: Requests) -> tuple[Made, int]:
    cupy = importlib.import_module("cupy")
    _check_vendor(backend, cupy.cuda.runtime.is_hip)
    made, stream = {}, _cupy_stream(backend)
    with stream:
        for number, request in requests.items():
            memory = cupy.cuda.alloc(request.nbytes)
            made[number] = request.at(memory.ptr, CupyLease(backend, memory, stream))
    return made, stream.ptr


@cache
def _cupy_stream(backend: Backend) -> Any:
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)


def _from_jax(backend: Backend, requests: Requests) -> tuple[Made, int]:
    """Allocates byte arrays in a few size classes.

    JAX allocates only by running a computation, and compiles one for each size and dtype.
    """
    jax = _with_gpus("jax")
    gpus = {}
    with suppress(RuntimeError):  # JAX was built for the other vendor
        gpus = {
            one.local_hardware_id: one for one in jax.local_devices(backend=backend.device.kind)
        }
    if backend.dlpack_number not in gpus:
        raise ImportError(f"JAX does not use {backend.device}")
    made = {}
    for number, request in requests.items():
        try:
            with jax.ensure_compile_time_eval():  # otherwise, under jit, the result is a tracer
                size, gpu = size_class(request.nbytes), gpus[backend.dlpack_number]
                array = jax.numpy.zeros(size, np.uint8, device=gpu)
            address = array.unsafe_buffer_pointer()
            array.__dlpack__(stream=_jax_stream(backend))  # makes that stream wait for the zeros
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError from None
            raise
        made[number] = request.at(address, array)
    return made, _jax_stream(backend)


@cache
def _jax_stream(backend: Backend) -> int:
    return backend.new_stream()


def _check_vendor(backend: Backend, uses_hip: bool) -> None:
    if uses_hip != (backend.device.kind == "rocm"):
        raise ImportError(f"the framework was not built for {backend.device}")


def _with_gpus(framework: str) -> Any:
    if not frameworks.has_gpus(framework):
        raise ImportError(f"{framework} cannot use a GPU here")
    return sys.modules[framework]


_ALLOCATORS: dict[str, Callable[[Backend, Requests], tuple[Made, int]]] = {
    "torch": _from_torch,
    "cupy": _from_cupy,
    "jax": _from_jax,
}
