"""A domain's copies, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.doubles import SONAMES, Double, isolated
from support.tensors import tensor_like

import pinwire
from pinwire.memory import open_domain

PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", "<i4"], "offsets": [0, 4], "itemsize": 12}
)


@pytest.fixture
def domain():
    with open_domain(cache="no") as opened:
        yield opened


@st.composite
def two_windows(draw):
    """Indices of equal shape into an array whose every axis is 9 long."""

    def window(length):
        step = draw(st.sampled_from([1, 1, 2, -1, -2]))
        if length == 9:
            return slice(None, None, 1 if step > 0 else -1)
        low = draw(st.integers(0, 8 - max(length - 1, 0) * abs(step)))
        high = low + (length - 1) * abs(step)
        if step > 0 or not length:
            return slice(low, max(high + 1, low), abs(step))
        return slice(high, low - 1 if low else None, step)

    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 9, 9]), min_size=1, max_size=3))
    return tuple(map(window, shape)), tuple(map(window, shape))


@settings(max_examples=120)
@given(windows=two_windows(), dtype=st.sampled_from(["u1", ">f8", "c16", PADDED]), data=st.data())
def test_any_layouts_that_may_overlap(domain, windows, dtype, data):
    (to, origin), size = windows, np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 256, (9,) * len(to) + (size,), np.uint8)
    expected, array = raw.copy(), raw.view(dtype)[..., 0]
    expected[to] = raw[origin].copy()
    order = data.draw(st.permutations(range(len(to))))
    domain.copy(array[to].transpose(order), array[origin].transpose(order))
    assert (raw == expected).all()


@pytest.mark.parametrize(
    ("near", "far"),
    [
        *(pair for kind in SONAMES for pair in [(kind, None), (kind, "cpu"), ("cpu", kind)]),
        ("cuda", "cuda:1"),
    ],
)
@isolated
def test_any_layouts_on_devices(near, far):
    @settings(max_examples=40)
    @given(windows=two_windows())
    def check(windows):
        to, origin = windows
        values = np.arange(9 ** len(to), dtype=np.int16).reshape((9,) * len(to))
        target = tensor_like(values, near)
        source = target if far is None else tensor_like(-values, far)
        values[to] = source.numpy()[origin]
        open_domain(kind, cache="no").copy(target[to], source[origin])
        assert (target.numpy() == values).all()

    kind = far if near == "cpu" else near
    Double(kind)
    check()


@isolated
def test_a_strided_copy_takes_few_calls_on_cuda_and_reports_a_failure():
    double, values = Double("cuda"), np.arange(400_000, dtype=np.int32).reshape(-1, 2)
    column = tensor_like(values, "cuda")[:, 1]
    assert (column.numpy() == values[:, 1]).all()
    before = double.count("calls")
    column.numpy()
    assert double.count("calls") - before < 100
    double.fail("cuMemcpy2DAsync_v2", 700, nth=2)
    with pytest.raises(pinwire.PinwireError, match="cuMemcpy2DAsync_v2 failed on cuda:0"):
        column.numpy()


def test_orders_and_kinds_of_array_mix(domain):
    values = np.arange(24).reshape(2, 3, 4).astype(ml_dtypes.bfloat16)
    target = torch.zeros(4, 2, 3, dtype=torch.bfloat16).permute(1, 2, 0)
    domain.copy(target, np.asfortranarray(values))
    assert target.tolist() == values.tolist()
    conjugates = np.zeros(2, np.complex64)
    domain.copy(conjugates, torch.tensor([1j, 2j]).conj())
    assert conjugates.tolist() == [-1j, -2j]
    spread, single = np.zeros((3, 2)), np.zeros(())
    domain.copy(spread, np.broadcast_to([1.0, 2.0], (3, 2)))
    domain.copy(single, np.float64(4))
    assert spread.tolist() == [[1, 2]] * 3 and single == 4


def test_bytes_agree_with_any_array_of_their_size(domain):
    values = np.arange(12.0).reshape(3, 4).T
    tensor = tensor_like(np.zeros(192, "u1"))
    for plain in (bytearray(96), tensor[:96], tensor[::2]):
        domain.copy(plain, values)
        assert np.asarray(plain).tobytes() == values.tobytes()
        for back in (np.zeros((4, 3)), np.zeros((4, 6))[:, ::2]):
            domain.copy(back, plain)
            assert (back == values).all()


@pytest.mark.parametrize(
    ("source", "wording"),
    [
        (np.ones((3, 2), "f4"), r"float32 of shape \(3, 2\)"),
        (np.ones((2, 3), "i4"), "int32"),
        (np.ones((2, 3), ">f4"), ">f4"),
        (np.ones(3, "f4"), r"float32 of shape \(3,\)"),
        (np.ones(24, "u1"), "uint8"),
        (b"\1" * 25, "25 plain bytes"),
        (b"\1" * 23, "23 plain bytes"),
    ],
)
def test_a_mismatch_names_both_sides_and_writes_nothing(domain, source, wording):
    target = np.zeros((2, 3), "f4")
    with pytest.raises(pinwire.MismatchError, match=rf"dst is float32 .*, but src is {wording}"):
        domain.copy(target, source)
    assert not target.any()


def test_what_cannot_be_written(domain):
    frozen = np.zeros(4, "u1")
    frozen.flags.writeable = False
    for target in (frozen, bytes(4), torch.zeros(1, dtype=torch.uint8).expand(4)):
        with pytest.raises(ValueError, match=r"dst is (a read-only|broadcast)"):
            domain.copy(target, b"abcd")
    with pytest.raises(TypeError, match="dst must be an array or a buffer; got list"):
        domain.copy([0], b"a")
    with pytest.raises(TypeError, match=r"src must be an array of plain data; got .*object"):
        domain.copy(bytearray(8), np.array([None]))


def test_autograd_notices_a_copy(domain):
    weights, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weights * saved).sum()
    domain.copy(saved, np.zeros(3, "f4"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
