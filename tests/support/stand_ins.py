"""What pinwire calls of PyTorch, CuPy and JAX on a GPU, since none of them runs on a double.

Each array wraps a pinwire.Tensor. Install them only in a forked child.
"""

import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np

from pinwire._memory import frameworks
from pinwire._memory.tensor import tensor_of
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


def cupy():
    kind = type("ndarray", (Wrapper,), {})
    return install("cupy", ndarray=kind, from_dlpack=kind.from_dlpack)


def jax(has_gpus=True):
    class Array(Wrapper):
        spread = 1

        def is_deleted(self):
            return False

        def devices(self):
            return [SimpleNamespace(platform="gpu")] * self.spread

    def devices(platform):
        if platform == "gpu" and not has_gpus:
            raise RuntimeError("Unknown backend: 'gpu' requested")
        return [platform]

    return install(
        "jax",
        Array=Array,
        devices=devices,
        device_put=lambda array, device: (device, array),
        dlpack=Array,
        enable_x64=nullcontext,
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
            return Tensor(tensor_of(self.inner._placed._replace(dtype=dtype.numpy)))

    def empty(shape, dtype, device):
        return Tensor(gear.tensor(np.empty(shape, dtype.numpy), device))

    written = []
    module = install(
        "torch",
        **dtypes,
        Tensor=Tensor,
        dtype=TorchDtype,
        strided=Tensor.layout,
        stream=0,
        written=written,
        from_dlpack=Tensor.from_dlpack,
        empty=empty,
        device=lambda _, number: f"{kind}:{number}",
        nn=SimpleNamespace(Parameter=None),
        version=SimpleNamespace(hip="6.2" if kind == "rocm" else None),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=written.extend)),
        cuda=SimpleNamespace(
            is_available=lambda: True,
            current_stream=lambda device: SimpleNamespace(cuda_stream=module.stream),
        ),
    )
    return module
