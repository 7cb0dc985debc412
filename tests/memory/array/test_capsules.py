"""A Tensor's DLPack export, as real consumers and a reader of the raw structs see it."""

import ctypes
import os
import struct
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes  # noqa: F401 (it gives NumPy the names of its types)
import numpy as np
import pytest
import torch
from support.device import install_accelerators, use_the_cuda_double
from support.doubles import isolated
from support.tensors import tensor_like

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
COMMON = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
COMMON += ["float16", "float32", "float64", "complex64", "complex128"]
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
VERSIONS = [None, (1, 0)]

python = ctypes.PyDLL(None)
python.PyCapsule_GetName.restype = ctypes.c_char_p
python.PyCapsule_GetPointer.restype = ctypes.c_void_p


@pytest.fixture(autouse=True)
def accelerators(monkeypatch):
    install_accelerators(monkeypatch)


def read(capsule):
    """By the offsets of dlpack.h."""
    name = python.PyCapsule_GetName(ctypes.py_object(capsule))
    start = python.PyCapsule_GetPointer(ctypes.py_object(capsule), name)
    found = SimpleNamespace(name=name, start=start, capsule=capsule, version=None)
    if name == b"dltensor":
        *tensor, _, found.deleter = struct.unpack("PiiiBBHPPQPP", ctypes.string_at(start, 64))
    else:
        fields = struct.unpack("IIPPQPiiiBBHPPQ", ctypes.string_at(start, 80))
        found.version, (_, found.deleter, found.flags, *tensor) = fields[:2], fields[2:]
    found.data, found.device, found.type = tensor[0] + tensor[9], tensor[1:3], tensor[4:7]
    found.shape, found.strides = (
        list((ctypes.c_int64 * tensor[3]).from_address(at)) for at in tensor[7:9]
    )
    return found


def run(code):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("asked", "given"),
    [(None, None), ((0, 8), None), ((1, 0), (1, 0)), ((1, 4), (1, 1)), ((2, 0), (1, 1))],
)
def test_the_structs(asked, given):
    part = tensor_like(VALUES, "rocm:1")[1:, ::-2]
    found = read(part.__dlpack__(max_version=asked))
    assert found.name == (b"dltensor_versioned" if given else b"dltensor")
    assert found.version == given and (not given or found.flags == 0)
    assert (found.data, found.device, found.type) == (part.address, [10, 1], [2, 32, 1])
    assert (found.shape, found.strides) == ([3, 3], [6, -2])
    assert part.__dlpack_device__() == (10, 1)
    assert read(part[:0].__dlpack__(max_version=asked)).data == 0


def test_numpy_shares_the_memory():
    for dtype in COMMON:
        values = VALUES.astype(dtype)
        tensor = tensor_like(values)
        for key in (..., np.s_[::-1, 1::2], np.s_[:0], np.s_[1, 2, ...]):
            np.testing.assert_array_equal(np.from_dlpack(tensor[key]), values[key], strict=True)
        np.from_dlpack(tensor)[1] = 0
        assert not tensor.numpy()[1].any()


@pytest.mark.parametrize("version", VERSIONS)
def test_pytorch_shares_the_memory(version):
    for dtype in COMMON + NARROW:
        values = (VALUES % 8).astype(dtype)
        tensor = tensor_like(values)
        for key in (..., np.s_[1:, 1::2], np.s_[:0], np.s_[1, 2, ...]):
            part = tensor[key]
            for wrapped in map(torch.from_dlpack, (part, part.__dlpack__(max_version=version))):
                assert (wrapped.dtype, wrapped.shape) == (getattr(torch, dtype), part.shape)
                assert wrapped.tolist() == values[key].tolist()
                assert not part.nbytes or wrapped.data_ptr() == part.address


def test_jax():
    code = f"""
import jax, numpy as np
from support.tensors import tensor_like
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
for dtype in {COMMON + NARROW}:
    values = (np.arange(4096) % 8).astype(dtype).reshape(64, 64)
    tensor = tensor_like(values)
    wrapped = jax.dlpack.from_dlpack(tensor)
    assert wrapped.unsafe_buffer_pointer() == tensor.address
    del tensor
    assert wrapped.dtype == dtype and (np.asarray(wrapped) == values).all()
"""
    run(code)


@pytest.mark.parametrize("consume", [lambda capsule: capsule, torch.from_dlpack])
@pytest.mark.parametrize("version", VERSIONS)
def test_memory_lasts_as_long_as_the_capsule_or_its_consumer(version, consume):
    tensor = tensor_like(VALUES)
    memory, references = weakref.ref(tensor._array.owner), sys.getrefcount(tensor._array)
    consume(tensor.__dlpack__(max_version=version))
    remaining = sys.getrefcount(tensor._array)
    assert remaining == references
    holder = consume(tensor.__dlpack__(max_version=version))
    del tensor
    assert memory() is not None
    del holder
    assert memory() is None


@pytest.mark.parametrize("version", VERSIONS)
def test_the_deleter_runs_on_a_thread_that_python_never_saw(version):
    tensor = tensor_like(VALUES)
    memory, found = weakref.ref(tensor._array.owner), read(tensor.__dlpack__(max_version=version))
    python.PyCapsule_SetName(ctypes.py_object(found.capsule), b"used_dltensor")
    del tensor, found.capsule
    assert memory() is not None
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    routine, argument = ctypes.c_void_p(found.deleter), ctypes.c_void_p(found.start)
    assert libc.pthread_create(ctypes.byref(thread), None, routine, argument) == 0
    assert libc.pthread_join(thread, None) == 0
    assert memory() is None


def test_the_deleter_runs_after_the_interpreter_has_ended():
    code = """
import ctypes, numpy as np
from support.tensors import tensor_like
python, libc, pointer = ctypes.PyDLL(None), ctypes.CDLL(None), ctypes.c_void_p
python.PyCapsule_GetPointer.restype = libc.strdup.restype = pointer
libc.__cxa_atexit(libc.puts, pointer(libc.strdup(b"deleted")), None)  # runs last
for version, name, offset in [(None, b"dltensor", 56), ((1, 0), b"dltensor_versioned", 16)]:
    capsule = ctypes.py_object(tensor_like(np.zeros(9)).__dlpack__(max_version=version))
    start = python.PyCapsule_GetPointer(capsule, name)
    python.PyCapsule_SetName(capsule, pointer(libc.strdup(b"used_" + name)))
    libc.__cxa_atexit(pointer.from_address(start + offset), pointer(start), None)
"""
    assert run(code) == "deleted\n"


def test_an_unconsumed_capsule_does_not_disturb_an_exception():
    with pytest.raises(ZeroDivisionError):
        print(tensor_like(VALUES).__dlpack__(), 1 / 0)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
@isolated
def test_copy(device):
    use_the_cuda_double()
    part = tensor_like(VALUES, device)[:, ::2]
    here = part.__dlpack_device__()
    same = read(part.__dlpack__(max_version=(1, 0), dl_device=here, copy=False))
    assert (same.data, same.flags) == (part.address, 0)
    other = read(part.__dlpack__(max_version=(1, 0), copy=True))
    assert (other.flags, other.strides, tuple(other.device)) == (2, [3, 1], here)
    values = np.empty((4, 3), np.float32)
    part._array.backend.copy(values.ctypes.data, other.data, values.nbytes)
    assert other.data != part.address and (values == VALUES[:, ::2]).all()


def test_dl_device():
    tensor = tensor_like(VALUES, "cuda")
    assert (np.from_dlpack(tensor, device="cpu") == VALUES).all()
    assert read(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0))).flags == 2
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)
    for source in (tensor, tensor_like(VALUES)):
        with pytest.raises(BufferError, match=r"cannot go to DLPack device \(2, 1\)"):
            source.__dlpack__(dl_device=(2, 1))


@pytest.mark.parametrize(
    ("device", "good", "bad"),
    [
        ("cpu", [None], [0, 1, -1]),
        ("cuda", [None, -1, 1, 2, 0x7000], [0, -2, "1"]),
        ("rocm", [None, -1, 0, 0x7000], [1, 2, -2]),
    ],
)
def test_stream(device, good, bad):
    tensor = tensor_like(VALUES, device)
    for stream in good:
        assert read(tensor.__dlpack__(stream=stream)).data == tensor.address
    for stream in bad:
        with pytest.raises(ValueError, match="stream"):
            tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("dtype", [">f4", "datetime64[s]", "S3", "i4,i4", "longdouble", "int4"])
def test_a_dtype_that_dlpack_lacks(dtype):
    with pytest.raises(BufferError, match="DLPack has no type for"):
        tensor_like(np.zeros(3, dtype)).__dlpack__()


@pytest.mark.parametrize("name", ["max_version", "dl_device"])
def test_an_argument_that_is_no_pair(name):
    for value in (1, (1,), "10", (1.0, 0)):
        with pytest.raises(TypeError, match=f"{name} must be None or a pair of integers"):
            tensor_like(VALUES).__dlpack__(**{name: value})
