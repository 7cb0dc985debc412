"""What pinwire calls of PyTorch, CuPy and JAX on a GPU, since none of them runs on a double.

Each array of PyTorch and JAX wraps a pinwire.Tensor. Install them only in a forked child.
"""

import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np

import pinwire
from pinwire._memory.array import frameworks
from pinwire._memory.device.tensor import tensor_of
from support import gear


def install(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    frameworks.has_gpus.cache_clear()
    frameworks.torch_dtype.cache_clear()
    return module


class Wrapper:
    def __init__(self, inner):
        self.inner, self.dtype = inner, inner.dtype

    @classmethod
    def from_dlpack(cls, producer):
        producer.__dlpack__(max_version=(1, 0))  # which refuses what DLPack cannot say
        return cls(producer)

    def __dlpack__(self, **asked):
        return self.inner.__dlpack__(**asked)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


def cupy(kind="cuda"):
    """The real CuPy, but for the calls that need CUDA's runtime, which cannot use a double.

    `module.stream` is the current stream, and `module.allocations` counts what its pool gave.
    """
    import cupy as module

    class Stream(nullcontext):
        null = SimpleNamespace(ptr=0)

        def __init__(self, non_blocking):
            super().__init__()
            self.ptr = gear.user_of(f"{kind}:0").new_stream()

    def alloc(nbytes):
        module.allocations += 1
        return SimpleNamespace(ptr=gear.user_of(f"{kind}:0").allocate(nbytes))

    def from_dlpack(tensor):
        number = int(tensor.device[-1])
        memory = module.cuda.UnownedMemory(tensor.address, tensor.nbytes, tensor, number)
        return module.ndarray(tensor.shape, tensor.dtype, module.cuda.MemoryPointer(memory, 0))

    module.cuda.runtime.is_hip = kind == "rocm"
    module.stream = module.allocations = 0
    module.from_dlpack, module.cuda.Stream, module.cuda.alloc = from_dlpack, Stream, alloc
    module.cuda.get_current_stream = lambda number: SimpleNamespace(ptr=module.stream)
    return module


def jax(has_gpus=True, kind="cuda"):
    class Array(Wrapper):
        spread = 1
        weak_type = False

        def is_deleted(self):
            return False

        def devices(self):
            return [SimpleNamespace(platform="gpu")] * self.spread

        def unsafe_buffer_pointer(self):
            return self.inner.address

    class Zeros(Array):
        def __dlpack__(self, stream):
            """JAX would put that stream behind the kernel that writes the zeros."""
            gear.user_of(self.inner.device).fill_later(
                self.inner.address, 0, self.inner.nbytes, stream
            )

    def devices(platform):
        if platform == "gpu" and not has_gpus:
            raise RuntimeError("Unknown backend: 'gpu' requested")
        return [platform]

    def local_devices(backend):
        if backend != kind:
            raise RuntimeError(f"Unknown backend {backend}")
        return [SimpleNamespace(local_hardware_id=number) for number in range(2)]

    def zeros(size, dtype, device):
        return Zeros(pinwire.empty(size, dtype, device=f"{kind}:{device.local_hardware_id}"))

    return install(
        "jax",
        Array=Array,
        devices=devices,
        local_devices=local_devices,
        device_put=lambda array, device: (device, array),
        dlpack=Array,
        numpy=SimpleNamespace(zeros=zeros),
        enable_x64=nullcontext,
        ensure_compile_time_eval=nullcontext,
    )


class TorchDtype:
    is_complex = False

    def __init__(self, kind):
        self.numpy, self.itemsize = np.dtype(kind), np.dtype(kind).itemsize

    def __str__(self):
        return f"torch.{self.numpy.name}"


def torch(kind):
    """`module.stream` is the current stream, and `module.written` what autograd was told of."""
    dtypes = {np.dtype(one).name: TorchDtype(one) for one in ("u1", "i2", "f4", ml_dtypes.bfloat16)}

    class Tensor(Wrapper):
        is_cuda, is_cpu, is_nested, layout = True, False, False, "strided"

        def __init__(self, inner):
            self.inner, self.dtype, self.shape = inner, dtypes[inner.dtype.name], inner.shape
            self.device = SimpleNamespace(index=int(inner.device[-1]))
            self.streams = []

        def record_stream(self, stream):
            self.streams.append(stream.cuda_stream)

        def is_neg(self):
            return False

        def stride(self):
            return [step // self.dtype.itemsize for step in self.inner.strides]

        def untyped_storage(self):
            return SimpleNamespace(nbytes=lambda: 1 << 40, owner=self.inner)

        def storage_offset(self):
            return 0

        def data_ptr(self):
            return self.inner.address

        def view(self, dtype):
            return Tensor(tensor_of(self.inner._array._replace(dtype=dtype.numpy)))

    def empty(shape, dtype, device):
        if module.is_full:
            raise OutOfMemoryError
        return Tensor(pinwire.empty(shape, dtype.numpy, device=device))

    class OutOfMemoryError(RuntimeError):
        pass

    written = []
    module = install(
        "torch",
        **dtypes,
        Tensor=Tensor,
        UntypedStorage=None,
        dtype=TorchDtype,
        strided=Tensor.layout,
        stream=0,
        is_full=False,
        written=written,
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda number: module.stream),
        from_dlpack=Tensor.from_dlpack,
        empty=empty,
        device=lambda _, number: f"{kind}:{number}",
        nn=SimpleNamespace(Parameter=None),
        version=SimpleNamespace(hip="6.2" if kind == "rocm" else None),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=written.extend)),
        cuda=SimpleNamespace(
            is_available=lambda: True,
            current_stream=lambda device: SimpleNamespace(cuda_stream=module.stream),
            default_stream=lambda device: SimpleNamespace(cuda_stream=0),
            ExternalStream=lambda handle, device: SimpleNamespace(
                cuda_stream=handle, device=device
            ),
            device=nullcontext,
            stream=nullcontext,
            empty_cache=lambda: None,
            OutOfMemoryError=OutOfMemoryError,
        ),
    )
    return module
