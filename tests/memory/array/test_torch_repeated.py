"""Tensors that are moved again and again: on the fast path, and by a Transfer."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from support.peers import PATIENCE, eventually

import pinwire
from pinwire._memory.array import frameworks

torch.set_num_threads(1)  # other tests fork this process


@pytest.fixture
def warm(wire):
    """The first message by each path is logged, and so takes the general one."""
    a, b = wire.pair()
    for size in 1, 3000:
        a.send(torch.zeros(size, dtype=torch.uint8))
        b.recv(timeout=PATIENCE)
    return a, b


def fast(*ends):
    return [conn._source().fast_path_count for conn in ends]


def carry(send, receive):
    return pinwire.wait_all(pinwire.start_all([receive, send]), PATIENCE)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (6,), (2, 1, 3)])
def test_small_tensors_take_the_fast_path(warm, dtype, shape):
    a, b = warm
    tensor = (torch.arange(torch.Size(shape).numel()) + 1).reshape(shape).to(dtype)
    target = torch.zeros(shape, dtype=dtype)
    a.send(tensor, 3)
    a.isend(tensor, 4)
    arrived, status = b.recv(timeout=PATIENCE), b.recv_into(target, timeout=PATIENCE)
    assert (status.tag, status.nbytes) == (4, tensor.nbytes) and status.value is target
    for one in arrived, target:
        assert (one.dtype, one.shape) == (dtype, shape) and one.float().equal(tensor.float())
    assert target._version > 0
    assert fast(a, b) == [2, 2]


def test_arrays_and_tensors_fill_each_other_on_the_fast_path(warm):
    a, b = warm
    tensor, target = torch.arange(4.0), torch.zeros(2, 4)
    a.send(tensor)
    a.send(tensor.numpy())
    b.recv_into(target[0].numpy(), timeout=PATIENCE)
    b.recv_into(target[1], timeout=PATIENCE)
    assert target.equal(tensor.expand(2, 4)) and fast(a, b) == [2, 2]


def test_the_fast_path_leaves_unusual_tensors_to_the_general_one(warm):
    a, b = warm
    values = torch.tensor([1 + 2j, 3 + 4j])
    for tensor in values.conj(), values.conj().imag[:1], values.real, torch.zeros(0):
        a.send(tensor)
        assert b.recv(timeout=PATIENCE).equal(tensor)
    a.send(torch.ones(2, dtype=torch.uint8).view(torch.uint4))
    assert b.recv(timeout=PATIENCE).dtype == torch.uint4
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    for tensor in freed, torch.eye(2).to_sparse(), torch.ones(2, device="meta"):
        with pytest.raises(TypeError, match="obj"):
            a.send(tensor)
    a.send(values)
    with pytest.raises(ValueError, match="read-only"):
        b.recv_into(torch.zeros_like(values).conj(), timeout=PATIENCE)
    with pytest.raises(pinwire.MismatchError):
        b.recv_into(torch.zeros(2, dtype=torch.float64), timeout=PATIENCE)


def test_a_tensor_is_not_received_twice_if_another_call_takes_it_meanwhile(warm, monkeypatch):
    a, b = warm
    to_torch, taken = frameworks.to_torch, []

    def intrude(array):
        monkeypatch.undo()
        taken.append(b.recv(timeout=PATIENCE))
        return to_torch(array)

    monkeypatch.setattr(frameworks, "to_torch", intrude)
    a.send(torch.tensor([1]))
    a.send(torch.tensor([2]))
    assert (b.recv(timeout=PATIENCE).item(), taken[0].item(), b.poll()) == (2, 1, False)


def gather_again(tensor):
    """As FSDP frees a parameter, and allocates it anew."""
    storage, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
    storage.resize_(0)
    decoy = torch.zeros(size, dtype=torch.uint8)
    storage.resize_(size)
    return decoy


MOVES = {
    "data": lambda tensor: setattr(tensor, "data", tensor.data.clone()),
    "shared": lambda tensor: tensor.share_memory_(),
    "gathered": gather_again,
    "transposed": lambda tensor: tensor.t_(),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("side", [2, 512])
@pytest.mark.parametrize("is_bare", [True, False])
def test_a_transfer_follows_a_tensor_whose_memory_has_moved(warm, move, side, is_bare):
    a, b = warm
    source, target = torch.zeros(side, side), torch.zeros(side, side)
    wrap = (lambda tensor: tensor) if is_bare else (lambda tensor: {"w": tensor})
    send, receive = a.send_init(wrap(source)), b.recv_init(wrap(target))
    carry(send, receive)
    for moved in source, target:
        kept = MOVES[move](moved)
        source.copy_(torch.rand(side, side))
        version = target._version
        carry(send, receive)
        assert target.equal(source) and target._version > version
        del kept


def shrink_storage(tensor):
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(tensor.nbytes - 4)


CHANGES = {
    "resized": lambda tensor: tensor.resize_(5),
    "reshaped": lambda tensor: tensor.unsqueeze_(0),
    "retyped": lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shrunk": shrink_storage,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_transfer_refuses_a_tensor_that_has_changed(warm, change):
    a, b = warm
    for conn, prepare in (a, a.send_init), (b, b.recv_init):
        transfer = prepare({"w": (tensor := torch.zeros(64))})
        CHANGES[change](tensor)
        with pytest.raises(ValueError, match=r'\["w"\] has changed since'):
            transfer.start()
        assert not conn.pending()
    assert not b.poll()


def test_a_transfer_notices_that_tied_weights_have_parted(warm):
    a, b = warm
    source, target = torch.zeros(100), torch.zeros(100)
    sources, targets = [source, source.detach()], [target, target.detach()]
    send, receive = a.send_init(sources), b.recv_init(targets)
    tied = carry(send, receive).nbytes
    sources[0].data = torch.ones(100)
    with pytest.raises(pinwire.MismatchError):
        carry(send, receive)
    targets[1].data = torch.full((100,), 2.0)
    assert carry(send, receive).nbytes == tied + 400
    assert targets[0].equal(torch.ones(100)) and targets[1].equal(torch.zeros(100))


def test_a_transfer_sends_the_values_of_a_lazy_conjugate(warm):
    a, b = warm
    values = torch.tensor([1 + 2j, 3 + 4j])
    lazy, made_lazy = values.conj(), values.detach()
    send = a.send_init([lazy, made_lazy])
    made_lazy.data = values.conj()
    values *= 2
    send.run(PATIENCE)
    assert [one.tolist() for one in b.recv(timeout=PATIENCE)] == [[2 - 4j, 6 - 8j]] * 2


def test_a_tensor_in_a_pickled_value_is_fixed_though_it_is_also_outside(wire):
    a, b = wire.pair(allow_pickle=True)
    tensor = torch.zeros(2)
    with pytest.warns(UserWarning, match="as they are now"):
        send = a.send_init([tensor, SimpleNamespace(tensor=tensor)])
    tensor += 1
    send.run(PATIENCE)
    live, fixed = b.recv(timeout=PATIENCE)
    assert live.tolist() == [1, 1] and fixed.tensor.tolist() == [0, 0]


@pytest.mark.parametrize("is_bare", [True, False])
def test_a_tensor_that_refers_to_its_transfer_is_collected(warm, is_bare):
    a, b = warm
    wrap = (lambda tensor: tensor) if is_bare else (lambda tensor: [tensor])
    source, target = torch.ones(2), torch.zeros(2)
    source.transfer, target.transfer = a.send_init(wrap(source)), b.recv_init(wrap(target))
    carry(source.transfer, target.transfer)
    held = weakref.ref(source), weakref.ref(target)
    del source, target
    gc.collect()
    assert [one() for one in held] == [None, None]


def test_a_target_that_is_freed_before_the_wait_is_not_written_to(warm):
    a, b = warm
    source, targets = torch.ones(1 << 20), [torch.zeros(1 << 20), torch.zeros(1 << 20)]
    request = b.irecv_into(targets)
    a.send([source, source], timeout=PATIENCE)  # the second is filled only by the wait
    assert eventually(request._finished)
    targets[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="moved or freed"):
        request.wait(PATIENCE)


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_a_functional_tensor_with_an_offset_is_refused(warm, size):
    def send(tensor):
        with pytest.raises(TypeError, match="without memory of its own"):
            warm[0].isend((tensor + 1)[4:])
        return tensor

    torch.func.functionalize(send)(torch.zeros(size))


def test_a_registered_tensor_class_leaves_the_fast_path(wire):
    def check():
        a, b = wire.pair()
        parameter = torch.nn.Parameter(torch.ones(2))
        a.send(parameter)
        b.recv(timeout=PATIENCE)
        pinwire.register(torch.nn.Parameter, lambda one: one.data, torch.nn.Parameter)
        a.send(parameter)
        assert type(b.recv(timeout=PATIENCE)) is torch.nn.Parameter

    wire.fork(check).finish()


UNKNOWN_LAYOUT = """
import pinwire, torch
torch.Tensor._cdata = 0  # as if the C++ tensor lay elsewhere in the Python object
a, b = pinwire.pair()
values = torch.arange(12.0).reshape(3, 4)
for tensor in values, values, values.t(), values[1:], torch._neg_view(values):
    target = torch.zeros(tensor.shape)
    a.send(tensor)
    b.recv_into(target)
    assert target.equal(tensor)
assert a._source().fast_path_count == 0
"""


def test_tensors_still_move_where_pytorch_cannot_be_read_in_c():
    subprocess.run([sys.executable, "-c", UNKNOWN_LAYOUT], check=True, timeout=100)


def test_a_tensor_is_inspected_without_the_call_that_gives_up_the_gil(warm, monkeypatch):
    a, b = warm
    monkeypatch.setattr(torch.Tensor, "is_neg", None)
    a.send({"w": torch._neg_view(torch.ones(2)), "b": torch.ones(2)})
    assert [one.tolist() for one in b.recv(timeout=PATIENCE).values()] == [[-1, -1], [1, 1]]
