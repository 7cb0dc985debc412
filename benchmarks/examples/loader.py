"""pinwire's data loader, and PyTorch's."""

import functools
import importlib
import itertools
import time

import numpy as np

from benchmarks.harness.checks import expect

BATCH = 48
WARM_UP = 32  # batches: each worker's memory has been used and given back
PAGE = 1024  # float32 values


@functools.cache
def _dataset(side):
    return np.random.default_rng(0).random((2 * BATCH, 3, side, side), np.float32)


def _orders(count):
    """More than are timed, so that the queues are as full at the end as at the start."""
    random = np.random.default_rng(1)
    return [random.permutation(2 * BATCH)[:BATCH].tolist() for _ in range(count + 2 * WARM_UP)]


def _consume(batches, dataset, count):
    """Checks a value in every page on the clock, and one whole batch after it."""
    samples = dataset.reshape(len(dataset), -1)[:, ::PAGE].copy()

    def take(count):
        for images, indices in itertools.islice(batches, count):
            expect(np.array_equal(images.reshape(BATCH, -1)[:, ::PAGE], samples[indices]))

    take(WARM_UP)
    start = time.monotonic()
    take(count)
    elapsed = time.monotonic() - start
    images, indices = next(batches)
    expect(np.array_equal(images, dataset[indices]))
    return {"seconds": elapsed / count, "elapsed": elapsed}


def load(link, count, module, side, workers, prefetch=2):
    """`module` is the one to import `DataLoader` from."""
    import torch

    # The default collation stacks tensors straight into shared memory. It leaves strings alone,
    # where numbers would cost PyTorch a second shared tensor.
    samples = [(image, str(index)) for index, image in enumerate(torch.from_numpy(_dataset(side)))]
    loader = importlib.import_module(module).DataLoader(
        samples,
        batch_sampler=_orders(count),
        num_workers=workers,
        prefetch_factor=prefetch,
        in_order=False,
        multiprocessing_context="fork",
    )
    batches = ((images.numpy(), list(map(int, names))) for images, names in loader)
    return _consume(batches, _dataset(side), count)


load_pinwire = functools.partial(load, module="pinwire.torch", workers=8)
load_torch = functools.partial(load, module="torch.utils.data", workers=8)
