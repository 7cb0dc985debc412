"""The KV cache, and NIXL's. The first process is prefill."""

import numpy as np

from benchmarks.harness.checks import check, fill

LAYERS, BLOCK_BYTES = 32, 32 * 1024


def _rows(blocks):
    """Prefill's and decode's, which are the same in every layer."""
    random = np.random.default_rng(0)
    return random.permutation(blocks), random.permutation(blocks)


def _time(link, count, pools, read):
    rows, local_rows = _rows(len(pools[0]))
    if link.first:
        for layer, pool in enumerate(pools):
            fill(pool, layer)
    link.barrier()
    read()
    if not link.first:
        for pool in pools:
            pool.view(np.uint8).reshape(len(pool), -1)[:, 0] += 1  # spoils every block
    figures = link.timed(lambda: [read() for _ in range(count)], count)
    if not link.first:
        for layer, pool in enumerate(pools):
            check(pool[local_rows[np.argsort(rows)]], layer)
    return figures


def read_pinwire(link, count, blocks):
    from examples.kv_cache import make_pools

    pools, (rows, local_rows) = make_pools(blocks), _rows(blocks)
    with link.window(pools) as remote:
        return _time(link, count, pools, lambda: remote and remote.read(pools, rows, local_rows))


def read_nixl(link, count, blocks):
    """The layers share one allocation, and so one registration and one request."""
    starts = blocks * np.arange(LAYERS)
    rows, local_rows = (np.add.outer(starts, index).ravel() for index in _rows(blocks))
    with link.reader((LAYERS * blocks, BLOCK_BYTES), False, rows, local_rows) as (array, read):
        return _time(link, count, np.split(array, LAYERS), read)
