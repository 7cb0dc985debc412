"""The halo exchange, and mpi4py's.

The MPIs' environments cannot import the example, so the solver around the exchange is here.
"""

import functools
import statistics
import time
import zlib

import numpy as np

from benchmarks.harness.checks import expect

INNER = np.s_[1:-1, 1:-1, 1:-1]
UP, DOWN = 1, 2
# A tag, the plane that is sent with it, and the plane that it fills.
FACES = (UP, -2, 0), (DOWN, 1, -1)


def _initial(ranks, size):
    """The blocks of those ranks side by side, with ghost cells around them."""
    block = np.zeros((size + 2, size + 2, len(ranks) * size + 2))
    randoms = [np.random.default_rng(rank) for rank in ranks]
    for plane in block[INNER]:
        plane[:] = np.hstack([random.random((size, size)) for random in randoms])
    return block


def _diffuse(block):
    """Along the cut axis alone. It leaves the caches as a full stencil would, in less time."""
    for plane in block[1:-1, 1:-1]:
        plane[:, 1:-1] += 0.1 * (plane[:, :-2] + plane[:, 2:] - 2 * plane[:, 1:-1])


def _checksum(field):
    return [zlib.crc32(np.ascontiguousarray(plane)) for plane in field]


@functools.cache
def _expected(rank, size, steps):
    """From one process that holds the whole ring."""
    block = _initial([0, 1], size)
    for _ in range(steps):
        block[:, :, 0], block[:, :, -1] = block[:, :, -2], block[:, :, 1]
        _diffuse(block)
    return _checksum(block[INNER][:, :, rank * size : (rank + 1) * size])


def _solve(link, count, block, exchange):
    """The median exchange, after one that warms up. An echo first brings the two into step."""
    size, token, times = len(block) - 2, np.zeros(1), []
    for _ in range(1 + count):
        link.echo(token, 2, link.first)
        start = time.perf_counter()
        exchange()
        times.append(time.perf_counter() - start)
        _diffuse(block)
    expect(_checksum(block[INNER]) == _expected(link.rank, size, 1 + count))
    return {"seconds": statistics.median(times[1:])}


def halo_pinwire(link, count, size):
    from examples.heat_equation import exchange, halo_transfers

    block = _initial([link.rank], size)
    transfers = halo_transfers(link.conn, block)
    return _solve(link, count, block, lambda: exchange(transfers))


def halo_datatypes(link, count, size):
    """Persistent requests on subarray types."""
    from mpi4py import MPI

    block = _initial([link.rank], size)
    types, requests = [], []

    def face(plane):
        starts = 1, 1, plane % len(block)
        types.append(MPI.DOUBLE.Create_subarray(block.shape, (size, size, 1), starts).Commit())
        return [block, 1, types[-1]]

    requests += [link.comm.Recv_init(face(ghost), link.other, tag) for tag, _, ghost in FACES]
    requests += [link.comm.Send_init(face(edge), link.other, tag) for tag, edge, _ in FACES]

    def exchange():
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    figures = _solve(link, count, block, exchange)
    for handle in requests + types:
        handle.Free()
    return figures


def halo_packed(link, count, size):
    """Persistent requests on one contiguous buffer each way, which NumPy packs and unpacks."""
    from mpi4py import MPI

    block = _initial([link.rank], size)
    outgoing, incoming = np.zeros((2, 2, size, size))
    requests = [
        link.comm.Recv_init(incoming, link.other, UP),
        link.comm.Send_init(outgoing, link.other, UP),
    ]

    def exchange():
        for buffer, (_, edge, _) in zip(outgoing, FACES, strict=True):
            buffer[:] = block[1:-1, 1:-1, edge]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        for buffer, (_, _, ghost) in zip(incoming, FACES, strict=True):
            block[1:-1, 1:-1, ghost] = buffer

    figures = _solve(link, count, block, exchange)
    for request in requests:
        request.Free()
    return figures
