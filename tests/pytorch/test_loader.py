"""The data loader, against PyTorch's own."""

import collections
import errno
import functools
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from support import namespaces, torch_jobs
from support.torch_jobs import assert_same
from torch.utils import data

from pinwire.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LARGE = 100_000  # float32 values, which make a batch that goes as a view
Pair = collections.namedtuple("Pair", "left right")


class Marked(torch.Tensor):
    pass


class Samples(data.Dataset):
    """Draws from every generator that a worker seeds."""

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {
            "large": torch.rand(2, LARGE // 2).T,
            "halves": torch.rand(2 * LARGE).bfloat16(),
            "marked": torch.rand(LARGE).as_subclass(Marked),
            "array": np.random.randint(0, 255, (4 * LARGE,), np.uint8),
            "mixed": torch.tensor(index, dtype=torch.float64 if index % 2 else torch.float32),
            "small": Pair(torch.rand(0, 3), [random.random(), index, f"sample {index}"]),
            "offset": getattr(self, "offset", -1),
        }


class Stream(data.IterableDataset):
    def __iter__(self):
        for index in range(3 + 4 * data.get_worker_info().id):
            yield torch.rand(LARGE), index


def set_offset(worker):
    data.get_worker_info().dataset.offset = 10 * worker


def own_collate(samples):
    batch = data.default_collate(samples)
    return batch["large"], batch["large"][1:, ::2], batch["large"] * 2, samples[0]["array"]


def isolated(test):
    """A loader sets a handler for SIGCHLD, and starts threads that never end."""

    @functools.wraps(test)
    def outside(cleanup, **arguments):
        torch_jobs.in_child(cleanup, lambda: test(cleanup, **arguments))

    return outside


CASES = {
    "shuffled": (Samples, {"batch_size": 3, "shuffle": True, "worker_init_fn": set_offset}),
    "persistent": (Samples, {"batch_size": 4, "drop_last": True, "persistent_workers": True}),
    "sampler": (Samples, {"sampler": data.WeightedRandomSampler([1, 2, 3], 4)}),
    "collate_fn": (Samples, {"batch_sampler": [[1, 2], [5, 3, 4]], "collate_fn": own_collate}),
    "unbatched": (Samples, {"batch_size": None, "sampler": [3, 1]}),
    "iterable": (Stream, {"batch_size": 2, "prefetch_factor": 1}),
    "no workers": (Samples, {"batch_size": 6, "shuffle": True, "num_workers": 0}),
}


@pytest.mark.parametrize("case", CASES)
@isolated
def test_the_batches_are_pytorchs(cleanup, case):
    def two_epochs(kind):
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(0)
        dataset, options = CASES[case]
        loader = kind(dataset(), **{"num_workers": 2} | options)
        return [list(loader), list(loader), torch.rand(1)]

    before = dict(data._utils.collate.default_collate_fn_map)
    assert_same(two_epochs(DataLoader), two_epochs(data.DataLoader))
    assert data._utils.collate.default_collate_fn_map == before


@isolated
def test_a_spawned_worker_gives_the_same_batches(cleanup):
    values = torch.rand(4, LARGE)
    loader = DataLoader(
        data.TensorDataset(values), 2, num_workers=1, multiprocessing_context="spawn"
    )
    batches = iter(loader)
    assert isinstance(batches._workers[0], multiprocessing.context.SpawnProcess)
    assert_same(list(batches), [[values[:2]], [values[2:]]])


@isolated
def test_memory_is_used_again_but_never_under_a_kept_batch(cleanup):
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, batch.data_ptr()

    samples = [torch.full([1], float(index)).expand(LARGE) for index in range(200)]
    kept, places = {}, set()
    for step, (batch, place) in enumerate(DataLoader(samples, num_workers=1, collate_fn=collate)):
        places.add(place)
        assert (batch == step).all()
        batch += 1  # it is the trainer's to change
        if step % 40 == 0:
            kept[step] = batch[0, 5:]
    assert len(places) < 20
    assert not multiprocessing.active_children()
    assert all((view == step + 1).all() for step, view in kept.items())


@isolated
def test_a_batch_is_not_copied_after_collation(cleanup):
    batches = []

    def collate(samples):
        batches.append(data.default_collate(samples))
        batches[0] += 1  # once the first has been sent, this shows only if it went as a view
        return batches[-1]

    first, _ = DataLoader([torch.zeros(LARGE)] * 2, num_workers=1, collate_fn=collate)
    assert (first == 2).all()


@isolated
def test_dev_shm_is_not_needed(cleanup):
    namespaces.private_dev_shm("4k")
    with open("/dev/shm/filler", "wb") as filler:
        filler.write(bytes(4096))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        multiprocessing.Event()
    assert len(list(DataLoader(Samples(), 3, num_workers=2))) == 4
    assert len(list(DataLoader(Samples(), 3, num_workers=2, collate_fn=own_collate))) == 4


class Faulty(data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.fault() if index == 3 else torch.full([LARGE], index)


@isolated
def test_an_error_is_raised_in_its_turn_and_the_epoch_goes_on(cleanup):
    for fault, collate, kind, text in [
        (lambda: {}["key"], None, KeyError, r"(?s)worker process 1.*__getitem__"),
        (lambda: torch.tensor([1]), None, RuntimeError, "stack expects each tensor to be equal"),
        (lambda: (x for x in ()), list, TypeError, "(?s)while sending a batch.*generator"),
    ]:
        batches = iter(DataLoader(Faulty(fault), 2, num_workers=2, collate_fn=collate))
        assert next(batches)[1][0] == 1
        with pytest.raises(kind, match=text):
            next(batches)
        assert [batch[1][0] for batch in batches] == [5]


@isolated
def test_a_slow_or_killed_worker_raises(cleanup):
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(DataLoader(Faulty(lambda: time.sleep(0.5)), num_workers=1, timeout=0.2))
    kept = []
    die = Faulty(lambda: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid.*(Killed|unexpectedly)"):
        for batch in DataLoader(die, num_workers=1):
            kept.append(batch)
    assert kept and all((batch == index).all() for index, batch in enumerate(kept))


@isolated
def test_the_pinning_thread_gets_the_batches(cleanup):
    """PyTorch pins only where it finds an accelerator, so the test stands in for one."""
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    torch.Tensor.pin_memory = lambda tensor, *args: -tensor
    values = torch.rand(6, LARGE)
    loader = DataLoader(values, 2, num_workers=2, pin_memory=True)
    assert_same(list(loader), list((-values).split(2)))
