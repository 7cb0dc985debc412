"""Pickled values mean what they would through multiprocessing.Pipe."""

import collections
import pickle
import threading
import warnings
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.values import carry, exactly, fill, run_script

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def ends(wire):
    return wire.pair(allow_pickle=True)


def graph(value, seen):
    """A form that is equal only for the same values, layouts, sharing and cycles."""
    if isinstance(value, np.ndarray | SimpleNamespace | list | dict | set | bytearray):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        overlaps = [
            number
            for number, other in seen.values()
            if isinstance(other, np.ndarray) and np.shares_memory(value, other)
        ]
        items = (
            [graph(item, seen) for item in value.flat] if value.dtype == object else exactly(value)
        )
        return (
            items,
            value.flags.c_contiguous,
            value.flags.f_contiguous,
            value.flags.writeable,
            overlaps,
        )
    if isinstance(value, SimpleNamespace):
        return "object", graph(vars(value), seen)
    if isinstance(value, dict):
        return [(key, graph(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [graph(item, seen) for item in value]
    return value


@st.composite
def objects(draw):
    """Each new part may refer to any earlier one, and lists to later ones too."""
    table = np.arange(24.0).reshape(4, 6)
    leaves = [table, table[:], table.T, table[::2, 1:], np.broadcast_to(table, (2, 4, 6))]
    leaves += [np.ones(0), np.ones(9000, "u2"), np.zeros(2, "i1,f4"), bytearray(3), {1}, "a", None]
    parts = draw(st.lists(st.sampled_from(leaves), min_size=1, max_size=6))
    some = st.lists(st.integers(0, 99), max_size=3)
    for kind in draw(st.lists(st.integers(0, 4), max_size=8)):
        items = [parts[index % len(parts)] for index in draw(some)]
        if kind == 4:
            parts.append(np.empty(1, object))
            parts[-1][0] = items
        else:
            named = {f"a{index}": item for index, item in enumerate(items)}
            parts.append([items, named, SimpleNamespace(**named), Point(items, 1)][kind])
    for part in parts:
        if type(part) is list:
            part += [parts[index % len(parts)] for index in draw(some)]
    return [SimpleNamespace(part=part) for part in parts]


def test_generated_objects_arrive_as_through_a_pipe(ends):
    @settings(max_examples=150)
    @given(objects(), st.booleans())
    def check(values, as_dict):
        message = dict(enumerate(values)) if as_dict else values
        expected = pickle.loads(ForkingPickler.dumps(message))  # which is all that a Pipe does
        assert graph(carry(ends, message), {}) == graph(expected, {})

    check()


def test_a_model_and_its_optimizer_go_on_training(ends):
    model = torch.nn.Linear(4, 1)
    model.bias.label = "no decay"
    optimizer = torch.optim.Adam(model.parameters())
    job = carry(ends, {"first": model.weight, "model": model, "optimizer": optimizer})
    assert job["first"] is job["model"].weight is job["optimizer"].param_groups[0]["params"][0]
    assert job["model"].bias.label == "no decay"
    job["model"](torch.ones(4)).backward()
    job["optimizer"].step()
    assert not torch.equal(job["model"].weight, model.weight)
    assert not model.weight.is_shared()


def test_what_needs_no_pickle_arrives_as_without_it(ends):
    parameter, shared = torch.nn.Parameter(torch.ones(2)), [1]
    arrived = carry(ends, [parameter, np.ones((2, 3)).T, shared, shared, Point(1, 2)])
    assert type(arrived[0]) is torch.Tensor and not arrived[0].requires_grad
    assert arrived[1].flags.c_contiguous and arrived[2] is not arrived[3]


@pytest.mark.parametrize(
    "array", [np.ones((2, 3)).T, bytearray(b"ab"), torch.ones(4, 4)[:, 1], jnp.ones(2)], ids=type
)
def test_an_array_outside_and_inside_a_pickled_value_is_one_object(ends, array):
    outside, inside = carry(ends, [array, Point(array, 0)])
    assert outside is inside.x and np.array_equal(outside, array)


def test_tensors_keep_their_strides_and_what_they_share(ends):
    flat, large = torch.arange(64.0), torch.arange(1e6).reshape(1000, 1000)
    tensors = [flat, flat[8:24].view(4, 4).T, flat.view(torch.int16)[3:], flat.detach()]
    tensors += [large[5], large[5, 2:], large[900], torch.ones(1).expand(9), torch.ones(0)]
    tensors += [torch.arange(1e6).reshape(1000, 1000)[:, 7], torch.ones(2, requires_grad=True)]
    tensors += [torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last)]
    tensors += [torch.ones(2, dtype=torch.complex64).conj(), torch.ones(2, dtype=torch.bfloat16)]
    arrived = carry(ends, Point(tensors, None)).x
    for sent, got in zip(tensors, arrived, strict=True):
        assert torch.equal(sent, got) and sent.stride() == got.stride()
        assert (sent.dtype, sent.requires_grad) == (got.dtype, got.requires_grad)
    assert len(set(map(id, arrived))) == len(tensors)
    arrived[0][9], arrived[4][2] = -1, -2
    assert (arrived[1][1, 0], arrived[3][9], arrived[5][0]) == (-1, -1, -2)
    assert ends[0].stats()["sent"]["bytes"] < 30_000


def test_what_a_pipe_refuses_is_still_sent(ends):
    computed, sparse = torch.ones(2, requires_grad=True) * 2, torch.eye(2).to_sparse()
    arrived = carry(ends, Point(computed, sparse))
    assert arrived.x.tolist() == [2, 2] and torch.equal(arrived.y.to_dense(), torch.eye(2))


def test_connections_and_sockets_arrive_as_working_ones():
    run_script(
        """
        import multiprocessing, os, socket, pinwire
        near, far = pinwire.pair(allow_pickle=True)
        def answer():
            others = [open(os.devnull) for _ in range(60)]
            job = far.recv()
            job["pipe"].send(1), job["socket"].send(b"2")
        multiprocessing.get_context("fork").Process(target=answer).start()
        (reader, writer), (ours, theirs) = multiprocessing.Pipe(), socket.socketpair()
        near.send({"pipe": writer, "socket": theirs})
        assert reader.poll(30) and reader.recv() == 1 and ours.recv(1) == b"2"
        """
    )


def test_tables_frames_and_large_bytes_travel_outside_the_stream(ends, monkeypatch):
    from pinwire._codec.values import pickling

    streams, load = [], pickling.load
    monkeypatch.setattr(pickling, "load", lambda *args: streams.append(args[0]) or load(*args))
    columns = {"a": np.arange(100_000), "b": np.arange(100_000.0), "c": ["x", None] * 50_000}
    table, frame = pa.table(columns), pd.DataFrame(columns)
    blobs = Point(b"b" * 300_000, [bytearray(b"a" * 300_000), "s" * 300_000])
    arrived = carry(ends, [table, frame, blobs])
    assert arrived[0].equals(table) and arrived[1].equals(frame)
    assert exactly(arrived[2]) == exactly(blobs)
    arrived[1].loc[0, "a"] = 5
    assert sum(len(part) for part in streams[0][0] if type(part) is bytes) < 50_000


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_that_starts_with_objects_keeps_the_rules_for_its_other_items(ends, kind):
    target = [None, np.zeros(2)]
    assert type(fill(ends, kind([Point(1, 2), np.ones(2)]), target).value) is kind
    assert target[1].all()
    for items in [Point(1, 2), None, Point(3, 4)], [[Point(1, 2)], Point(3, 4)]:
        assert carry(ends, kind(items)) == kind(items)


def test_an_unpicklable_item_of_a_long_list_is_named(ends):
    items = [Point(number, threading.Lock() if number == 70 else None) for number in range(99)]
    with pytest.raises(TypeError, match=r'obj\["rows"\]\[70\]: .*cannot be pickled'):
        ends[0].send({"rows": items})


def test_a_pickled_object_that_is_not_filled_gets_a_warning(ends):
    sent = {"w": np.ones(2), "net": [torch.nn.Linear(2, 2)], "plain": Point(1, 2)}
    with pytest.warns(UserWarning, match=r'target\["net"\]\[0\].*register.*state_dict') as said:
        fill(ends, sent, {"w": np.zeros(2), "net": [torch.nn.Linear(2, 2)]})
    assert said[0].filename.endswith("values.py")
    with warnings.catch_warnings(action="error"):
        fill(ends, sent, {"w": np.zeros(2), "net": None, "plain": Point(0, 0)})
