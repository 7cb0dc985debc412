"""The engine as the data path calls it, and a second process that owns device memory."""

import ctypes
import gc
import multiprocessing
import os
from ctypes import byref, c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object
from multiprocessing import reduction

import pytest
from support.cuda_user import User
from support.doubles import Double
from support.peers import PATIENCE

from pinwire._devices import releasing
from pinwire._memory.device.backends import backend_for

GAUGES = "allocations bytes pins mappings handles reservations streams events"


class Outcome(ctypes.Structure):
    _fields_ = (("call", c_char_p), ("code", c_int), ("meaning", c_int))


class Engine:
    """Calls the C methods without the GIL. A failure raises, and leaves its `meaning`."""

    def __init__(self, device="cuda:0"):
        self.backend = backend_for(device)
        self._engine = self.backend.new_engine()
        unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(c_void_p), py_object, c_char_p)
        table = self._engine.__pyx_vtable__
        self._methods = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(table, None)

    def _call(self, index, *arguments, result=Outcome):
        method = ctypes.CFUNCTYPE(result)(self._methods[index])
        outcome = method(py_object(self._engine), *arguments)
        if result is Outcome and outcome.code:
            self.meaning = ("failed", "no memory", "is mapped", "needs bounce")[outcome.meaning]
            raise self.backend.error(outcome.call.decode(), outcome.code)
        return outcome

    def copy(self, direction, target, source, run, count=1, target_step=0, source_step=0):
        rows = (c_int64 * 6)(target, target_step, source, source_step, run, count)
        self._call(0, rows, ("up", "down", "within").index(direction))

    def finish(self):
        self._call(1)

    def export_descriptor(self, allocation):
        fd = c_int(-1)
        self._call(2, c_uint64(allocation.base), c_uint64(allocation.length), byref(fd))
        return fd.value

    def is_current(self, allocation):
        arguments = c_uint64(allocation.base), c_uint64(allocation.generation)
        return bool(self._call(3, *arguments, result=c_int))

    def open(self, handle, length, fd=-1):
        base = c_void_p()
        self._call(4, handle, len(handle), fd, c_uint64(length), byref(base))
        return base.value

    def close(self, base, length, by_descriptor=False):
        self._call(5, c_void_p(base), c_uint64(length), by_descriptor, result=None)
        releasing.settle()

    def read(self, address, nbytes):
        data = ctypes.create_string_buffer(nbytes)
        self.copy("down", ctypes.addressof(data), address, nbytes)
        self.finish()
        return data.raw


class Peer:
    """Runs the methods of a `User` in another process. It must start before the driver does."""

    def __init__(self, **switches):
        self._pipe, far = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                self._pipe.close()
                self._serve(far, Double("cuda", **switches), User())
            finally:
                os._exit(0)
        self._pid = pid
        far.close()

    @staticmethod
    def _serve(pipe, double, user):
        while pipe.poll(PATIENCE):
            name, arguments = pipe.recv()
            if name != "share":
                pipe.send((double.count if name == "count" else getattr(user, name))(*arguments))
                continue
            backend = backend_for("cuda")
            allocation = backend.find(*arguments)
            pipe.send((handle := backend.export_ipc(allocation), allocation.length))
            if handle == b"":
                reduction.send_handle(pipe, Engine().export_descriptor(allocation), None)

    def __getattr__(self, name):
        return lambda *arguments: self._ask(name, arguments)

    def _ask(self, name, arguments):
        self._pipe.send((name, arguments))
        assert self._pipe.poll(PATIENCE)
        return self._pipe.recv()

    def share(self, address):
        """The arguments of `Engine.open`."""
        handle, length = self._ask("share", (address,))
        return handle, length, reduction.recv_handle(self._pipe) if handle == b"" else -1

    def end(self):
        self._pipe.close()
        os.waitpid(self._pid, 0)


def _holdings(double):
    releasing.settle()
    gauges = {name: double.count(name) for name in GAUGES.split()}
    return gauges | {"descriptors": len(os.listdir("/proc/self/fd"))}


@pytest.fixture
def new_engine():
    return Engine


@pytest.fixture
def new_peer():
    return Peer


@pytest.fixture
def holdings():
    """Collecting is off, so whatever is dropped must go at once."""
    gc.disable()
    yield _holdings
    gc.enable()
