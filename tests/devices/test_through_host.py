"""PyTorch's tensors on devices that give out no memory, as Neuron's and XLA's are.

Both devices here are real PyTorch's. `lazy` is its own lazy-tensor back end, on whose core
PyTorch/XLA is built. `neuron` is a private-use back end under that name, written in Python.
"""

import numpy as np
import pytest
import torch
from support.peers import PATIENCE, unique_address

import pinwire

SIZES = [6, 300_000]


def start_lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def start_neuron():
    """Its tensors have no address, and support little but copies to and from the host."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("neuron")
    memory = {}

    def empty(size, *stride, dtype=None, **ignored):
        made = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
        storage = made.untyped_storage()
        memory[storage._cdata] = torch.zeros(size, dtype=made.dtype), storage
        return made

    def on_host(tensor):
        return tensor if tensor.is_cpu else memory[tensor.untyped_storage()._cdata][0]

    def copy(source, target, non_blocking=False):
        on_host(target).copy_(on_host(source))
        return target

    library = start_neuron.library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty, "PrivateUse1")
    library.impl("_copy_from", copy, "PrivateUse1")


def start(device):
    torch.set_num_threads(1)
    {"neuron": start_neuron, "lazy": start_lazy}[device]()


@pytest.fixture(params=["neuron", "lazy"])
def device(request):
    return request.param


@pytest.fixture
def paired(wire, device):
    """Runs `test(near, far)` in a child, since a back end cannot be removed again."""

    def paired(test):
        def run():
            start(device)
            near, far = pinwire.pair()
            with near, far:
                test(near, far)

        wire.fork(run).finish()

    return paired


def values(size, seed=0, dtype=torch.float32):
    return ((torch.arange(size) + seed) % 199).to(dtype).reshape(-1, 2)


def carry(near, far, obj, target=None, **keywords):
    request = near.isend(obj)
    if target is None:
        result = far.recv(timeout=PATIENCE)
    else:
        result = far.recv_into(target, timeout=PATIENCE, **keywords).value
    request.wait(PATIENCE)
    return result


@pytest.mark.parametrize("size", SIZES)
def test_a_tensor_is_sent_and_filled(paired, device, size):
    @paired
    def _(near, far):
        for dtype in torch.float32, torch.bfloat16, torch.int64:
            data = values(size, 1, dtype)
            source, target = data.to(device), torch.zeros_like(data).to(device)
            assert source.device.type == device
            arrived = carry(near, far, source)
            assert arrived.is_cpu and arrived.dtype == dtype and arrived.equal(data)
            assert carry(near, far, source, target) is target
            assert target.device.type == device and target.cpu().equal(data)
        request = far.irecv_into(target)
        near.send(np.ones(data.shape, np.int64))
        request.wait(PATIENCE)
        assert target.cpu().equal(torch.ones_like(data))


@pytest.mark.parametrize("size", SIZES)
def test_a_structure_with_parameters_and_a_tie(paired, device, size):
    def model(seed):
        weight = torch.nn.Parameter(values(size, seed).to(device))
        return {"in": weight, "out": weight, "host": values(4, seed), "step": seed}

    @paired
    def _(near, far):
        arrived = carry(near, far, model(1))
        assert arrived["in"] is arrived["out"] and arrived["in"].equal(values(size, 1))
        target = model(0)
        version = target["in"]._version
        arrived = carry(near, far, model(2), target)
        assert arrived["out"] is target["out"] and arrived["step"] == 2
        assert target["in"].detach().cpu().equal(values(size, 2))
        assert target["host"].equal(values(4, 2)) and target["in"]._version > version


def test_a_mismatch_leaves_the_target_and_a_partial_receive_leaves_its_rest(paired, device):
    @paired
    def _(near, far):
        old = values(10).flatten()
        target = old.to(device)
        with pytest.raises(pinwire.MismatchError):
            carry(near, far, values(4, 50), target)
        assert target.cpu().equal(old)
        carry(near, far, values(4, 70), target, partial=True)
        assert target.cpu().equal(torch.cat([values(4, 70).flatten(), old[4:]]))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one]], ids=["bare", "list"])
def test_each_start_of_a_transfer_moves_the_current_values(paired, device, size, wrap):
    @paired
    def _(near, far):
        source, target = values(size).to(device), values(size).to(device)
        sending, receiving = near.send_init(wrap(source)), far.recv_init(wrap(target))
        for seed in range(1, 4):
            source.copy_(values(size, seed))
            request = sending.start()
            receiving.run(timeout=PATIENCE)
            request.wait(PATIENCE)
            assert target.cpu().equal(values(size, seed))


@pytest.mark.parametrize("device", ["lazy"], indirect=True)
def test_pending_work_and_views_whose_strides_are_nominal(paired, device):
    @paired
    def _(near, far):
        data = values(4)
        doubled, zeros = data.to(device) * 2, torch.zeros(2, 2).to(device)
        sent = [doubled, doubled.t(), doubled[0], doubled[1], zeros[0], zeros[1]]
        arrived = carry(near, far, sent)
        assert all(one.equal(other.cpu()) for one, other in zip(arrived, sent, strict=True))
        assert arrived[0].equal(2 * data) and arrived[4] is not arrived[5]
        carry(near, far, [data[1], data[0]], [zeros[0], zeros[1]])
        assert zeros.cpu().equal(data.flip(0))


def test_a_window_is_refused_since_a_copy_would_go_stale(paired, device):
    @paired
    def _(near, far):
        with pytest.raises(pinwire.UnavailableError, match=rf"on {device}.*use tensor\.cpu\(\)"):
            near.expose(values(4).to(device))


@pytest.mark.parametrize("size", SIZES)
def test_collectives(wire, device, size):
    address = unique_address()

    def run(rank):
        start(device)
        with pinwire.group(address, rank, 2, timeout=PATIENCE) as group:
            total = values(size, 0) + values(size, 1)
            own, out = values(size, rank).to(device), torch.zeros_like(total).to(device)
            assert group.iallreduce(own, out=out).wait(PATIENCE) is out
            assert out.cpu().equal(total) and own.cpu().equal(values(size, rank))
            assert group.allgather(own)[1].equal(values(size, 1))
            group.allreduce({"own": own})
            assert own.cpu().equal(total)
            weight = torch.nn.Parameter(values(size, 5 + rank).to(device))
            group.broadcast_into(weight, root=1)
            assert weight.detach().cpu().equal(values(size, 6))

    for child in [wire.fork(run, rank) for rank in range(2)]:
        child.finish()
