"""Calls a ROCm engine's C methods without the GIL, as the data path does."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object

import numpy as np

from pinwire._memory.device.backends import backend_for

UPLOAD, DOWNLOAD, WITHIN = range(3)
FAILED, NO_DEVICE_MEMORY, IS_MAPPED, NEEDS_BOUNCE = range(4)
BOUNCE_SIZE = 4 << 20
METHODS = ("copy", "finish", "export_descriptor", "is_current", "open", "close")


class Outcome(ctypes.Structure):
    _fields_ = (("call", c_char_p), ("code", c_int), ("meaning", c_int))


class Fields(ctypes.Structure):
    _fields_ = (
        ("head", c_void_p * 2),
        ("methods", ctypes.POINTER(c_void_p)),
        ("backend", c_void_p),
        ("bounce", c_void_p),
    )


class Engine:
    def __init__(self, device="rocm:0"):
        self.backend = backend_for(device)
        self.engine = self.backend.new_engine()
        self._fields = Fields.from_address(id(self.engine))
        assert self._fields.backend == id(self.backend)
        self.bounce = self._fields.bounce
        self.bounced = np.frombuffer((ctypes.c_char * BOUNCE_SIZE).from_address(self.bounce), "u1")

    def copy(self, direction, target, source, run, count=1, target_step=0, source_step=0):
        rows = (c_int64 * 6)(target, target_step, source, source_step, run, count)
        self._call("copy", rows, direction)

    def finish(self):
        self._call("finish")

    def is_current(self, allocation):
        arguments = c_uint64(allocation.base), c_uint64(allocation.generation)
        return bool(self._call("is_current", *arguments, result=c_int))

    def open(self, handle, length):
        base = c_void_p()
        self._call("open", handle, len(handle), -1, c_uint64(length), byref(base))
        return base.value

    def close(self, base):
        self._call("close", c_void_p(base), c_uint64(0), 0, result=None)

    def read(self, address, nbytes):
        self.copy(DOWNLOAD, self.bounce, address, nbytes)
        self.finish()
        return self.bounced[:nbytes].tobytes()

    def _call(self, name, *arguments, result=Outcome):
        method = ctypes.CFUNCTYPE(result)(self._fields.methods[METHODS.index(name)])
        outcome = method(py_object(self.engine), *arguments)
        if result is Outcome and outcome.code:
            self.meaning = outcome.meaning
            raise self.backend.error(outcome.call.decode(), outcome.code)
        return outcome
