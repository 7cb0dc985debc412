"""Forked ranks of `torch.distributed`. A layout is a number, or letters as in `jobs`."""

import ctypes
import os
import signal
import tempfile
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

import pinwire.torch
from support import hosts, jobs
from support.peers import PATIENCE, Child


def assert_same(got, wanted, layouts=True):
    """`torch.testing` would spend seconds on imports in every rank."""
    assert type(got) is type(wanted)
    if isinstance(got, torch.Tensor):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape) and torch.equal(got, wanted)
        assert not layouts or got.is_contiguous() == wanted.is_contiguous()
    elif isinstance(got, dict):
        assert_same(list(got.items()), list(wanted.items()), layouts)
    elif isinstance(got, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair, layouts)
    else:
        assert np.array_equal(got, wanted)


def settle():
    """A child dies with its parent. It has none of OpenMP's threads, and must not wait for them."""
    ctypes.CDLL(None).prctl(jobs._PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    torch.set_num_threads(1)


def in_child(cleanup, function):
    child = Child(lambda: (settle(), function()))
    cleanup.callback(child.dispose)
    child.finish(timeout=3 * PATIENCE)


def fork_ranks(cleanup, layout, function, killed=(), before=None):
    """Runs `function(rank, join)` in every rank, where `join()` initialises the process group.

    On one host the store is a file. On several it is a `TCPStore` of rank 0, which knows its own
    host only by a loopback address, as on Debian.
    """
    size, folder = jobs.size_of(layout), cleanup.enter_context(tempfile.TemporaryDirectory())
    assert pinwire.group  # so that each rank need not import it

    def run_rank(rank, network):
        settle()
        os.environ.pop("MASTER_ADDR", None)
        if network:
            hosts.enter(network[layout[rank]][0])
            master = "127.0.0.1" if layout[rank] == layout[0] else network[layout[0]][1]
            store = dist.TCPStore(master, 29500, size, rank == 0, wait_for_workers=False)
        else:
            store = dist.FileStore(f"{folder}/store", -1)

        def join(timeout=PATIENCE):
            limit = timedelta(seconds=timeout)
            dist.init_process_group(
                "pinwire", store=store, rank=rank, world_size=size, timeout=limit
            )

        function(rank, join)

    def supervise():
        if before is not None:
            before()
        network = isinstance(layout, str) and jobs._build_network(layout)
        for rank, child in enumerate([Child(run_rank, rank, network) for rank in range(size)]):
            child.finish(-signal.SIGKILL if rank in killed else 0, None)

    in_child(cleanup, supervise)


def run(cleanup, layout, *checks, **keywords):
    """Runs each `check(rank, size)` in turn in one process group."""

    def function(rank, join):
        join()
        for check in checks:
            check(rank, jobs.size_of(layout))
        dist.destroy_process_group()

    fork_ranks(cleanup, layout, function, **keywords)
