"""Any layout and dtype moves as NumPy would copy it, and touches no byte beside it."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE

PADDED = np.dtype([("a", "u1"), ("b", "f8")], align=True)
DTYPES = [
    *map(np.dtype, "? i1 u1 i2 u2 i4 u4 i8 u8 q Q f2 f4 f8 g c8 c16 G".split()),  # noqa: SIM905
    *map(np.dtype, ">i2 >f8 >c8 S1 S7 U3 >U2 V5 V1500 M8[ns] M8[3D] m8[s] >m8[us]".split()),  # noqa: SIM905
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4)),
    np.dtype([("x", "<f4", (2, 3)), ("é", [("n", ">u2"), ("s", "S3")])]),
    np.dtype([(("a title", "t"), "M8[s]"), ("w", ml_dtypes.bfloat16)]),
    PADDED,
]
GUARD = 64


class Layout(NamedTuple):
    order: list  # of the axes in memory, innermost first
    steps: list
    gaps: list  # bytes after each axis
    shift: int  # from an aligned address

    def build(self, shape, dtype, seed):
        """Returns noise, and a view of it that has this layout and guard bytes all round."""
        strides, offset, extent = [0] * len(shape), GUARD + self.shift, dtype.itemsize
        for axis in self.order:
            strides[axis] = extent * self.steps[axis]
            span = abs(strides[axis]) * max(shape[axis] - 1, 0)
            offset += span if strides[axis] < 0 else 0
            extent += span + self.gaps[axis]
        memory = noise(extent + 3 * GUARD, seed)
        return memory, np.ndarray(shape, dtype, memory, offset, strides)


def layouts(ndim, steps):
    def each(values):
        return st.lists(st.sampled_from(values), min_size=ndim, max_size=ndim)

    c_order = list(reversed(range(ndim)))
    orders = st.just(c_order) | st.permutations(c_order)
    return st.builds(Layout, orders, each(steps), each([0, 0, 3, 16]), st.integers(0, 9))


@st.composite
def cases(draw, size):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0 if size == TINY else 1, 5), max_size=3))
    if size != TINY:
        length = size // (math.prod(shape) * dtype.itemsize) + draw(st.integers(1, 3))
        shape.insert(len(shape) - draw(st.integers(0, len(shape))), length)
    steps = [1, 1, 1, -1, 2]
    source, target = draw(layouts(len(shape), [*steps, 0])), draw(layouts(len(shape), steps))
    return tuple(shape), dtype, source, target


def raw(array):
    """NumPy skips a record's padding when it copies."""
    return array.view(f"V{array.itemsize}")


@every_size
@settings(max_examples=30)
@given(data=st.data(), posted_first=st.booleans())
def test_layouts_agree_with_numpy(ends, size, data, posted_first):
    a, b = ends
    shape, dtype, source_layout, target_layout = data.draw(cases(size))
    source_memory, source = source_layout.build(shape, dtype, 1)
    memory, target = target_layout.build(shape, dtype, 2)
    expected_memory, expected = target_layout.build(shape, dtype, 2)
    if dtype == PADDED:  # in a view of other memory, the gaps may be other fields
        for name in dtype.names:
            expected[name] = source[name]
    else:
        raw(expected)[...] = raw(source)

    receive = b.irecv_into(target) if posted_first else None
    a.isend(source)
    if receive is None:
        assert b.probe(timeout=PATIENCE)
        receive = b.irecv_into(target)
    assert receive.wait(PATIENCE).nbytes == source.nbytes
    assert same(memory, expected_memory)

    a.isend(source)
    got = b.recv(timeout=PATIENCE)
    assert got.dtype == dtype
    assert same(raw(got), raw(source))
    assert same(source_memory, noise(source_memory.size, 1))


@pytest.fixture
def ends(wire):
    return wire.pair()


@pytest.mark.parametrize("size", [TINY, MEDIUM, LARGE // 8])
def test_every_dtype_arrives_as_itself(ends, size):
    a, b = ends
    for dtype in DTYPES:
        count = size // dtype.itemsize + 1
        sent = noise(count * dtype.itemsize).view(dtype)
        a.isend(sent)
        got = b.recv()
        assert got.dtype == dtype
        assert same(raw(got), raw(sent)), dtype


def test_scalars_and_odd_shapes_arrive_as_themselves(ends):
    a, b = ends
    # A long double has padding too, and "q" arrives as "l", which equals it.
    plain = [dtype for dtype in DTYPES if dtype.char not in "qQgG" and dtype != PADDED]
    for sent in [
        *(np.ones(1, dtype)[0] for dtype in plain),
        np.str_(""),
        np.bytes_(b""),
        np.array(2.5),
        np.zeros((3, 0, 2), np.complex64),
        np.zeros(4, "V0"),
        np.zeros(4, np.dtype([])),
        np.arange(4).reshape((1,) * 30 + (2, 2)).T,
        np.lib.stride_tricks.sliding_window_view(np.arange(3000), 300),
    ]:
        a.isend(sent)
        got = b.recv()
        assert same(got, sent), sent.dtype


@pytest.mark.parametrize(("source_run", "target_run"), [(1024, 1536), (1536, 3 << 20), (3, 2048)])
def test_more_runs_than_one_system_call_takes(ends, source_run, target_run):
    a, b = ends
    size = 6 << 20
    source = noise(2 * size).reshape(-1, 2 * source_run)[:, :source_run]
    memory = np.zeros((size // target_run, target_run + 8), np.uint8)
    # A byte memoryview agrees with any shape, so the two sides' runs need not line up.
    a.isend(memoryview(source))
    b.recv_into(memory[:, 4:-4])
    assert memory[:, 4:-4].tobytes() == source.tobytes()
    assert not memory[:, :4].any()
    assert not memory[:, -4:].any()


def test_sizes_around_every_power_of_two(ends):
    a, b = ends
    data = noise((1 << 20) + 200)
    sizes = {max((1 << bits) + step, 0) for bits in range(21) for step in (-65, -1, 0, 1)}
    for size in sorted(sizes | set(range(3980, 4100, 3))):
        target = np.zeros(size + 2, np.uint8)
        a.isend(data[:size])
        b.recv_into(target[1:-1])
        assert target.tobytes() == b"\0" + data[:size].tobytes() + b"\0", size
