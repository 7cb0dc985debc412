"""How a process group forms, fails and ends."""

import importlib.metadata
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import jobs, leaks, namespaces, torch_jobs
from support.peers import PATIENCE

import pinwire

SHORT = timedelta(seconds=0.2)


def test_importing_pinwire_does_not_import_pytorch():
    code = "import sys, pinwire; pinwire.group; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)


def test_one_host_needs_no_network_and_a_used_store_serves_again(cleanup):
    def function(rank, join):
        for lap in range(3):
            time.sleep(0.1 * (rank == lap))  # so that either rank finds the other's old keys
            join()
            work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
            future = work.get_future()
            dist.destroy_process_group()  # which finishes what is posted
            assert future.wait() == [tensor] and tensor.item() == 2
            threads = {thread.name for thread in threading.enumerate()} | {*leaks.native_threads()}
            assert not threads & {"pinwire-futures", "pinwire-group"}

    # Not even loopback is up in a new namespace.
    torch_jobs.fork_ranks(
        cleanup, 2, function, before=lambda: namespaces.unshare(namespaces.NETWORK)
    )


def test_a_rank_that_never_comes_is_named_and_spoils_no_later_attempt(cleanup):
    def function(rank, join):
        if rank == 0:
            with pytest.raises(
                pinwire.GroupTimeoutError, match=r"ranks \[1\] did not join"
            ) as info:
                join(0.1)
            assert info.value.ranks == (1,)
            dist.distributed_c10d._world.group_count = 0  # as in a restarted process
            os.write(writer, b"x")
            time.sleep(0.2)  # rank 1 answers the old invitation meanwhile
        else:
            os.read(reader, 1)
        join()
        dist.barrier()

    reader, writer = os.pipe()
    cleanup.callback(os.close, reader)
    cleanup.callback(os.close, writer)
    torch_jobs.fork_ranks(cleanup, 2, function)


@pytest.mark.parametrize("absent", [0, 2])
def test_every_rank_names_the_one_that_is_absent(cleanup, absent):
    def function(rank, join):
        if rank != absent:
            with pytest.raises(pinwire.GroupTimeoutError) as info:
                join(1.5)
            assert info.value.ranks == (absent,)

    torch_jobs.fork_ranks(cleanup, 3, function)


def test_the_entry_point_registers_the_back_end(monkeypatch):
    (entry,) = importlib.metadata.entry_points(group="torch.distributed.backends", name="pinwire")
    monkeypatch.delitem(dist.Backend._plugins, "PINWIRE")
    entry.load()()
    assert "PINWIRE" in dist.Backend._plugins
    assert dist.Backend.default_device_backend_map["cpu"] == "gloo"


@pytest.mark.parametrize(
    ("key", "error"), [("one", None), ("two", pinwire.AuthError), ("", ValueError)]
)
def test_the_environment_overrides_the_key(cleanup, key, error):
    def function(rank, join):
        os.environ["PINWIRE_AUTHKEY"] = key if rank else "one"
        if error is None:
            join()
            store = dist.group.WORLD.get_group_store()
            token = store.get("pinwire/invitation").decode()
            assert store.get(f"pinwire/{token}/address").endswith(b"null]")  # no key is stored
            dist.barrier()
        else:
            with pytest.raises(error if rank else pinwire.GroupTimeoutError):
                join(PATIENCE if rank else 1.5)

    torch_jobs.fork_ranks(cleanup, 2, function)


def test_disagreements_and_timeouts_name_the_ranks(cleanup):
    def check(rank, size):
        shapes, refusal, late, after = (dist.new_group() for _ in range(4))
        with pytest.raises(pinwire.MismatchError) as info:
            dist.all_reduce(torch.ones(4 if rank == 1 else 3), group=shapes)
        assert info.value.ranks == (1,) and isinstance(info.value, dist.DistBackendError)

        with pytest.raises(ValueError, match="one share" if rank == 2 else "rank 2"):
            dist.all_gather_single(torch.ones(4 if rank == 2 else 3), torch.ones(1), refusal)

        if rank == 0:
            with pytest.raises(pinwire.GroupTimeoutError) as info:
                dist.barrier(late, timeout=SHORT)
            assert info.value.ranks == (1, 2)
            outs = torch.zeros(2, 1)
            for out, source, text in (
                (outs[0], 1, "from rank 1 with tag 5"),
                (outs[1], None, "no rank"),
            ):
                with pytest.raises(RuntimeError, match=text):
                    dist.irecv(out, source, tag=5).wait(SHORT)
            work = dist.barrier(after, async_op=True)
            with pytest.raises(TimeoutError, match="a collective did not end"):
                work.wait(SHORT)
        dist.barrier()
        if rank == 0:
            work.wait()  # a timeout of `wait` has broken nothing
            dist.recv(out := torch.zeros(1), 1, tag=5)
            assert out.item() == 1 and not outs.any()  # the receives that timed out took nothing
        else:
            dist.barrier(after)
        if rank == 1:
            dist.send(torch.ones(1), 0, tag=5)

    torch_jobs.run(cleanup, 3, check)


@pytest.mark.parametrize("layout", [2, "ab"])
def test_a_death_raises_in_collectives_futures_and_receives(cleanup, layout):
    def check(rank, size):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            time.sleep(0.1)
            jobs.die()
        receives = [dist.irecv(torch.empty(1), source) for source in (1, None)]
        dist.send(torch.empty(1), 1)
        with pytest.raises(RuntimeError, match=r"PeerLostError: process group 0 .*rank 1"):
            dist.barrier(async_op=True).get_future().wait()
        for wait in dist.barrier, *[work.wait for work in receives]:
            with pytest.raises(pinwire.PeerLostError) as info:
                wait()
            assert info.value.ranks == (1,) and isinstance(info.value, RuntimeError)

    torch_jobs.run(cleanup, layout, check, killed=[1])


@pytest.mark.parametrize("layout", [3, "aab"])
def test_a_message_outlives_its_sender(cleanup, layout):
    def check(rank, size):
        if rank != 0:
            return dist.send(torch.tensor([rank]), 0)
        with pytest.raises(pinwire.PeerClosedError):
            dist.barrier()
        time.sleep(0.2)
        out = torch.tensor([0])
        assert {(dist.recv(out), out.item()) for _ in range(2)} == {(1, 1), (2, 2)}
        with pytest.raises(pinwire.PeerClosedError, match="no rank is left"):
            dist.recv(out)

    torch_jobs.run(cleanup, layout, check)
