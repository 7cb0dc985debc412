"""Every kind of NumPy array, buffer and DLPack producer, as a source and as a target."""

import array
import ctypes
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.values import carry, exactly, fill

import pinwire

DTYPES = [
    *["?", "i1", "u8", "f2", "c16", ">i4", ">c8", "S3", "U2", ">U2", "V5", "M8[ns]", "m8[15m]"],
    np.longdouble,
    [("a", "u1"), ("b", ">f4", (2, 3)), (("title", "é"), [("c", "M8[D]")])],
    np.dtype([("a", "u1"), ("b", ml_dtypes.bfloat16), ("c", "f8")], align=True),
    *(
        np.dtype(kind)
        for kind in vars(ml_dtypes).values()
        if np.generic in getattr(kind, "__mro__", ())
    ),
]


@pytest.fixture
def ends(wire):
    return wire.pair()


def test_every_dtype_as_an_array_and_as_a_scalar(ends):
    for dtype in DTYPES:
        sent = np.arange(6).astype(dtype).reshape(2, 3)
        for value in sent, sent.T, sent[:0], sent[1, 1], sent[1, 1, ...]:
            assert exactly(carry(ends, value)) == exactly(value)
            assert exactly(carry(ends, [value])) == exactly([value])


def test_no_dtype_fills_another(ends):
    dtypes = [np.dtype(dtype) for dtype in [*DTYPES, "V1", "V2", "M8[s]", "i8", "u1"]]
    for sent in dtypes:
        for wanted in [other for other in dtypes if other.itemsize == sent.itemsize]:
            if wanted is sent:
                assert fill(ends, np.ones(2, sent), np.zeros(2, wanted)).nbytes == 2 * sent.itemsize
            else:
                with pytest.raises(pinwire.MismatchError):
                    fill(ends, np.ones(2, sent), np.zeros(2, wanted))


def test_a_memmap_is_an_array(ends, tmp_path):
    mapped = np.memmap(tmp_path / "file", "i4", "w+", shape=(2, 2))
    fill(ends, np.eye(2, dtype="i4"), mapped)
    assert exactly(carry(ends, mapped)) == exactly(np.eye(2, dtype="i4"))


class Record(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int32), ("b", ctypes.c_float))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: array.array("d", [0, 0]), np.array([1.5, 2.5])),
        (lambda: (ctypes.c_int16 * 2 * 2)(), np.array([[1, 2], [3, 4]], "i2")),
        (lambda: ctypes.c_int32(), np.array(7, "i4")),
        (lambda: (Record * 1)(), np.array([(1, 2.5)], [("a", "i4"), ("b", "f4")])),
        (lambda: memoryview(bytearray(8)).cast("f"), np.array([1, 2], "f4")),
        (lambda: memoryview(bytearray(4))[::-2], np.array([1, 2], "u1")),
        (lambda: mmap.mmap(-1, 3), np.array([1, 2, 3], "u1")),
    ],
    ids=["array", "ctypes", "scalar", "struct", "typed", "strided", "mmap"],
)
def test_a_buffer_is_filled_in_place_and_arrives_as_a_numpy_array(ends, make, expected):
    bare, inner = make(), make()
    assert fill(ends, expected, bare).value is bare
    assert fill(ends, [expected], [inner]).value[0] is inner
    assert exactly(carry(ends, bare)) == exactly(carry(ends, [inner])[0]) == exactly(expected)


def test_a_buffer_without_plain_data_is_refused(ends):
    released = memoryview(b"a")
    released.release()
    for value in released, (ctypes.py_object * 1)(1), (ctypes.c_void_p * 1)():
        with pytest.raises(TypeError, match=r"cannot send obj\[0\]: it is an? "):
            ends[0].send([value])


def test_a_bytearray_cannot_be_resized_while_it_is_in_flight(ends):
    data = bytearray(200_000)
    sending = ends[0].isend({"data": data})
    with pytest.raises(BufferError):
        data.clear()
    assert ends[1].recv() == {"data": data}
    sending.wait()
    data.clear()


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, data, device=1):
        self.data, self.device = data, device

    def __dlpack__(self, **keywords):
        return self.data.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.device, 0


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_dlpack_in_any_dtype_and_layout(ends, kind):
    for dtype in "?", "i1", "u2", "i8", "f2", "f8", "c8":
        base = np.arange(24).astype(dtype).reshape(2, 3, 4)
        for view in base, base.T, base[1, ::-1, 1::2], base[:, :0], base[1, 1, 1, ...]:
            assert exactly(carry(ends, kind(view))) == exactly(view)
            target = kind(np.zeros_like(view))
            assert fill(ends, [view], [target]).value[0] is target
            assert exactly(target.data) == exactly(view)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_dlpack_memory_is_held_for_the_transfer_and_no_longer(ends, kind):
    data = np.arange(99_999)
    watch, sending = weakref.ref(data), ends[0].isend(kind(data))
    del data
    gc.collect()
    assert watch() is not None
    assert np.array_equal(ends[1].recv(), np.arange(99_999))
    sending.wait()
    assert watch() is None


def test_a_dlpack_export_that_is_read_only_or_a_copy_is_no_target(ends):
    class Copier(Producer):
        def __dlpack__(self, **keywords):
            return self.data.__dlpack__(copy=True, **keywords)

    for producer in Producer(np.frombuffer(bytes(8))), Copier(np.zeros(1)):
        assert carry(ends, producer).tolist() == [0]
        with pytest.raises(ValueError, match="read-only"):
            ends[1].irecv_into(producer)


def test_a_producer_that_cannot_export_is_named_with_its_place(ends):
    class Wrong:
        def __dlpack__(self, **keywords):
            return "capsule"

    for producer in Wrong(), Producer(np.zeros(1, "M8[s]")):
        with pytest.raises(TypeError, match=r"cannot send obj\[0\]: .*__dlpack__"):
            ends[0].send([producer])
