"""The weight sync, and gloo with buckets."""

import functools

from benchmarks.harness.checks import expect


@functools.cache
def _model(size):
    from examples import weight_sync

    return weight_sync.transformer(**getattr(weight_sync, size)).requires_grad_(False)


def _time(link, count, model, sync):
    """The trainer changes every weight before each sync, off the clock."""
    from examples.weight_sync import checksums

    link.barrier()
    sync()
    elapsed = 0
    for _ in range(count):
        if link.first:
            for parameter in model.parameters():
                parameter.add_(0.001)
        elapsed += link.timed(sync, 1)["elapsed"]
    ours = checksums(model)
    expect(link.exchange(ours) == ours)
    return {"seconds": elapsed / count, "elapsed": elapsed}


def sync_pinwire(link, count, size):
    model, conn = _model(size), link.conn
    prepare = conn.send_init if link.first else conn.recv_init
    return _time(link, count, model, prepare(model.state_dict(keep_vars=True)).run)


@functools.cache
def _buckets(size, limit):
    """Each is a flat tensor, its pieces, and the parameters that they stand for.

    A parameter of `limit` bytes or more is a bucket by itself, and is not copied.
    """
    import torch

    buckets, groups = [], [[]]
    for parameter in _model(size).parameters():
        if parameter.nbytes >= limit:
            buckets.append((parameter.data, [], []))
            continue
        if sum(one.nbytes for one in groups[-1]) + parameter.nbytes > limit:
            groups.append([])
        groups[-1].append(parameter.view(-1))
    for group in groups:
        flat = torch.cat(group)
        buckets.append((flat, flat.split([len(one) for one in group]), group))
    return buckets


def sync_gloo(link, count, size, limit):
    """All buckets are in flight at once, so packing and unpacking overlap the transfer."""
    import torch
    import torch.distributed as dist

    buckets, world = _buckets(size, limit), dist.group.WORLD

    def send():
        requests = []
        for tag, (flat, pieces, parameters) in enumerate(buckets):
            if pieces:
                torch._foreach_copy_(pieces, parameters)
            requests.append(world.send([flat], 1, tag))
        for request in requests:
            request.wait()

    def receive():
        requests = [world.recv([flat], 0, tag) for tag, (flat, _, _) in enumerate(buckets)]
        for request, (_, pieces, parameters) in zip(requests, buckets, strict=True):
            request.wait()
            if pieces:
                torch._foreach_copy_(parameters, pieces)

    return _time(link, count, _model(size), send if link.first else receive)
