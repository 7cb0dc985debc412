"""Posted collectives, structures, stand-ins, and the connections and subgroups of a group."""

import asyncio
import dataclasses
import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import jobs, leaks, namespaces
from support.peers import PATIENCE, Child, eventually, unique_address
from support.stage import Flag, hold_gil

import pinwire
from pinwire._api import wait


@pytest.mark.parametrize("layout", [2, "2 sockets", "aba"])
def test_a_collective_goes_on_while_its_owner_holds_the_gil(cleanup, layout):
    readable, writable = os.pipe()
    cleanup.callback(os.close, readable)
    cleanup.callback(os.close, writable)
    holding = Flag()

    def check(group):
        array = np.ones(1 << 20)
        if group.rank != 0:
            holding.wait()
        requests = [group.iallreduce(array), group.iallgather(np.full(100_000, group.rank))]
        if group.rank == 0:
            holding.set()
            hold_gil(readable)
            assert (array == group.size).all()
        _, gathered = pinwire.wait_all(requests, PATIENCE)
        assert [one[-1] for one in gathered] == list(range(group.size))
        if group.rank == 1:
            os.write(writable, b"x")

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [2, "2 sockets"])
def test_a_request_can_be_waited_for_in_every_way(cleanup, layout):
    timed_out = Flag()

    async def awaited(group):
        return await asyncio.gather(group.iallgather(group.rank), group.ibroadcast("text"))

    def check(group):
        if group.rank == 1:
            timed_out.wait()
        request = group.iallreduce(np.ones(3))
        assert isinstance(request, pinwire.Request) and not request.cancel()
        if group.rank == 0:
            with pytest.raises(TimeoutError) as caught:
                request.wait(0.05)
            assert type(caught.value) is TimeoutError
            assert not request.done() and pinwire.wait([request], 0) == []
            timed_out.set()
        assert pinwire.wait([request], PATIENCE) == [request]
        assert request.wait() is request.wait() and (request.wait() == 2).all()
        assert asyncio.run(awaited(group)) == [[0, 1], "text"]
        arrays = [np.full(50_000, turn) for turn in range(20)]
        for array in arrays:
            group.iallreduce(array)
        group.barrier()  # which comes after them
        assert [array[-1] for array in arrays] == list(range(0, 40, 2))

    jobs.run(cleanup, layout, check)


def test_a_blocking_call_sees_the_results_of_posted_ones_that_needed_a_copy(cleanup):
    def check(group):
        swapped = np.ones(5, ">f4")
        group.iallreduce(swapped)
        assert (group.allreduce(swapped) == 4).all()

    jobs.run(cleanup, 2, check)


def test_a_dropped_request_lets_go_of_its_arrays_by_itself(cleanup):
    def check(group):
        array = np.ones(10)
        reference = weakref.ref(array)
        group.iallreduce(array)
        del array
        assert eventually(lambda: reference() is None)
        group.barrier()

    jobs.run(cleanup, 2, check)


@pinwire.register
@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    bias: np.ndarray | None


@pytest.mark.parametrize("layout", [3, "2 sockets"])
def test_structures_are_matched_by_key_and_tied_arrays_count_once(cleanup, layout):
    def model(value, rank):
        tied = np.full(70_000, value, "f4")
        items = [
            ("in", tied),
            ("steps", np.array(value)),
            ("out", Layer(tied, None)),
            (3, tied[:9]),
        ]
        return dict(items[:: -1 if rank else 1])

    def check(group):
        total = group.size * (group.size + 1) // 2
        for found, wanted in [
            (group.allreduce(model(group.rank + 1, group.rank)), total),
            (group.iallreduce(model(group.rank + 1, 0), out=model(0, group.rank)).wait(), total),
            (group.broadcast_into(model(group.rank + 1, group.rank) | {"name": "x"}, root=1), 2),
        ]:
            assert (found["in"] == wanted).all() and found["steps"] == wanted
        target = np.zeros(4)
        pair = [target, target] if group.rank else [np.ones(4), np.zeros(4)]
        if group.rank == 0:
            group.broadcast_into(pair)
        else:
            with pytest.raises(ValueError, match="overlap"):
                group.broadcast_into(pair)

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("count", [3, 60_000])
def test_sources_may_overlap_targets(cleanup, count):
    def check(group):
        ramp = np.arange(3 * count + 1)
        array = ramp.copy()
        assert np.array_equal(group.allreduce(array[:-1], out=array[1:]), 3 * ramp[:-1])
        rows = np.full((3, count), group.rank)
        assert (group.alltoall_into(rows, rows).T == range(3)).all()
        rows[:] = group.rank
        assert (group.allgather_into(rows[group.rank], rows).T == range(3)).all()
        assert (group.reduce_scatter(rows, rows[0]) == 3 * group.rank).all()
        table = np.zeros(count, [("x", "f4"), ("kept", "i4"), ("y", "f4")])
        table["x"] = table["kept"] = group.rank + 1
        group.broadcast_into(table[["x", "y"]])
        assert (table["x"] == 1).all() and (table["kept"] == group.rank + 1).all()

    jobs.run(cleanup, 3, check)


@pytest.mark.parametrize("size", [2, 3])
def test_shared_arrays_are_read_in_place(cleanup, size):
    def check(group):
        ramp = np.arange(size * 300_001, dtype="i4")
        array, total = pinwire.empty(ramp.shape, "i4"), size * ramp + sum(range(size))
        array[:] = ramp + group.rank
        assert np.array_equal(group.allreduce(array, out=np.empty_like(ramp)), total)
        share = group.reduce_scatter(array, np.empty(300_001, "i4"))
        assert np.array_equal(share, total.reshape(size, -1)[group.rank])
        assert np.array_equal(group.allreduce(array), total)
        assert (group.allgather_into(array, np.empty((size, len(ramp)), "i4")) == total).all()
        stats = group.stats()
        assert (stats["bytes_mapped"], stats["bytes_buffered"]) == (4 * (size - 1) * ramp.nbytes, 0)
        mixed = array if group.rank else total.copy()
        assert np.array_equal(group.allreduce(mixed), size * total)

    jobs.run(cleanup, size, check)


@pytest.mark.parametrize("cma", ["auto", "off"])
def test_large_private_arrays_are_read_by_cma_where_they_can_be(cleanup, cma):
    def check(group):
        ramp = np.arange(3 << 19, dtype="i4").reshape(3, -1)
        for out in np.zeros_like(ramp), np.zeros(ramp.shape[::-1], "i4").T:
            group.alltoall_into(ramp + group.rank, out)
            assert np.array_equal(out, ramp[group.rank] + np.arange(3)[:, None])
            assert group.stats()["bytes_by_cma"] == (cma == "auto") * 2 * ramp[0].nbytes

    jobs.run(cleanup, 3, check, cma=cma)


def test_a_large_broadcast_to_one_reader_tries_both_ways(cleanup):
    def check(group):
        ramp = np.arange(1 << 19, dtype="i4")
        for turn in range(3):
            assert np.array_equal(group.broadcast_into(ramp + turn + group.rank), ramp + turn)
        assert group.stats()["bytes_by_cma" if group.rank else "bytes_buffered"] >= ramp.nbytes

    jobs.run(cleanup, 2, check)


def test_ranks_that_cannot_see_each_other_use_the_buffers(cleanup):
    address = unique_address()

    def check(rank):
        with pinwire.group(address, rank, 2, timeout=PATIENCE) as group:
            for array in pinwire.empty(1 << 20), np.empty(1 << 20, "f4"):
                array[:] = rank
                rows = group.allgather_into(array, np.empty((2, 1 << 20), "f4"))
                assert (rows.T == [0, 1]).all() and (group.allreduce(array) == 1).all()
            # Both ranks are pid 1, so each would find a nonce in shared memory in itself too.
            entry = os.pread(group._member.mesh.file.fd, 8, 4096 + 256 * rank + 152)
            for line in Path("/proc/self/maps").read_text().splitlines():
                start, end = (int(word, 16) for word in line.split()[0].split("-"))
                assert "memfd:" not in line or not start <= int.from_bytes(entry, "little") < end
            stats = group.stats()
            assert (stats["hosts"], stats["bytes_mapped"], stats["bytes_by_cma"]) == (1, 0, 0)

    children = [Child(namespaces.as_pid_one, check, rank) for rank in range(2)]
    for child in children:
        cleanup.callback(child.dispose)
    for child in children:
        child.finish()


@pytest.mark.parametrize("layout", [3, "aba"])
def test_connections_are_made_on_first_use_by_either_end(cleanup, layout):
    sent = Flag()

    def check(group):
        before = group.stats()["connections"]
        assert before == (layout == "aba" and group.rank < 2)  # only between the hosts' lowest
        group.barrier()
        if group.rank == 0:
            group.connection(2).send("before it was asked for", tag=0)
            sent.set()
        sent.wait()
        following, preceding = (group.connection((group.rank + step) % 3) for step in (1, 2))
        if group.rank == 2:
            assert following.recv(timeout=PATIENCE) == "before it was asked for"
        following.send(group.rank)
        assert group.allgather(group.rank) == [0, 1, 2]
        assert preceding.recv(timeout=PATIENCE) == (group.rank - 1) % 3
        assert following is group.connection((group.rank + 1) % 3)
        assert group.stats()["connections"] == before + 2
        is_local = layout == 3 or group.rank == 2
        assert following.transport == ("shm" if is_local else "socket")
        with pytest.raises(ValueError, match="another one"):
            group.connection(group.rank)
        group.close()
        assert following.closed

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [2, "2 sockets"])
def test_a_connection_to_a_dead_rank_says_so(cleanup, layout):
    def check(group):
        if group.rank == 1:
            jobs.die()
        with pytest.raises(pinwire.PeerLostError):
            group.barrier()
        with pytest.raises(pinwire.PeerLostError, match="rank 1"):
            group.connection(1)

    jobs.run(cleanup, layout, check, killed=[1])


@pytest.mark.parametrize("layout", [5, "ababc"])
def test_split_orders_by_key_and_outlives_its_parent(cleanup, layout):
    def check(world):
        color = [0, "odd", 0, "odd", None][world.rank]
        half = world.split(color, -world.rank)
        world.close()
        if color is None:
            assert half is None
            return
        with half, half.split(0) as again:
            wanted = [2, 0] if color == 0 else [3, 1]
            assert again.allgather(world.rank) == wanted
            assert (half.rank, half.size) == (wanted.index(world.rank), 2)

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("options", [{}, {"transport": "socket"}])
def test_closed_groups_leave_nothing_behind(cleanup, options):
    address = unique_address()

    def use(rank):
        with pinwire.group(address, rank, 2, timeout=PATIENCE, **options) as world:
            world.iallreduce(np.ones(100_000)).wait()
            world.connection(1 - rank).send(1)
            world.split(0).barrier()  # dropped, and not closed
            world.shrink().barrier()
        return world

    def check(rank):
        def holdings():
            wait.idle.clear()  # a bounded pool of epoll descriptors
            return leaks.descriptors() + leaks.mappings() + leaks.native_threads()

        gc.disable()
        use(rank)
        assert eventually(lambda: not any("pinwire-group" in name for name in holdings()), 5)
        before, kept = holdings(), use(rank)
        assert eventually(lambda: not holdings() - before, 5), (holdings() - before, kept)

    children = [Child(check, rank) for rank in range(2)]
    for child in children:
        cleanup.callback(child.dispose)
    for child in children:
        child.finish()


def test_the_memory_of_a_closed_subgroup_is_freed(cleanup):
    def check(world):
        for _ in range(20):
            world.split(0).close()
        world.barrier()
        used = os.fstat(world._member.mesh.file.fd).st_blocks * 512
        assert used < 3 * world.stats()["shared_bytes"] <= 3 * (4 << 20)

    jobs.run(cleanup, 2, check)


def test_a_forked_child_cannot_use_or_end_the_group(cleanup):
    def in_child(group, failed):
        with pytest.raises(pinwire.ClosedError, match="forked from"):
            group.barrier()
        with pytest.raises(pinwire.ClosedError, match="forked from"):
            failed.wait()
        group.close()

    def check(group):
        group.ibarrier().wait()
        other = group.split(0)
        failed = other.iallreduce(np.ones(1 + group.rank))
        pinwire.wait([failed])
        Child(in_child, group, failed).finish()
        assert group.allgather(group.rank) == [0, 1]

    jobs.run(cleanup, 2, check)
