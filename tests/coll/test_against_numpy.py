"""Every collective gives what NumPy does, for any ranks, hosts, dtypes and layouts."""

import functools
import hashlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import jobs

import pinwire

LAYOUTS = [*range(1, 10), "2 sockets", "3 sockets", "7 sockets", "2 fabric", "aab", "abcbbadca"]
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"]
FLOATS = ["f2", "f4", "f8", "g", ">f4", ml_dtypes.bfloat16]
SUITED = [
    *((op, dtype) for op in UFUNCS if op != "avg" for dtype in INTEGERS),
    *((op, dtype) for op in ("sum", "avg", "prod", "min", "max") for dtype in FLOATS),
    *((op, dtype) for op in ("sum", "prod") for dtype in ("c8", "c16", "G")),
    *((op, "?") for op in ("prod", "min", "max", "band", "bor", "bxor")),
]
# These lie on both sides of each size at which an algorithm changes.
COUNTS = st.one_of(st.integers(0, 9), st.sampled_from([255, 1025, 4099, 16_384, 40_001, 150_001]))
FORMS = st.sampled_from(["plain", "shared", "strided", "reversed", "transposed", "unaligned"])


def values(seed, rank, shape, dtype):
    """Small enough that sums and products are exact, in any order and in every float dtype."""
    rng, dtype = np.random.default_rng([seed, rank]), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    numbers = rng.integers(-2, 3, shape, np.int8)
    if dtype.kind == "c":
        numbers = numbers + 1j * rng.integers(-1, 2, shape, np.int8)
    return numbers.astype(dtype)


def laid_out(array, form):
    if form == "shared":
        made = pinwire.empty(array.shape, array.dtype)
    elif form == "strided":
        made = np.zeros((*array.shape, 2), array.dtype)[..., 1]
    elif form == "reversed":
        made = np.zeros_like(array)[::-1]
    elif form == "transposed":
        made = np.zeros(array.shape[::-1], array.dtype).T
    elif form == "unaligned":
        made = np.zeros(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
    else:
        made = np.zeros_like(array)
    made[...] = array
    return made


def call(group, posts, name, *args, **keywords):
    if posts:
        return getattr(group, f"i{name}")(*args, **keywords).wait()
    return getattr(group, name)(*args, **keywords)


def check_reduction(group, name, case, count, forms, has_out, posts, seed):
    (op, dtype), root, size = case, seed % group.size, group.size
    shape = (2 * size, count // size) if name == "reduce_scatter" else (count,)
    inputs = [values(seed, rank, shape, dtype) for rank in range(size)]
    wanted = functools.reduce(UFUNCS[op], inputs)
    if op == "avg":
        wide = np.result_type(dtype if np.dtype(dtype).kind == "f" else "f4", "f4")
        wanted = (wanted.astype(wide) / wide.type(size)).astype(dtype)
    array = laid_out(inputs[group.rank], forms[group.rank % 2])
    if name == "reduce_scatter":
        wanted = wanted[2 * group.rank : 2 * group.rank + 2]
        out = laid_out(np.zeros(wanted.shape, dtype), forms[2])
        assert call(group, posts, name, array, out, op) is out
    else:
        out = laid_out(np.zeros(shape, dtype), forms[2]) if has_out else array
        keywords = {"out": out if has_out else None} | ({"root": root} if name == "reduce" else {})
        before = out.copy()
        assert call(group, posts, name, array, op, **keywords) is out
        wanted = before if name == "reduce" and group.rank != root else wanted
    assert np.array_equal(out, wanted)
    assert out is array or np.array_equal(array, inputs[group.rank])


def check_copy(group, name, dtype, count, forms, as_list, posts, seed):
    rank, ranks, root = group.rank, range(group.size), seed % group.size
    form = forms[rank % 2]

    def part(source, target=0):
        extra = (source + 2 * target) % 3 if as_list else 0
        return values(seed, 100 * source + target, (2, count // 2 + extra), dtype)

    if name == "broadcast_into":
        wanted = [part(root), part(root, 1)]
        outs = [laid_out(one if rank == root else np.zeros_like(one), form) for one in wanted]
        call(group, posts, name, outs if as_list else outs[0], root=root)
        assert np.array_equal(outs[0], wanted[0])
        assert not as_list or np.array_equal(outs[1], wanted[1])
        return
    if name == "allgather_into":
        wanted, sent = [part(source) for source in ranks], laid_out(part(rank), form)
    else:
        wanted, sent = [part(source, rank) for source in ranks], [part(rank, to) for to in ranks]
        sent = [laid_out(one, form) for one in sent] if as_list else laid_out(np.vstack(sent), form)
    if as_list:
        outs = [laid_out(np.zeros_like(one), forms[2]) for one in wanted]
        call(group, posts, name, sent, outs)
        assert all(map(np.array_equal, outs, wanted))
    else:
        out = laid_out(np.zeros_like(np.vstack(wanted)), forms[2])
        assert np.array_equal(call(group, posts, name, sent, out), np.vstack(wanted))


def check_objects(group, name, count, form, posts, seed):
    rank, ranks, root = group.rank, range(group.size), seed % group.size

    def message(source, target=0):
        array = laid_out(values(seed, 100 * source + target, (count // (source + 1),), "i4"), form)
        return [array, {"from": source, "to": target, "data": array}, None][(seed + source) % 3]

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return (value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value

    everyone, for_each = [message(one) for one in ranks], [message(rank, one) for one in ranks]
    given, wanted = {
        "broadcast": (message(rank), message(root)),
        "allgather": (message(rank), everyone),
        "gather": (message(rank), everyone if rank == root else None),
        "scatter": (for_each if rank == root else None, message(root, rank)),
        "alltoall": (for_each, [message(one, rank) for one in ranks]),
    }[name]
    keywords = {} if name.startswith("all") else {"root": root}
    assert plain(call(group, posts, name, given, **keywords)) == plain(wanted)


THREE_FORMS, SEEDS = st.tuples(FORMS, FORMS, FORMS), st.integers(0, 1000)
ORDERS = st.one_of(
    st.tuples(
        st.just(check_reduction),
        st.sampled_from(["allreduce", "reduce", "reduce_scatter"]),
        st.sampled_from(SUITED),
        COUNTS,
        THREE_FORMS,
        st.booleans(),
        st.booleans(),
        SEEDS,
    ),
    st.tuples(
        st.just(check_copy),
        st.sampled_from(["broadcast_into", "allgather_into", "alltoall_into"]),
        st.sampled_from(["u1", "i4", "i8"]),
        COUNTS,
        THREE_FORMS,
        st.booleans(),
        st.booleans(),
        SEEDS,
    ),
    st.tuples(
        st.just(check_objects),
        st.sampled_from(["broadcast", "allgather", "gather", "scatter", "alltoall"]),
        COUNTS,
        FORMS,
        st.booleans(),
        SEEDS,
    ),
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_collective_agrees_with_numpy(cleanup, layout):
    team = jobs.Team(cleanup, layout)

    @settings(max_examples=50 + 200 // team.size)
    @given(ORDERS)
    def check(order):
        team.call(*order)

    check()


def digest_of_sums(group, count, dtype, form):
    def numbers(rank):
        return np.random.default_rng(rank).standard_normal(count).astype(dtype)

    total = group.allreduce(laid_out(numbers(group.rank), form))
    in_order = functools.reduce(np.add, [numbers(rank).astype("f4") for rank in range(group.size)])
    if group.stats()["hosts"] == 1:
        assert total.tobytes() == in_order.astype(dtype).tobytes()
    elif dtype == "f4":
        assert np.allclose(total, in_order, atol=1e-5)
    return hashlib.sha256(total.tobytes()).digest()


@pytest.mark.parametrize("layout", [5, "3 sockets", "abcbbadca"])
def test_all_ranks_and_all_runs_get_the_same_bits(cleanup, layout):
    first, second = jobs.Team(cleanup, layout), jobs.Team(cleanup, layout)
    for count in 100, 100_000:
        for dtype in "f4", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn:
            digests = first.call(digest_of_sums, count, dtype, "plain")
            digests += second.call(digest_of_sums, count, dtype, "shared")
            assert len(set(digests)) == 1


@pytest.mark.parametrize("layout", [3, "abb"])
def test_arrays_of_many_blocks(cleanup, layout):
    count = 3 * 1_600_001  # over the 16 MiB that a reduction among hosts takes at a time

    def check(group):
        ramp = np.arange(count, dtype="i4")
        assert np.array_equal(group.allreduce(ramp * (group.rank + 1)), 6 * ramp)
        share = group.reduce_scatter(ramp, np.zeros(count // 3, "i4"))
        assert np.array_equal(share, 3 * ramp.reshape(3, -1)[group.rank])
        assert np.array_equal(group.allgather_into(share, np.zeros_like(ramp)), 3 * ramp)
        assert np.array_equal(group.broadcast(ramp + group.rank, root=2), ramp + 2)

    jobs.run(cleanup, layout, check)
