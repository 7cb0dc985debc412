"""All of a dtype arrives, nobody shares one, and its gaps stay where they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.values import carry, fill

import pinwire

ENUM = np.dtype("i1", metadata={"enum": {"red": 0, 1: (b"a",)}})
ALIGNED = np.dtype("u2,u4", align=True)
WHOLE = [ENUM, ALIGNED, np.dtype((np.record, "u1,f4")), np.dtype([("a", ENUM, 2), ("b", ALIGNED)])]
ROW = np.dtype([("x", "f8"), ("id", "i8"), ("y", "f8")])


@pytest.mark.parametrize("dtype", WHOLE, ids=str)
def test_what_equality_ignores_arrives_and_spoils_no_match(ends, dtype):
    carry(ends, np.zeros(2, "i1"))
    twin = np.dtype("i1") if dtype is ENUM else np.lib.format.drop_metadata(dtype)
    for array in np.ones(2, dtype), [np.ones(2, dtype)]:
        arrived = carry(ends, array)
        arrived = arrived[0] if type(array) is list else arrived
        assert repr(arrived.dtype.__reduce__()) == repr(dtype.__reduce__())
    for sent, target in (dtype, twin), (twin, dtype):
        assert fill(ends, np.ones(2, sent), np.zeros(2, target)).value.tobytes().strip(b"\0")
    with pytest.raises(pinwire.MismatchError):
        fill(ends, np.ones(2, dtype), np.zeros(2, f"V{dtype.itemsize}"))


def test_metadata_that_cannot_travel_gets_a_warning(ends):
    with pytest.warns(UserWarning, match="metadata"):
        assert carry(ends, np.ones(2, np.dtype("f4", metadata={"kind": str}))).all()


def test_a_weak_type_of_jax_stays_weak(wire):
    ends = wire.pair(allow_pickle=True)
    weak, half = jnp.asarray(2.0), jnp.ones(2, "float16")
    for arrived in carry(ends, weak), carry(ends, [weak])[0], carry(ends, slice(weak)).stop:
        assert (arrived * half).dtype == "float16"
    assert (carry(ends, jnp.float32(2)) * half).dtype == "float32"


def test_changing_one_dtype_changes_no_other(ends):
    def make():
        return np.zeros(1, [("a", [("lat", "f8"), ("lon", "f8")]), ("b", "u1")])

    sent = make()
    first = carry(ends, sent)
    first.dtype.names, first.dtype[0].names = ("c", "d"), ("lon", "lat")
    assert carry(ends, sent).dtype.descr == make().dtype.descr
    sent.dtype[0].names = "p", "q"
    assert carry(ends, sent).dtype[0].names == ("p", "q")
    assert carry(ends, make()).dtype.descr == make().dtype.descr
    carry(ends, np.zeros(1, ENUM)).dtype.metadata["enum"].clear()
    assert carry(ends, np.zeros(1, ENUM)).dtype.metadata == ENUM.metadata


@pytest.mark.parametrize("count", [4, 50_000])
@pytest.mark.parametrize("wrap", [lambda view: view, lambda view: {"v": view[::2]}])
def test_the_other_fields_of_a_target_are_left_alone(ends, count, wrap):
    theirs, ours = np.ones(count, ROW), np.zeros(count, ROW)
    ours["id"] = 7
    fill(ends, wrap(theirs[["x", "y"]]), wrap(ours[["x", "y"]]))
    assert (ours["id"] == 7).all() and ours["x"][::2].all() and ours["y"][::2].all()
    with pytest.raises(ValueError, match="some fields"):
        ends[0].expose(ours[["x", "y"]], writable=True)


def test_no_pointer_travels_in_a_gap_or_is_overwritten(ends):
    table = np.ones(3, [("x", "u8"), ("name", "O"), ("y", "u8")])
    view = np.ndarray(3, {"names": ["x", "y"], "formats": ["u8"] * 2, "offsets": [0, 16]}, table)
    for source in view, view[0]:
        assert set(np.frombuffer(carry(ends, source).tobytes(), "u8")) == {0, 1}
    fill(ends, np.zeros(3, view.dtype), view)
    assert table.tolist() == [(0, 1, 0)] * 3
