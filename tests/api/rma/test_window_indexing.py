"""Reads and writes against NumPy's indexing. Whole buffers are compared, gaps and guards too."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.payloads import noise
from support.peers import PATIENCE
from support.windows import in_memory, opened

GUARD = 64
DTYPES = [
    "u1",
    "i2",
    ">f4",
    "f8",
    "c16",
    "S3",
    "M8[s]",
    [("a", "u1"), ("b", "<i4")],
    *["V1100"] * 3,
]


@st.composite
def layouts(draw, ndim):
    steps = st.lists(st.sampled_from([1, 1, 1, 2, -1]), min_size=ndim, max_size=ndim)
    order = draw(st.just(range(ndim)) | st.permutations(range(ndim)))
    return list(order), draw(steps), draw(st.sampled_from(["private", "shared"]))


class Guarded:
    """An array inside a larger buffer, and a model of both."""

    def __init__(self, shape, dtype, layout, seed):
        order, steps, kind = layout
        whole = [shape[axis] * abs(steps[axis]) for axis in order]

        def view(buffer, dtype):
            array = buffer[GUARD:-GUARD].view(dtype).reshape(whole).transpose(np.argsort(order))
            return array[tuple(slice(None, None, step) for step in steps)]

        self.expected = noise(math.prod(whole) * dtype.itemsize + 2 * GUARD, seed)
        self.buffer = in_memory(self.expected, kind)
        self.array, self.model = view(self.buffer, dtype), view(self.expected, f"V{dtype.itemsize}")


@st.composite
def choices(draw, length, count, distinct):
    """`count` of `length` rows as a user may name them, and as a list."""
    form = draw(st.sampled_from(["slice", "list", "i8", "u2", ">i4", "runs"]))
    if form == "slice" and count <= length:
        step = draw(st.integers(1, max((length - 1) // max(count - 1, 1), 1)))
        reach = (count - 1) * step + 1 if count else 0
        start = draw(st.integers(0, length - reach))
        chosen = slice(start, start + reach, step)
        if count and draw(st.booleans()):
            chosen = slice(start + reach - 1, start - 1 if start else None, -step)
        return chosen, list(range(length)[chosen])
    random = np.random.default_rng(draw(st.integers(0, 99)))
    if form == "runs" and count <= length:
        rows = np.roll(np.arange(length), random.integers(length + 1))[:count]
    else:
        rows = random.permutation(length)[:count] if distinct else random.choice(length, count)
    return rows.astype(form) if form[-1].isdigit() else rows.tolist(), rows.tolist()


@pytest.mark.parametrize(
    ("options", "expected_paths"),
    [
        ({}, {"inline", "eager"}),
        ({"eager_limit": 0, "cma": "get"}, {"cma-get", "mapped"}),
        ({"eager_limit": 0, "cma": "put"}, {"cma-put", "mapped"}),
        ({"eager_limit": 0, "cma": "off"}, {"stream", "mapped"}),
    ],
    ids=["eager", "get", "put", "stream"],
)
def test_rows_land_where_numpy_puts_them(wire, options, expected_paths):
    ends, paths = wire.pair(**options), set()

    @settings(max_examples=100)
    @given(st.data())
    def run(data):
        draw = data.draw
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 2, 3, 0]), min_size=1, max_size=3))
        axis = draw(st.integers(-len(shape), len(shape) - 1))
        dtype, pools = np.dtype(draw(st.sampled_from(DTYPES))), draw(st.integers(0, 3))
        lengths = [draw(st.sampled_from([7, 1, 2, 30, 150, 0])) for _ in range(2)]
        sides = []
        for length in lengths:
            shape[axis] = length
            sides.append(
                [
                    Guarded(shape, dtype, draw(layouts(len(shape))), 4 * len(sides) + number)
                    for number in range(pools or 1)
                ]
            )
        theirs, ours = [[one.array for one in side] if pools else side[0].array for side in sides]
        writes = draw(st.booleans())
        most = lengths[not writes] if min(lengths) else 0
        count = most - draw(st.integers(0, most))
        named, rows = zip(
            draw(choices(lengths[0], count, writes)),
            draw(choices(lengths[1], count, not writes)),
            strict=True,
        )
        window, remote = opened(ends, theirs, axis=axis)
        with window:
            status = (remote.write if writes else remote.read)(ours, *named, timeout=PATIENCE)
        paths.add(status.path)
        moved = 0
        for both in zip(*sides, strict=True):
            models = [np.moveaxis(one.model, axis, 0) for one in both]
            models[not writes][rows[not writes]] = taken = models[writes][rows[writes]]
            moved += taken.nbytes
            assert all(np.array_equal(one.buffer, one.expected) for one in both)
        assert status.nbytes == moved

    run()
    assert expected_paths <= paths


def test_the_defaults_are_all_rows_and_the_start_of_local(wire):
    array, local = np.arange(1, 5), np.zeros(6, int)
    _, remote = opened(wire.pair(), array)
    remote.read(local)
    assert local.tolist() == [1, 2, 3, 4, 0, 0]
    remote.read(local, [3, 3])
    assert local.tolist() == [4, 4, 3, 4, 0, 0]
    remote.write(local, None, range(2, 6))
    assert array.tolist() == [3, 4, 0, 0]


def test_indices_may_change_once_a_request_is_posted(wire):
    array, local = np.arange(300_000), np.zeros(300_000, int)
    _, remote = opened(wire.pair(), array)
    rows, local_rows = array[::-1].copy(), np.roll(array, 1)
    request = remote.iread(local, rows, local_rows)
    rows[:] = local_rows[:] = 2**40
    request.wait(PATIENCE)
    assert np.array_equal(np.roll(local, 1), array[::-1])


def test_tensors_serve_as_pools_and_as_indices(wire):
    import torch

    pool = torch.arange(12).reshape(4, 3).to(torch.bfloat16)
    local = torch.zeros(3, 2, dtype=torch.bfloat16).T
    ends = wire.pair()
    _, remote = opened(ends, pool)
    expected, pool.data = pool[[3, 1]], torch.zeros(1, dtype=torch.bfloat16)
    remote.read(local, torch.tensor([3, 1]))
    assert torch.equal(local, expected)
    with pytest.raises(ValueError, match="conjugated"):
        ends[0].expose(torch.ones(3, dtype=torch.complex64).conj())
