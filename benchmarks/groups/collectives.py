"""The collectives of a group beside MPI's, and what forming and shrinking one takes."""

import dataclasses
import multiprocessing
import os
import signal
import time

import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.peers import PLAIN, Peer
from benchmarks.harness.rows import (
    APART,
    KIB,
    MIB,
    Entry,
    Group,
    Row,
    at_most,
    each,
    size_text,
    slug,
    up_to,
)

PINWIRE = Peer("pinwire", "collectives:Pinwire", ("pinwire",))
PINWIRE_SOCKET = Peer("pinwire", "collectives:PinwireSocket", ("pinwire",))
# Without these, MPI's scratch buffers are new pages at each call.
MALLOC = ("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
ANYWHERE = ((0, 1),)


def for_ranks(peer, ranks):
    program, _, _, *rest = peer.launcher
    if ranks > 2 and peer.environment == "openmpi":
        rest += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return dataclasses.replace(
        peer,
        link="collectives:Mpi",
        launcher=(program, "-n", str(ranks), *rest),
        variables=(*peer.variables, *MALLOC),
    )


def arrays_for(name, rank, size, nbytes):
    """Returns a source, a target, and what one call leaves in it. The larger has `nbytes`."""
    whole = (np.arange(nbytes // 4, dtype="i4") % 251).astype("f4")
    if name in ("barrier", "allreduce", "broadcast"):
        wanted = size * whole + sum(range(size)) if name == "allreduce" else whole
        return None, whole + rank * (name != "barrier"), wanted
    rows, ranks = whole.reshape(size, -1), np.arange(size, dtype="f4")[:, None]
    if name == "allgather":
        return rows[0] + rank, np.zeros_like(rows), rows[0] + ranks
    if name == "alltoall":
        return rows + rank, np.zeros_like(rows), rows[rank] + ranks
    return rows + rank, np.zeros_like(rows[0]), size * rows[rank] + ranks.sum()


def collective(link, count, name, nbytes):
    source, target, wanted = arrays_for(name, link.rank, link.size, nbytes)
    call, *arguments = link.bind(name, source, target)
    start = target.copy()

    def loop(count):
        if not arguments:
            for _ in range(count):
                call()
        elif len(arguments) == 1:
            (only,) = arguments
            for _ in range(count):
                call(only)
        else:
            first, second = arguments
            for _ in range(count):
                call(first, second)

    # Sums in place grow to infinity, which takes no longer. So one more call is the one checked.
    loop(min(count, 3))
    figures = link.timed(lambda: loop(count), count)
    target[...] = start
    loop(1)
    assert np.array_equal(target, wanted), f"{name} gave wrong values"
    return figures


def row(name, nbytes, limit, ranks=2, ours=PINWIRE, rivals=peers.MPIS, suffix=""):
    sized = name != "barrier"
    return Row(
        name + f"-{slug(nbytes)}" * sized + f"-{ranks}-ranks" * (ranks > 2) + suffix,
        name.capitalize() + f", {size_text(nbytes)}" * sized + f", {ranks} ranks" * (ranks > 2),
        Entry(ours, collective, name=name, nbytes=nbytes),
        at_most(limit),
        each([for_ranks(peer, ranks) for peer in rivals], collective, name=name, nbytes=nbytes),
        placement=APART if ranks == 2 else ANYWHERE * ranks,
        turns=4 if nbytes >= 16 * MIB else 1,
    )


def forked_ranks(size, work):
    """Returns what `work(group)` gives in each rank that survives, and the time of the start."""
    import pinwire

    context, address = multiprocessing.get_context("fork"), f"shm://bench-{os.urandom(8).hex()}"
    results, make_group = context.SimpleQueue(), pinwire.group

    def run(rank):
        with make_group(address, rank, size, timeout=60) as group:
            results.put(work(group))

    ranks, start = [context.Process(target=run, args=[r]) for r in range(size)], time.monotonic()
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
    return [results.get() for process in ranks if process.exitcode == 0], start


def join(link, count):
    def work(group):
        assert group.allreduce(np.ones(1))[0] == 64
        return time.monotonic()

    results, start = forked_ranks(64, work)
    assert len(results) == 64
    return {"seconds": max(results) - start}


def shrink(link, count):
    import pinwire

    def work(group):
        death = group.broadcast(time.monotonic() + 0.05)
        if group.rank == 0:
            time.sleep(max(death - time.monotonic(), 0))
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.barrier()
        except pinwire.PeerLostError:
            assert group.shrink().allreduce(np.ones(1))[0] == 4
            return time.monotonic() - death

    results, _ = forked_ranks(5, work)
    assert len(results) == 4
    return {"seconds": max(results)}


def shared_memory(link, count):
    def work(group):
        assert (group.allreduce(np.ones(64 * MIB, "f4")) == 4).all()
        files = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        ours = [path for path in files if os.path.exists(path) and "memfd:" in os.readlink(path)]
        used = sum(os.stat(path).st_blocks * 512 for path in ours)
        group.barrier()
        return used / group.size

    return {"bytes": max(forked_ranks(4, work)[0])}


def once(name, title, work, target, **more):
    return Row(
        name, title, Entry(PLAIN, work), target, placement=ANYWHERE, count=1, rounds=3, **more
    )


SUMS = {8: 0.4, 4 * KIB: 0.4, 64 * KIB: 0.6, MIB: 0.8, 16 * MIB: 0.7, 64 * MIB: 0.7}
OTHERS = "broadcast", "allgather", "reduce-scatter", "alltoall"
# MPICH's ranks never yield their cores, so with more ranks than cores a call takes milliseconds.
OPEN_MPIS = peers.OPEN_MPI, peers.OPEN_MPI_NO_CMA

GROUPS = [
    Group(
        "collectives",
        "Collectives of two ranks: the time of a call",
        [
            row("barrier", 8, 0.6),
            *(row("allreduce", nbytes, limit) for nbytes, limit in SUMS.items()),
            *(row(name, nbytes, 0.9) for name in OTHERS for nbytes in (4 * KIB, 16 * MIB)),
        ],
    ),
    *(
        Group(
            f"collectives-{ranks}",
            f"Collectives of {ranks} ranks on two cores",
            [
                row(name, nbytes, 1.0 if nbytes < MIB else 0.7, ranks, rivals=OPEN_MPIS)
                for name, nbytes in [
                    ("barrier", 8),
                    *(("allreduce", n) for n in (8, MIB, 16 * MIB)),
                ]
            ],
        )
        for ranks in (4, 8)
    ),
    Group(
        "collectives-socket",
        "Collectives of two ranks over loopback sockets",
        [row("allreduce", 16 * MIB, 1.0, 2, PINWIRE_SOCKET, [peers.OPEN_MPI_TCP], "-socket")],
    ),
    Group(
        "membership",
        "Forming and shrinking a group",
        [
            once("join-64", "64 forked ranks join", join, up_to(2, "2 s")),
            once("shrink-4", "Four survivors shrink, from the death", shrink, up_to(1, "1 s")),
            once(
                "group-memory",
                "Shared memory for a rank, after a sum of 256 MiB",
                shared_memory,
                up_to(4 * MIB, "4 MiB"),
                figure="bytes",
            ),
        ],
    ),
]
