"""Device arrays of other libraries, sound and unsound."""

import gc
import importlib.util
import sys

import ml_dtypes
import numpy as np
import pytest
from support import gear, stand_ins
from support.gear import (
    DEVICES,
    GPUS,
    LARGE,
    SMALL,
    counting,
    double,
    holds,
    need,
    on_doubles,
    tensor,
    user_of,
)
from support.peers import PATIENCE, Child
from support.producers import Interface, LegacyProducer, Producer
from support.stage import MIB, pattern

import pinwire
from pinwire.memory import RegistrationCache, Span

# `make test` installs CuPy, but a machine that runs the bundle may lack it.
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="it needs CuPy")


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("kind", [Producer, LegacyProducer])
def test_dlpack_offsets_and_strides_and_one_deletion_for_each_export(looped, device, kind):
    need(device)

    @looped
    def _(carry):
        for size in (SMALL, LARGE):
            data = pattern(size).view("i2")
            memory, rows = tensor(data, device), size // 20
            for expected, fields in [
                (data[3:], {"offset": 6}),
                (data.reshape(10, rows), {}),
                (data.reshape(rows, 10)[::-1, :7], {"offset": size - 20, "strides": (-10, 1)}),
                (np.broadcast_to(data, (2, data.size)), {"strides": (0, 1)}),
                (data[:0], {}),
            ]:
                address = memory.address if expected.size else None
                source = kind(device, address, *expected.shape, dtype="i2", **fields)
                got = carry(source, device=device)
                assert (type(got), holds(got, expected)) == (pinwire.Tensor, True)
                assert source.exported == len(source.deleted) == 1
            target = kind(device, memory.address, data.size, dtype="i2")
            carry(data[::-1], target)
            assert holds(memory, data[::-1])
            assert target.exported == len(target.deleted) == 1


@pytest.mark.parametrize("device", DEVICES[1:])
def test_dlpack_that_cannot_be_used(looped, device):
    need(device)

    @looped
    def _(carry):
        memory = tensor(pattern(9), device)
        future = Producer(device, memory.address, 9, major=2)
        with pytest.raises(TypeError, match=r"obj\[0\].*DLPack version 2"):
            carry([future])
        for flags in (1, 2):  # read-only, and a copy
            fixed = Producer(device, memory.address, 9, flags=flags)
            assert holds(carry(fixed), pattern(9))
            with pytest.raises(ValueError, match="read-only"):
                carry(pattern(9), fixed)
        with pytest.raises(ValueError, match="broadcast"):
            carry(pattern(9), Producer(device, memory.address, 9, strides=(0,)))
        gc.collect()
        assert (len(future.deleted), len(fixed.deleted)) == (1, 2)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_freed_foreign_and_overrunning_arrays_raise_before_any_copy(looped, device):
    need(device)

    @looped
    def _(carry):
        host, live = pattern(SMALL), pinwire.empty(2 * MIB, "u1", device=device)
        neighbour = pinwire.empty(2 * MIB, "u1", device=device)
        freed = pinwire.empty(2 * MIB, "u1", device=device).address
        for array, text in [
            (Producer(device, freed, SMALL), "freed"),
            (Producer(device, host.ctypes.data, SMALL), "is not"),
            (Producer(device, live.address + 2 * MIB - 5, 6), "end of its allocation"),
            (Producer(device, neighbour.address, 2, strides=(-1,)), "end of its allocation"),
            (Producer(device, live.address, 2, strides=(1 << 59,)), "end of its allocation"),
            (Producer(device, live.address, 2, strides=(1 << 61,)), "end of its allocation"),
            (Producer(device, live.address, 2, dtype="u8", strides=(1 << 61,)), "too large"),
            (Producer(device, live.address, 1 << 40, 1 << 40, strides=(0, 0)), "too large"),
            (Producer(device, live.address, -1), "shape"),
        ]:
            with pytest.raises(ValueError, match=rf'obj\["x"\].*{text}'):
                carry({"x": array})
            with pytest.raises(ValueError, match=f"cannot send obj: .*{text}"):
                carry(array)
            with pytest.raises(ValueError, match=f"target.*{text}"):
                carry(host, array)
        assert gear.ON_HARDWARE or not double(device).count("copies")
        assert holds(carry(host), host)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_forked_child_is_refused_the_device_but_not_the_host(looped, device):
    need(device)

    @looped
    def _(carry):
        inherited = carry(pattern(LARGE), device=device)
        ours, theirs = pinwire.pair()

        def forked():
            ours.close()
            with theirs:
                for use in (
                    lambda: theirs.send(inherited),
                    lambda: theirs.send(Producer(device, inherited.address, SMALL)),
                    lambda: theirs.recv_into(inherited),
                    lambda: theirs.recv(device=device),
                ):
                    with pytest.raises(pinwire.UnavailableError, match="fork"):
                        use()
                got = theirs.recv(timeout=PATIENCE)
                assert (type(got), holds(got, pattern(LARGE))) == (np.ndarray, True)

        child = Child(forked)
        theirs.close()
        with ours:
            ours.send(inherited, timeout=PATIENCE)
            child.finish()
        assert holds(carry(inherited), pattern(LARGE))


def test_the_cuda_array_interface(looped):
    need("cuda:0")

    @looped
    def _(carry):
        user, data = user_of("cuda:0"), pattern(24)
        address, record = user.allocate(24), np.dtype([("a", "<i2"), ("b", "<i4")])
        user.write(address, data)
        for expected, source in [
            (data[::-2], Interface(address + 23, 12, strides=(-2,), read_only=True)),
            (data.view(record), Interface(address, 4, typestr="|V6", descr=record.descr)),
            (data.view(">i4"), Interface(address, 6, typestr=">i4")),
            (data[:0], Interface(0, 0)),
        ]:
            assert holds(carry(source), expected)
        user.fill_later(address, 9, 24, user.new_stream())
        assert holds(carry(Interface(address, 24, version=2)), np.full(24, 9, np.uint8))
        for fields, text in [
            ({"stream": 0}, "forbids"),
            ({"stream": -1}, "forbids"),
            ({"stream": "main"}, "faulty"),
            ({"strides": (1.5,)}, "faulty"),
            ({"data": None}, "faulty"),
            ({"typestr": "?x"}, "faulty"),
            ({"typestr": "|O"}, "object"),
            ({"mask": Interface(address, 3)}, "masked"),
        ]:
            with pytest.raises(TypeError, match=text):
                carry(Interface(address, 3, **fields))
        with pytest.raises(ValueError, match="read-only"):
            carry(data, Interface(address, 24, read_only=True))


@pytest.mark.parametrize("device", GPUS)
def test_a_registration_cache_keeps_no_idle_entry_for_device_memory(solo, device):
    need(device)

    @solo
    def _():
        array, undone = pinwire.empty(MIB, device=device), []
        with RegistrationCache(lambda key: key, undone.append) as cache:
            for turn, key in enumerate([array, Span(array.address, MIB)], 1):
                with cache.acquire(key) as held, cache.acquire(key) as again:
                    assert again.handle is held.handle
                assert (len(undone), cache.entries()) == (turn, [])


@on_doubles
@pytest.mark.parametrize("device", GPUS)
def test_pytorch_tensors_follow_the_current_stream_and_keep_their_kind(looped, device):
    @looped
    def _(carry):
        torch, user = stand_ins.torch(gear.kind_of(device)), user_of(device)
        for size, torch.stream in [(SMALL, 0), (LARGE, user.new_stream())]:
            data = pattern(size).view(ml_dtypes.bfloat16).reshape(10, -1)
            source, target = (torch.Tensor(tensor(data, device)) for _ in range(2))
            user.fill_later(source.data_ptr(), 7, size, torch.stream)
            got = carry({"x": source, "none": torch.Tensor(source.inner[:0])})
            assert (got["x"].dtype, got["x"].inner.device) == (torch.bfloat16, device)
            assert got["x"].inner.numpy().tobytes() == bytes([7]) * size
            assert (got["none"].shape, got["none"].inner.device) == ((0, size // 20), device)
            user.fill_later(target.data_ptr(), 0, size, torch.stream)
            carry(data, target)
            assert target.inner.numpy().tobytes() == data.tobytes()
            assert torch.written.pop() is target
        assert type(carry(source, device="neuron:0")) is pinwire.Tensor


@on_doubles
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("device", GPUS)
def test_pytorch_tensors_come_from_its_allocator_and_need_no_wait_for_the_device(
    looped, device, size
):
    @looped
    def _(carry):
        torch, user, data = stand_ins.torch(gear.kind_of(device)), user_of(device), pattern(size)
        source, torch.stream = torch.Tensor(tensor(data, device)), user.new_stream()
        with counting("device_waits", device=device) as waits:
            got = carry(source)
            carry(source, got)
        assert (got.streams, waits) == ([torch.stream, 0], [0])
        assert holds(got.inner, data)
        torch.is_full = True  # so the driver is asked
        got = carry(source)
        assert (type(got), got.streams, holds(got.inner, data)) == (torch.Tensor, [], True)


@on_doubles
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("device", GPUS)
@needs_cupy
def test_cupy_arrays_follow_the_current_stream_and_keep_their_kind(looped, device, size):
    @looped
    def _(carry):
        cupy, user, data = stand_ins.cupy(gear.kind_of(device)), user_of(device), pattern(size)
        memory, cupy.stream = tensor(data, device), user.new_stream()
        source = cupy.from_dlpack(memory)
        for sent in (source[::-1], {"a": source[::-1]}):
            got = carry(sent, device="cpu")
            assert holds(got["a"] if type(sent) is dict else got, data[::-1])
        user.fill_later(memory.address, 7, size, cupy.stream)
        with counting("device_waits", device=device) as waits:
            got = carry(source)
        assert (type(got), cupy.allocations, waits) == (cupy.ndarray, 1, [0])
        assert user.read(got.data.ptr, size) == bytes([7]) * size
        user.fill_later(memory.address, 0, size, cupy.stream)
        carry(data, source)
        assert holds(memory, data)


@on_doubles
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("device", ["cuda:1", "rocm:1"])
def test_jax_arrays_keep_their_kind(looped, device, size):
    @looped
    def _(carry):
        user_of(device)
        jax, data = stand_ins.jax(kind=gear.kind_of(device)), pattern(size)
        source = jax.Array(tensor(data, device))
        got = carry(source)
        assert (type(got), got.inner.device, holds(got.inner, data)) == (jax.Array, device, True)
        with pytest.raises(ValueError, match="read-only"):
            carry(data, source)
        source.spread = 2
        with pytest.raises(TypeError, match="several devices"):
            carry(source)


@on_doubles
@needs_cupy
def test_a_receiver_whose_framework_cannot_use_the_device(duet):
    data = pattern(LARGE)

    def sender(conn):
        memory = tensor(data, "cuda:0")
        for kind in (
            stand_ins.torch("cuda").Tensor,
            stand_ins.jax().Array,
            stand_ins.cupy().from_dlpack,
        ):
            conn.send(kind(memory))

    def receiver(conn):
        torch = stand_ins.torch("cuda")
        torch.cuda.is_available, torch.from_numpy = (lambda: False), (lambda array: ("cpu", array))
        stand_ins.jax(has_gpus=False)
        sys.modules["cupy"] = None
        for _ in range(2):
            place, got = conn.recv()
            assert (place, holds(got, data)) == ("cpu", True)
        with pytest.raises(pinwire.UnavailableError, match="CuPy") as caught:
            conn.recv()
        assert holds(caught.value.value, data)

    duet(sender, receiver)
