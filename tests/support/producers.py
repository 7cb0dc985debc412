"""Arrays of other libraries, over device memory that a test has allocated."""

import ctypes
import weakref
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np

DLPACK_TYPES = {"cuda": 2, "rocm": 10, "neuron": 18}
DEFAULT_STREAMS = {"cuda": 1, "rocm": 0, "neuron": None}
get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class Interface:
    """Speaks only the CUDA array interface."""

    def __init__(self, address, *shape, read_only=False, **fields):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": "|u1",
            "data": (address, read_only),
        } | fields


class Producer:
    """Speaks only DLPack. It rewrites a capsule of NumPy's, whose deleter is then counted.

    `pending(stream)` queues work that the consumer's stream has to wait for.
    """

    def __init__(self, device, address, *shape, dtype="u1", strides=None, offset=0, **quirks):
        kind, _, number = device.partition(":")
        self.kind, self.place = kind, (DLPACK_TYPES[kind], int(number))
        self.address, self.shape, self.dtype = address, shape, dtype
        self.strides, self.offset, self.quirks = strides, offset, quirks
        self.exported, self.deleted = 0, []

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream == DEFAULT_STREAMS[self.kind]
        if pending := self.quirks.get("pending"):
            pending(stream)
        model = np.empty((1,) * len(self.shape), self.dtype)
        self.exported += 1
        weakref.finalize(model, self.deleted.append, None)
        capsule = model.__dlpack__(max_version=max_version)
        if max_version:
            managed = Versioned.from_address(get_pointer(capsule, b"dltensor_versioned"))
            managed.major, managed.flags = self.quirks.get("major", 1), self.quirks.get("flags", 0)
            tensor = managed.tensor
        else:
            tensor = DLTensor.from_address(get_pointer(capsule, b"dltensor"))
        tensor.data, tensor.byte_offset = self.address, self.offset
        tensor.device_type, tensor.device_id = self.place
        for axis, length in enumerate(self.shape):
            tensor.shape[axis] = length
        tensor.strides = None
        if self.strides:
            self._steps = tensor.strides = (c_int64 * len(self.strides))(*self.strides)
        return capsule


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)
