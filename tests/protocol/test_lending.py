"""What a peer on this host gets of a shared array: a copy from its mapping, or a view."""

import numpy as np
import pytest
import torch
from support import arenas
from support.arenas import filled, shared_copy
from support.payloads import LARGE, noise, same
from support.peers import PATIENCE, eventually, in_thread
from support.stage import MIB

import pinwire
from pinwire._memory.host import allocation

torch.set_num_threads(1)  # other tests fork this process

LAYOUTS = {
    "whole": lambda a: a,
    "slice": lambda a: a[3:-3],
    "column": lambda a: a[..., 5],
    "steps": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "new axes": lambda a: a[None, 2:3, :, None],
    "broadcast": lambda a: np.broadcast_to(a[0, :, :1], (7, 30, 50)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a[0, 0], 9),
    "unaligned": lambda a: a.reshape(-1).view("u1")[1:-3].view(">i4"),
    "field": lambda a: a.view([("x", "i2"), ("y", "i2")])["y"],
    "buffer": lambda a: memoryview(a[4]),
}


def pass_on(near, far, obj, **keywords):
    """What arrives, and by which path."""
    send = near.isend(obj, **keywords)
    got = far.recv(timeout=PATIENCE)
    send.wait(PATIENCE)
    return got, send.status.path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_copied_from_the_mapping_or_viewed(wire, layout):
    near, far = wire.pair(eager_limit=64, cma="off")
    base = shared_copy(np.arange(20 * 30 * 40, dtype="i4").reshape(20, 30, 40))
    part = LAYOUTS[layout](base)
    before = np.array(part)
    copy, copy_path = pass_on(near, far, part)
    view, view_path = pass_on(near, far, part, copy=False)
    assert (copy_path, view_path) == ("mapped", "view")
    assert same(view, before) and copy.flags.writeable and not view.flags.writeable
    base += 0x10001  # which a real sender must not do
    assert same(copy, before) and same(view, np.array(part)) and not same(view, before)


def test_a_view_cannot_be_made_writable(wire):
    view, _ = pass_on(*wire.pair(), filled((), 5), copy=False)
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    assert view.shape == () and view == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_wraps_shared_memory(wire, dtype):
    near, far = wire.pair()
    tensor = torch.from_numpy(pinwire.empty((400, 2000), "u1")).view(dtype)[1:].T
    tensor.copy_(torch.rand(tensor.shape))
    copy, copy_path = pass_on(near, far, tensor)
    view, view_path = pass_on(near, far, tensor, copy=False)
    assert (copy_path, view_path) == ("mapped", "view")
    assert view.dtype == dtype and torch.equal(view, tensor) and torch.equal(copy, tensor)
    view[0, 1] = 7
    assert tensor[0, 1] == 7 != copy[0, 1]


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_structure_of_shared_tied_and_private_arrays(wire, size):
    near, far = wire.pair()
    tied, private = filled(1000, 1), noise(size).copy()
    sent = {"a": tied, "private": private, "none": tied[:0], "b": [tied, tied[5::2]], "n": tied[3]}
    send = near.isend(sent, copy=False)
    assert far.poll(PATIENCE) and send.done() == (size == 10)
    got = far.recv()
    send.wait(PATIENCE)
    tied[:], private[:] = 2, 0
    assert got["a"] is got["b"][0] and same(got["a"], tied) and same(got["b"][1], tied[5::2])
    assert same(got["private"], noise(size)) and got["private"].flags.writeable
    assert got["none"].shape == (0,) and got["n"] == 1
    assert (send.status.path == "view") == (size == 10)


@pytest.mark.parametrize("copy", [True, False])
def test_a_structure_fills_a_target_and_a_mismatch_keeps_it(wire, copy):
    near, far = wire.pair()
    tied = shared_copy(noise(LARGE))
    sent = {"a": tied, "private": noise(30, 1)[::2], "b": tied, "text": "x"}
    target = {key: np.zeros_like(sent[key]) for key in ("b", "private", "a")}
    sends = [near.isend(sent, copy=copy) for _ in range(2)]
    assert far.recv_into(target, timeout=PATIENCE).path == "mapped"
    with pytest.raises(pinwire.MismatchError) as caught:
        far.recv_into(np.zeros(3), timeout=PATIENCE)
    pinwire.wait_all(sends, PATIENCE)
    for key in target:
        assert same(target[key], sent[key]) and same(caught.value.value[key], sent[key])


@pytest.mark.parametrize(("private", "mapped"), [(300_000, True), (2 * MIB, False)])
def test_a_structure_is_mapped_if_little_of_it_is_private(wire, private, mapped):
    sent = [filled(4 * MIB, 3), noise(private)]
    got, path = pass_on(*wire.pair(), sent)
    assert all(map(same, got, sent)) and (path == "mapped") == mapped


def test_a_view_can_be_sent_on(wire):
    near, far = wire.pair()
    view, _ = pass_on(near, far, shared_copy(noise(LARGE)), copy=False)
    again, path = pass_on(far, near, view, copy=False)
    assert same(again, noise(LARGE)) and path != "view"


def test_a_mapped_array_is_free_as_soon_as_its_send_ends(wire):
    near, far = wire.pair()
    pool = pinwire.Pool(LARGE, "u1", 1)
    uncollected = far.irecv()
    array = pool.get(0)
    array[:] = 1
    near.send(array, timeout=PATIENCE)
    del array
    with pytest.raises(TimeoutError, match="not taken"):
        near.send(pool.get(0), timeout=0.01)
    pool.get(0)[:] = 2
    assert (uncollected.wait(PATIENCE) == 1).all() and not far.poll(0)


def test_views_count_against_the_queue_and_do_not_wait_for_a_receive(wire):
    near, far = wire.pair(max_queued_bytes=4 * MIB)
    for number in range(3):
        near.send(filled(MIB, number), copy=False, timeout=0)
    with pytest.raises(TimeoutError):
        near.send(filled(MIB, 99), copy=False, timeout=0.05)
    held_back = in_thread(near.send, filled(MIB, 3), copy=False)
    kept = [far.recv(timeout=PATIENCE)]  # received, so it no longer counts
    held_back.result(PATIENCE)
    kept += [far.recv(timeout=PATIENCE) for _ in range(3)]
    assert [set(view[::999]) for view in kept] == [{0}, {1}, {2}, {3}] and not far.poll(0)


def test_a_held_back_send_goes_on_though_its_wake_up_was_read_with_a_descriptor(wire):
    for _ in range(40):  # the receive has to reach the socket before the progress thread does
        near, far = wire.pair(max_queued_bytes=4 * MIB)
        arrays = [filled(MIB, number) for number in range(4)]
        for array in arrays[:3]:
            near.send(array, copy=False)
        held_back = near.isend(arrays[3], copy=False)
        far.recv(timeout=PATIENCE)
        held_back.wait(PATIENCE)
        far.close()
        near.close()


def test_an_empty_queue_takes_one_view_of_any_size(wire):
    near, far = wire.pair(max_queued_bytes=MIB, max_message_bytes=MIB)
    array = pinwire.empty(8 * MIB, "u1")
    for _ in range(3):
        near.send(None)
        far.recv(timeout=PATIENCE)
        near.send(array, copy=False, timeout=5)
        with pytest.raises(TimeoutError):
            near.send(array, copy=False, timeout=0.01)
        assert far.probe(timeout=PATIENCE).nbytes == far.recv().nbytes == 8 * MIB


def test_an_arena_is_mapped_once_and_dropped_when_it_is_freed(wire):
    def counters():
        stats = far.stats()["ipc_cache"]
        return [stats[name] for name in ("misses", "hits", "invalidations", "entries")]

    near, far = wire.pair()
    assert counters() == [0, 0, 0, 0]
    for value in range(5):
        assert (pass_on(near, far, filled(LARGE, value), copy=value % 2 == 0)[0] == value).all()
    assert counters() == [1, 4, 0, 1] and arenas.mappings() == 2
    assert far.stats()["received"]["paths"]["view"] == {"messages": 2, "bytes": 2 * LARGE}
    allocation.trim()
    assert eventually(lambda: counters() == [1, 4, 1, 0], 5)
    assert eventually(lambda: arenas.mappings() + arenas.descriptors() == 0, 5)
    assert (pass_on(near, far, filled(LARGE, 9))[0] == 9).all()  # perhaps at the same address
    assert counters() == [2, 4, 1, 1]


def test_a_timeout_of_0_at_a_full_queue_does_not_disturb_the_reader(wire):
    near, far = wire.pair(max_queued_bytes=3 * MIB)
    for number in range(2):
        near.send(filled(MIB, number), copy=False, timeout=0)
    for _ in range(3):
        with pytest.raises(TimeoutError, match="queue is full"):
            near.send(filled(MIB, 9), copy=False, timeout=0)
    assert far.recv()[0] == 0
    near.send(filled(MIB, 2), copy=False, timeout=0)  # with the credit that has come back
    assert [far.recv()[0], far.recv()[0]] == [1, 2]
    assert far.stats()["unexpected"] <= 3
    far.close()
    with pytest.raises(pinwire.PeerClosedError):
        near.send(filled(4 * MIB, 3), copy=False, timeout=0)
