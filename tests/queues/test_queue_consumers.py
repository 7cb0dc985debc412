"""Other libraries' values and programs, unchanged: PyTorch, pandas, Arrow, JAX and gymnasium."""

import multiprocessing

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from gymnasium.vector import async_vector_env
from support.peers import PATIENCE

import pinwire
import pinwire.multiprocessing as mp

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:Sparse")


def through(queue, value, **options):
    queue.put(value, **options)
    return queue.get()


def facts(tensor):
    layout = tensor.stride() if tensor.layout is torch.strided else tensor.layout
    values = tensor.detach().to_dense().tolist()
    return type(tensor), tensor.dtype, tensor.shape, layout, tensor.requires_grad, values


class Marked(torch.Tensor):
    pass


TENSORS = {
    "plain": lambda: torch.arange(40_000.0),
    "transposed": lambda: torch.arange(12).reshape(3, 4).t(),
    "column": lambda: torch.arange(40_000).reshape(200, 200)[:, 3],
    "expanded": lambda: torch.arange(3).expand(2, 3),
    "channels last": lambda: torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "scalar": lambda: torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": lambda: torch.empty(0, 3),
    "bool": lambda: torch.tensor([True, False]),
    "complex": lambda: torch.tensor([1 + 2j], dtype=torch.complex128),
    "leaf": lambda: torch.ones(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "subclass": lambda: torch.arange(3).as_subclass(Marked),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_is_copied_and_arrives_as_through_the_standard_queue(name):
    tensor, standard = TENSORS[name](), multiprocessing.SimpleQueue()
    got = through(mp.Queue(), tensor)
    assert facts(got) == facts(through(standard, TENSORS[name]()))
    assert tensor.is_sparse or not (tensor.is_shared() or got.is_shared())
    assert tensor.is_sparse or tensor.untyped_storage().resizable()


def test_tensors_that_share_memory_still_do():
    base = torch.zeros(10)
    whole, part, again = through(mp.Queue(), [base, base[5:], base])
    part += 1
    assert whole is again and whole.sum() == 5 and base.sum() == 0


def test_a_shared_tensor_stays_shared_and_a_non_leaf_is_refused():
    tensor = torch.zeros(3).share_memory_()
    through(mp.Queue(), tensor).add_(1)
    assert tensor.sum() == 3
    with pytest.raises(RuntimeError, match="non-leaf"):
        mp.Queue().put(torch.ones(1, requires_grad=True) * 2)


def test_a_tensor_over_a_shared_array_can_go_as_a_view_or_an_argument():
    tensor = torch.from_numpy(pinwire.empty(1000)).zero_()
    through(mp.Queue(), tensor).add_(1)
    through(mp.Queue(), {"batch": tensor}, copy=False)["batch"].add_(2)
    assert (tensor == 2).all()
    child = mp.get_context("spawn").Process(target=torch.nn.init.ones_, args=[tensor[:10]])
    child.start()
    child.join(PATIENCE)
    assert tensor.sum() == 2 * 990 + 10


def test_frames_tables_and_jax_arrays():
    frame = pd.DataFrame({"x": np.arange(50_000.0), "name": "a", "when": pd.Timestamp(0)})
    table, array = pa.table({"x": np.arange(50_000)}), jnp.arange(5)
    got = through(mp.Queue(), [frame, table, array])
    pd.testing.assert_frame_equal(got[0], frame)
    got[0].iloc[0, 0] = 1
    assert got[1].equals(table) and type(got[2]) is type(array) and (got[2] == array).all()


def test_pytorchs_own_data_loader_runs_on_a_context():
    def batches(**options):
        generator = torch.Generator().manual_seed(1)
        loader = torch.utils.data.DataLoader(dataset, 8, True, generator=generator, **options)
        return [[part.tolist() for part in batch] for _ in range(2) for batch in loader]

    dataset = torch.utils.data.TensorDataset(torch.arange(300.0).reshape(60, 5), torch.arange(60))
    assert batches(num_workers=2, multiprocessing_context=mp.get_context("fork")) == batches()


@pytest.mark.parametrize("shared_memory", [False, True])
def test_gymnasiums_workers_run_on_these_pipes(monkeypatch, wire, shared_memory):
    def compare():
        environments = gymnasium.vector.AsyncVectorEnv(makers, shared_memory)
        assert type(environments.parent_pipes[0]) is mp.connection.Connection
        assert play(environments) == play(gymnasium.vector.SyncVectorEnv(makers))

    def play(environments):
        steps = [environments.reset(seed=1)[0].tolist()]
        for step in range(50):
            steps.append([part.tolist() for part in environments.step([step % 2, 1])[:4]])
        environments.close()
        return steps

    makers = [lambda: gymnasium.make("CartPole-v1")] * 2
    monkeypatch.setattr(async_vector_env, "multiprocessing", mp)
    wire.fork(compare).finish()  # the standard `Array` keeps its heap for the life of a process


def test_an_empty_tensor_ignores_the_consumers_default_device():
    items = mp.Queue()
    items.put(torch.empty(0, 3))
    with torch.device("meta"):
        assert items.get().is_cpu
