"""The real PyTorch, CuPy and JAX, each with a real GPU."""

import gc
import importlib.util
import os
import threading

import numpy as np
import pytest
from support import gear
from support.gear import GPUS, LARGE, SMALL, meet, need, on_hardware, user_of
from support.peers import PATIENCE
from support.stage import MIB, Flag, pattern, within

import pinwire
from pinwire._memory.device.backends import backend_for

pytestmark = on_hardware
GPU = "cuda:0"


def need_framework(name):
    need(GPU)
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(
    "allocator",
    ["expandable_segments:False", "expandable_segments:True", "backend:cudaMallocAsync"],
)
def test_pytorch_follows_its_current_stream(duet, monkeypatch, device, allocator):
    need(device)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)

    def sender(conn):
        torch = gear.torch_for(device)
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(10):
                source = torch.empty(6000, 4000, dtype=torch.bfloat16, device="cuda")  # 3 chunks
                torch.cuda._sleep(10_000_000)
                conn.send({"x": source.fill_(turn), "t": source[:9].T, "none": source[:0]})
                if allocator.startswith("expandable"):
                    kinds = {str(one["is_expandable"]) for one in torch.cuda.memory_snapshot()}
                    assert kinds == {allocator.partition(":")[2]}
                del source
                torch.cuda.empty_cache()

    def receiver(conn):
        torch, got = gear.torch_for(device), None
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(10):
                if turn % 2:
                    torch.cuda._sleep(10_000_000)
                    status = conn.recv_into({key: one.zero_() for key, one in got.items()})
                    assert status.path == "device-ipc"
                else:
                    got = conn.recv()
                assert all(one.is_cuda and one.dtype == torch.bfloat16 for one in got.values())
                assert all(bool((one == turn).all()) for one in got.values())

    duet(sender, receiver)


def test_a_channels_last_model_arrives_in_place(duet):
    need(GPU)

    def model(seed):
        torch = gear.torch_for(GPU)
        torch.manual_seed(seed)
        layers = [torch.nn.Conv2d(64, 64, 3), torch.nn.BatchNorm2d(64)] + [
            torch.nn.Conv2d(64, 64, size) for size in range(1, 12)
        ]
        return torch.nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)

    def sender(conn):
        conn.send(model(0).state_dict())
        conn.send(model(0).state_dict())

    def receiver(conn):
        expected, ours = model(0).state_dict(), model(1)
        conn.recv_into(ours.state_dict())
        for got in (ours.state_dict(), conn.recv()):
            assert all(got[name].equal(expected[name]) for name in expected)

    duet(sender, receiver)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_pytorch_receives_while_its_stream_is_busy_and_from_its_own_cache(duet, size):
    need(GPU)

    def sender(conn):
        source = gear.put(pattern(size), GPU)
        for _ in range(3):
            conn.send(source)
        meet(conn)

    def receiver(conn):
        torch, first = gear.torch_for(GPU), conn.recv()
        before = torch.cuda.memory_allocated()
        with user_of(GPU).holding(1), within(5):
            got = [conn.recv(), conn.irecv().wait(PATIENCE)]
        assert all(gear.holds(one, pattern(size)) for one in (first, *got))
        assert torch.cuda.memory_allocated() >= before + 2 * size
        del got
        assert torch.cuda.memory_allocated() == before
        meet(conn)

    duet(sender, receiver)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_pytorch_graph_is_captured_while_a_message_arrives(duet, size):
    need(GPU)
    capturing, sent = Flag(), Flag()

    def sender(conn):
        source = gear.put(pattern(size), GPU)
        capturing.wait()
        conn.send(source, sync=True)
        sent.set()

    def receiver(conn):
        torch, request = gear.torch_for(GPU), conn.irecv()
        graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda").add_(1)
        with torch.cuda.graph(graph):
            counter.add_(1)
            capturing.set()
            sent.wait()
        graph.replay()
        assert counter.item() == 2
        assert gear.holds(request.wait(PATIENCE), pattern(size))

    duet(sender, receiver)


def pytorch_tools():
    torch = gear.torch_for(GPU)
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    return (lambda data: torch.from_numpy(data).cuda()), gear.get, stream.cuda_stream


def cupy_tools():
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True).use()
    return cupy.asarray, cupy.asnumpy, stream.ptr


def jax_tools():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"  # other tests share the GPU
    import jax

    return jax.device_put, np.asarray, None


TOOLS = {"torch": pytorch_tools, "cupy": cupy_tools, "jax": jax_tools}


@pytest.mark.parametrize("framework", TOOLS)
def test_arrays_keep_their_kind_and_can_be_computed_with(duet, framework):
    need_framework(framework)
    samples = [pattern(size).view("i4").reshape(10, -1) for size in (SMALL, LARGE, 30 * MIB)]
    samples += [np.zeros((0, 3), "f4"), np.array(2.5, "f2")]

    def sender(conn):
        upload = TOOLS[framework]()[0]
        for data in samples:
            conn.send(upload(data) + 1)
            conn.send({"a": (upload(data) + 1).T})

    def receiver(conn):
        upload, download, _ = TOOLS[framework]()
        for data in samples:
            for got, expected in ((conn.recv(), data), (conn.recv()["a"], data.T)):
                assert type(got) is type(upload(data))
                assert gear.holds(download(got - 1), expected)

    duet(sender, receiver)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_kernel_on_a_dropped_array_does_not_reach_the_next(duet, framework):
    need_framework(framework)

    def sender(conn):
        source = TOOLS[framework]()[0](pattern(4 * MIB))
        conn.send(source)
        conn.send(source)

    def receiver(conn):
        (_, download, stream), user = TOOLS[framework](), user_of(GPU)
        old, hold = conn.recv(), user.holding(stream)
        hold.__enter__()
        user.fill_later(old.__cuda_array_interface__["data"][0], 0, 4 * MIB, stream)
        del old
        gc.collect()
        threading.Timer(0.5, hold.__exit__, (None,) * 3).start()
        assert gear.holds(download(conn.recv()), pattern(4 * MIB))

    duet(sender, receiver)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_cupy_follows_its_current_stream(looped, size):
    need_framework("cupy")

    @looped
    def _(carry):
        (upload, download, stream), user = cupy_tools(), user_of(GPU)
        array = upload(pattern(size))
        assert gear.holds(carry(array[::-1], device="cpu"), pattern(size)[::-1])
        for into in (False, True):
            hold = user.holding(stream)
            hold.__enter__()
            user.fill_later(array.data.ptr, 7, size, stream)
            threading.Timer(0.2, hold.__exit__, (None,) * 3).start()
            if into:
                carry(pattern(size), got := array)
            else:
                got = carry(array)
            assert gear.holds(download(got), pattern(size) if into else np.full(size, 7, "u1"))


def test_a_dma_buf_is_exported(solo):
    need(GPU)

    @solo
    def _():
        memory, backend = pinwire.empty(4 * MIB, "u1", device=GPU), backend_for(GPU)
        if not backend.capabilities().dmabuf:
            with pytest.raises(pinwire.UnavailableError):
                backend.export_dmabuf(memory.address, MIB)
            return
        descriptor, offset = backend.export_dmabuf(memory.address + 5, MIB)
        assert offset == 5 and os.lseek(descriptor, 0, os.SEEK_END) > MIB
