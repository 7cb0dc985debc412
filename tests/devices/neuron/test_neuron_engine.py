"""The engine, called through its C methods and without the GIL, as the data path calls it."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p, py_object

import numpy as np
import pytest
from support.doubles import Double, isolated
from support.neuron_user import User

from pinwire import UnavailableError
from pinwire._memory.device.backends import backend_for

UPLOAD, DOWNLOAD, WITHIN = range(3)
DATA = np.random.default_rng(0).integers(256, size=8192, dtype=np.uint8)
HOST = DATA.ctypes.data


class Outcome(ctypes.Structure):
    _fields_ = (("call", c_char_p), ("code", c_int), ("meaning", c_int))


class Engine:
    def __init__(self):
        self.backend = backend_for("neuron")
        self.engine = self.backend.new_engine()
        unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(c_void_p), py_object, c_char_p)
        self.methods = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
            self.engine.__pyx_vtable__, None
        )

    def call(self, index, *arguments, result=Outcome):
        method = ctypes.CFUNCTYPE(result)(self.methods[index])
        outcome = method(py_object(self.engine), *arguments)
        if result is Outcome and outcome.code:
            raise self.backend.error(outcome.call.decode(), outcome.code)
        return outcome

    def copy(self, direction, target, source, run, count=1, target_step=0, source_step=0):
        self.call(0, (c_int64 * 6)(target, target_step, source, source_step, run, count), direction)
        self.call(1)

    def read(self, address, nbytes):
        back = np.zeros(nbytes, np.uint8)
        self.copy(DOWNLOAD, back.ctypes.data, address, nbytes)
        return back.tobytes()

    def is_current(self, base, generation):
        return self.call(3, c_uint64(base), c_uint64(generation), result=c_int)


@isolated
def test_rows_may_run_backwards_repeat_or_join():
    double, engine = Double("neuron"), Engine()
    (first, _first), (second, _second) = engine.backend.allocate(100), engine.backend.allocate(100)
    engine.copy(UPLOAD, first, HOST, 10, 10, 10, 10)
    assert double.count("copies") == 1
    engine.copy(WITHIN, second + 90, first, 10, 10, -10, 10)
    engine.copy(UPLOAD, second, HOST + 500, 2, 10, 10, 0)
    engine.copy(UPLOAD, second, HOST, 0, 3)
    engine.copy(UPLOAD, second, HOST, 3, 0)
    expected = DATA[:100].reshape(10, 10)[::-1].copy()
    expected[:, :2] = DATA[500:502]
    assert engine.read(second, 100) == expected.tobytes()


@isolated
def test_a_run_crosses_adjacent_tensors():
    Double("neuron")
    engine = Engine()
    tensors = dict(engine.backend.allocate(4096) for _ in range(200))
    base = next(address for address in tensors if address + 4096 in tensors)
    whole, _owner = engine.backend.allocate(8192)
    engine.copy(UPLOAD, base + 96, HOST, 8000)
    engine.copy(WITHIN, whole, base + 96, 8000)
    assert engine.read(base + 96, 8000) == engine.read(whole, 8000) == DATA[:8000].tobytes()
    engine.copy(WITHIN, base, whole, 8000)
    assert engine.read(base, 8000) == DATA[:8000].tobytes()


@isolated
def test_the_applications_tensor_can_be_written_but_not_read():
    Double("neuron")
    engine, user = Engine(), User()
    foreign, (ours, _owner) = user.allocate(64), engine.backend.allocate(64)
    engine.copy(UPLOAD, foreign + 8, HOST, 56)
    assert user.read(foreign + 8, 56) == DATA[:56].tobytes()
    for use in (
        lambda: engine.read(foreign, 8),
        lambda: engine.copy(WITHIN, ours, foreign, 8),
        lambda: engine.copy(WITHIN, foreign, ours, 8),
        lambda: engine.copy(UPLOAD, ours, HOST, 65),
    ):
        with pytest.raises(ValueError, match="only by its handle"):
            use()


@isolated
def test_an_old_library_cannot_write_by_address():
    Double("neuron", "neuron-no-dmabuf")
    with pytest.raises(ValueError, match="only by its handle"):
        Engine().copy(UPLOAD, User().allocate(8), HOST, 8)


@isolated
def test_a_failure_stops_the_rows():
    double, engine = Double("neuron", "neuron-no-dmabuf"), Engine()  # which has no batches
    address, _owner = engine.backend.allocate(100)
    double.fail("nrt_tensor_write", 11, nth=3)
    with pytest.raises(MemoryError, match=r"nrt_tensor_write .*NRT_FAIL_HOST_MEM_ALLOC"):
        engine.copy(UPLOAD, address, HOST, 1, 10, 2, 1)
    assert double.count("nrt_tensor_write") == 3


@isolated
def test_a_freed_tensor_is_not_current_and_nothing_can_be_mapped():
    Double("neuron")
    engine = Engine()
    address, owner = engine.backend.allocate(8)
    generation = engine.backend.find(address).generation
    assert engine.is_current(address, generation)
    with pytest.raises(UnavailableError, match="cannot share"):
        engine.call(2, c_uint64(address), c_uint64(8), byref(c_int()))
    with pytest.raises(UnavailableError, match="cannot share"):
        engine.call(4, b"handle", c_uint32(6), -1, c_uint64(8), byref(c_void_p()))
    del owner
    _again = engine.backend.allocate(8)
    assert not engine.is_current(address, generation)
