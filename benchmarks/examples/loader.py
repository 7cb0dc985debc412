"""The data loader, and PyTorch's."""

import functools
import itertools
import time

import numpy as np

from benchmarks.harness.checks import expect

WORKERS, BATCH = 8, 48
WARM_UP = 4 * WORKERS  # batches: each worker's memory has been used and given back
PAGE = 1024  # float32 values


@functools.cache
def _dataset(side):
    return np.random.default_rng(0).random((2 * BATCH, 3, side, side), np.float32)


def _orders(count):
    """More than are timed, so that the queues are as full at the end as at the start."""
    random = np.random.default_rng(1)
    return [random.permutation(2 * BATCH)[:BATCH].tolist() for _ in range(count + 2 * WARM_UP)]


def _consume(batches, dataset, count, disturb):
    """Checks a value in every page on the clock, and one whole batch after it."""
    samples = dataset.reshape(len(dataset), -1)[:, ::PAGE].copy()

    def take(count):
        for images, indices in itertools.islice(batches, count):
            expect(np.array_equal(images.reshape(BATCH, -1)[:, ::PAGE], samples[indices]))

    take(WARM_UP)
    start = time.monotonic()
    take(count // 2)
    disturb()
    take(count - count // 2)
    elapsed = time.monotonic() - start
    images, indices = next(batches)
    expect(np.array_equal(images, dataset[indices]))
    return {"seconds": elapsed / count, "elapsed": elapsed}


def load_pinwire(link, count, side):
    from examples.data_loader import Loader

    loader = Loader(_dataset(side), BATCH, WORKERS)
    batches = ((batch["images"], batch["indices"]) for batch in loader.load(_orders(count)))
    figures = _consume(batches, _dataset(side), count, next(iter(loader.workers.values())).kill)
    for _ in batches:
        pass
    expect(len(loader.workers) == WORKERS - 1)
    loader.close()
    return figures


def load_torch(link, count, side, prefetch):
    """No worker is killed, since a DataLoader would raise."""
    import torch
    from torch.utils.data import DataLoader

    # The default collation stacks tensors straight into shared memory. It leaves strings alone,
    # where numbers would take a second shared tensor.
    samples = [(image, str(index)) for index, image in enumerate(torch.from_numpy(_dataset(side)))]
    loader = DataLoader(
        samples,
        batch_sampler=_orders(count),
        num_workers=WORKERS,
        prefetch_factor=prefetch,
        in_order=False,
        multiprocessing_context="fork",
    )
    batches = ((images.numpy(), list(map(int, names))) for images, names in loader)
    return _consume(batches, _dataset(side), count, lambda: None)
