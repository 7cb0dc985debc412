"""PyTorch's tensors, views and models."""

import warnings
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from support.values import carry, exactly, fill
from torch import nn

import pinwire

torch.set_num_threads(1)  # other tests fork this process


@pytest.fixture
def ends(wire):
    return wire.pair()


def same(one, other):
    def bits(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)

    return (one.dtype, one.shape) == (other.dtype, other.shape) and bits(one).equal(bits(other))


def make_model(seed):
    torch.manual_seed(seed)
    layers = OrderedDict(
        embed=nn.Embedding(300, 64),
        norm=nn.BatchNorm1d(64),
        hidden=nn.Linear(64, 64),
        head=nn.Linear(64, 300, bias=False),
    )
    model = nn.Sequential(layers)
    model.head.weight = model.embed.weight
    model(torch.arange(50))  # moves the running statistics
    return model.eval()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(ends):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]:
        raw = torch.arange(64, dtype=torch.uint8) % (2 if dtype is torch.bool else 255)
        arrived = carry(ends, {"x": raw.view(dtype), "one": raw.view(dtype)[1]})
        assert (arrived["x"].dtype, arrived["one"].dtype, arrived["one"].shape) == (
            dtype,
            dtype,
            (),
        )
        assert arrived["x"].view(torch.uint8).equal(raw)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_bit_pattern_of_a_narrow_float(ends, name):
    size = getattr(torch, name).itemsize
    bits = np.arange(256**size, dtype=f"u{size}")
    array = bits.view(getattr(ml_dtypes, name))
    tensor = torch.from_numpy(bits).view(getattr(torch, name))
    assert exactly(carry(ends, array)) == exactly(array)
    assert same(carry(ends, tensor), tensor)
    assert same(fill(ends, array, torch.empty_like(tensor)).value, tensor)
    assert exactly(fill(ends, tensor, np.empty_like(array)).value) == exactly(array)


@pytest.mark.parametrize("target", [torch.zeros(4, dtype=torch.half), np.zeros(4, "f2")], ids=type)
def test_bfloat16_does_not_fill_float16(ends, target):
    sent = torch.ones(4, dtype=torch.bfloat16)
    with pytest.raises(pinwire.MismatchError, match=r"is float16 .*but bfloat16") as caught:
        fill(ends, sent, target)
    assert not target.any()
    assert same(caught.value.value, sent)


def test_any_view_arrives_with_the_values_that_it_shows(ends):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    waves = torch.complex(base, base + 1)
    views = [
        base.permute(3, 1, 0, 2),
        base[1, :, ::2, 1:],
        base.contiguous(memory_format=torch.channels_last),
        base[0, 0, 0].expand(3, 5),
        base.flatten().unfold(0, 4, 2),
        base[0, 0].diagonal(),
        base[1, 1, 1, 1],
        base[:, :0],
        base.bfloat16()[:, :0],
        base.bfloat16().mT,
        waves,
        waves.conj(),
        waves.imag,
        waves.conj().imag,
    ]
    for view, arrived in zip(views, carry(ends, views), strict=True):
        assert same(arrived, view)
        assert same(carry(ends, view), view)


def test_a_view_is_filled_and_its_gaps_are_not(ends):
    base, sent = torch.zeros(6, 6), torch.arange(1.0, 10).reshape(3, 3)
    fill(ends, sent, base[::2, 1::2].T)
    assert base[::2, 1::2].T.equal(sent)
    assert base.sum() == sent.sum()


def test_parameters_and_results_arrive_detached(ends):
    weight = nn.Parameter(torch.ones(3))
    for arrived, value in zip(carry(ends, [weight, weight * 2]), [1, 2], strict=True):
        assert (type(arrived), arrived.requires_grad) == (torch.Tensor, False)
        assert arrived.tolist() == [value] * 3


def test_autograd_notices_a_saved_tensor_that_was_overwritten(ends):
    weight = nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    fill(ends, {"w": torch.zeros(3)}, {"w": weight})
    assert (weight.tolist(), weight.requires_grad) == ([0, 0, 0], True)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_inference_tensor_is_filled(ends):
    with torch.inference_mode():
        target = torch.zeros(2)
    assert fill(ends, torch.ones(2), target).value.tolist() == [1, 1]


def test_a_source_outlives_its_tensor_being_pointed_elsewhere(ends):
    tensor = torch.arange(1_000_000)
    sending = ends[0].isend(tensor)
    tensor.data = torch.zeros(1_000_000, dtype=torch.int64)
    assert ends[1].recv().equal(torch.arange(1_000_000))
    sending.wait()


def with_storage(nbytes, start):
    tensor = torch.ones(100)[start:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(2).as_subclass(type("Units", (torch.Tensor,), {})), "Units"),
        (lambda: with_storage(0, 0), "freed"),
        (lambda: with_storage(399, 0), "shrunk"),
        (lambda: with_storage(399, 99), "shrunk"),
    ],
)
def test_a_tensor_that_is_not_plain_memory_is_refused(ends, make, words):
    with warnings.catch_warnings(action="ignore"):
        value = {"w": make()}
    with pytest.raises(TypeError, match=rf'cannot send obj\["w"\]: .*{words}'):
        ends[0].send(value)
    with pytest.raises(TypeError, match=rf'cannot receive into target\["w"\]: .*{words}'):
        ends[1].irecv_into(value)


def test_a_tensor_inside_vmap_is_refused(ends):
    with pytest.raises(TypeError, match="without memory of its own"):
        torch.vmap(ends[0].send)(torch.ones(2, 2))


@pytest.mark.parametrize("target", [torch.zeros(1).expand(2), torch.tensor([1j, 1j]).conj()])
def test_a_view_that_cannot_hold_any_values_is_no_target(ends, target):
    with pytest.raises(ValueError, match="cannot receive into target"):
        ends[1].irecv_into(target)


def test_dlpack_carries_dtypes_that_numpy_would_refuse(ends):
    class Producer:
        def __dlpack__(self, **keywords):
            return tensor.__dlpack__(**keywords)

    for name in "bfloat16", "float8_e4m3fn", "float8_e5m2":
        tensor = torch.tensor([9.0, 1.0, 2.0]).to(getattr(torch, name))[1:]
        assert exactly(carry(ends, Producer())) == exactly(
            np.array([1, 2], getattr(ml_dtypes, name))
        )


def test_a_model_gives_the_same_outputs_in_another_process(wire):
    tokens = torch.arange(0, 300, 7)

    def worker(conn):
        live, loaded = make_model(1), make_model(2)
        conn.send(live(tokens))
        conn.recv_into(live.state_dict())
        state = conn.recv()
        assert state._metadata == live.state_dict()._metadata
        assert state["head.weight"] is state["embed.weight"]
        loaded.load_state_dict(state)
        conn.send([live(tokens), loaded(tokens)])

    conn, child = wire.spawn(worker)
    model = make_model(0)
    assert not conn.recv().equal(model(tokens))
    conn.send(model.state_dict())
    conn.send(model.state_dict())
    assert [output.equal(model(tokens)) for output in conn.recv()] == [True, True]
    child.finish()


def test_a_whole_module_travels_by_pickle_with_its_weights_out_of_band(wire):
    ends, model, tokens = wire.pair(allow_pickle=True), make_model(0), torch.arange(9)
    arrived, weight, sparse = carry(ends, [model, model.embed.weight, torch.eye(2).to_sparse()])
    assert arrived(tokens).equal(model(tokens))
    assert type(arrived.head.weight) is nn.Parameter
    assert arrived.head.weight is arrived.embed.weight
    assert arrived.head.weight.data_ptr() == weight.data_ptr()
    assert sparse.to_dense().equal(torch.eye(2))


def test_19000_tensors_of_mixed_dtypes_fill_existing_parameters_in_one_call(ends):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    rows = [torch.arange(19_000 * 2).reshape(-1, 2).remainder(251).to(dtype) for dtype in dtypes]
    state = {f"p{number}": rows[number % 4][number] for number in range(19_000)}
    live = {name: nn.Parameter(torch.zeros_like(state[name])) for name in reversed(state)}
    addresses = [parameter.data_ptr() for parameter in live.values()]
    fill(ends, state, live)
    assert all(live[name].equal(tensor) for name, tensor in state.items())
    assert [parameter.data_ptr() for parameter in live.values()] == addresses
