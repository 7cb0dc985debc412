"""What Dask expects of a comm, on each transport."""

import asyncio
import os
import weakref
import zlib

import dask
import numpy as np
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.core import ConnectionPool
from distributed.protocol import Serialized, deserialize, to_serialize
from distributed.protocol.serialize import ToPickle
from support import fabric, leaks
from support.dask_comms import ANY_PORT, KEY, awaited, comm_pair, extra_info, soon
from support.stage import MIB, pattern, same

from pinwire.dask import _comm


@pytest.fixture(params=["no-key", "shm", "socket", "tls", "fabric"])
def transport(request, monkeypatch):
    if request.param == "no-key":
        return "shm"
    monkeypatch.setenv("PINWIRE_AUTHKEY", KEY)
    if request.param != "shm":
        monkeypatch.setenv("PINWIRE_TRANSPORT", request.param.replace("tls", "socket"))
    if request.param == "tls":
        monkeypatch.setenv("PINWIRE_ENCRYPT", "yes")
    if request.param == "fabric":
        monkeypatch.setenv("PINWIRE_PROVIDER", fabric.native())
    return request.param


async def carried(sender, receiver, value):
    await sender.write({"value": to_serialize(value)})
    return (await receiver.read())["value"]


@awaited
async def test_the_ends_know_their_transport_and_each_other(transport):
    async with comm_pair() as (near, far):
        assert near.extra_info == far.extra_info == extra_info(transport)
        assert (near.local_address, near.peer_address) == (far.peer_address, far.local_address)
        assert near.peer_address.startswith(f"{ANY_PORT}:") and near.same_host and far.same_host


@awaited
async def test_values_arrive_as_they_were_sent(transport):
    values = [b"", b"abc", bytearray(b"abc"), os.urandom(MIB), "text", {1: (2, None)}, {3.5}]
    matrix = np.arange(12.0).reshape(3, 4)
    arrays = [matrix, matrix.T, matrix[:, ::2], np.empty((0, 3)), np.array(["a", None], object)]
    arrays += [np.arange(5).astype("M8[s]"), np.broadcast_to(1.5, (4, 4)), np.array(7)]
    async with comm_pair() as (near, far):
        for value in values:
            arrived = await carried(near, far, value)
            assert (type(arrived), arrived) == (type(value), value)
        for array in arrays:
            np.testing.assert_array_equal(await carried(far, near, array), array, strict=True)
        await near.write([ToPickle({"step": step, "array": matrix + step}) for step in range(2000)])
        assert [one["array"][0, 0] for one in await far.read()] == list(range(2000))


@awaited
async def test_arrays_are_writable_aligned_and_independent(transport):
    twice = np.arange(100.0)
    sent = [np.ones(3, "u1"), twice, np.ones(5, "c16"), twice, np.ones(3 * MIB), np.ones(7, "u2")]
    async with comm_pair() as (near, far):
        await near.write([to_serialize(array) for array in sent])
        arrived = list(await far.read())
        assert all(map(np.array_equal, arrived, sent))
        assert all(array.flags.writeable and array.ctypes.data % 16 == 0 for array in arrived)
        assert not np.shares_memory(arrived[1], arrived[3])
        memory = weakref.ref(arrived.pop(4).base)
        await soon(lambda: memory() is None)  # while the comm and the other arrays live on


@awaited
async def test_a_buffer_above_dasks_shard_size_stays_one_frame():
    async with comm_pair(connecting={"deserialize": False}) as (near, far):
        arrived = await carried(far, near, pattern(65 * MIB))
    assert isinstance(arrived, Serialized) and len(arrived.frames) == 1
    assert same(deserialize(arrived.header, arrived.frames), pattern(65 * MIB))


@awaited
async def test_a_compressed_buffer_is_cut_into_shards():
    async with comm_pair(connecting={"deserialize": False}) as (near, far):
        near.handshake_options["compression"] = far.handshake_options["compression"] = "zlib"
        with dask.config.set({"distributed.comm.shard": "1MiB"}):
            held = await carried(far, near, np.ones(3 * MIB, "u1"))
        assert [len(zlib.decompress(frame)) for frame in held.frames] == [MIB] * 3
        assert await near.write({"value": held}) < MIB  # as a scheduler passes it on
        arrived = (await far.read())["value"]
    assert arrived.flags.writeable and same(arrived, np.ones(3 * MIB, "u1"))


@awaited
async def test_both_sides_write_before_either_reads(transport):
    sizes = [10, 4 * MIB, 100_000, 10, 60_000, MIB] * 3
    async with comm_pair() as ends:
        for end in ends:
            for seed, size in enumerate(sizes):
                assert size < await end.write(to_serialize(pattern(size, seed))) < size + 1000
        for end in ends:
            for seed, size in enumerate(sizes):
                assert same(await end.read(), pattern(size, seed))


@awaited
async def test_a_sent_array_is_let_go_without_another_call(transport):
    async with comm_pair() as (near, far):
        array = pattern(MIB).copy()
        sent = weakref.ref(array)
        await near.write(to_serialize(array))
        del array
        await far.read()
        await soon(lambda: sent() is None)


@awaited
async def test_close_delivers_what_was_written(transport):
    async with comm_pair() as (near, far):
        await near.write(to_serialize(pattern(4 * MIB)))
        await near.write("last")
        closing = asyncio.create_task(near.close())
        await asyncio.sleep(0.05)
        assert near.closed() and not far.closed()
        assert same(await far.read(), pattern(4 * MIB)) and await far.read() == "last"
        with pytest.raises(CommClosedError, match="the peer has closed"):
            await far.read()
        await closing


@awaited
async def test_close_gives_up_on_a_peer_that_never_reads(transport, monkeypatch):
    warnings = []
    monkeypatch.setattr(_comm.log, "warning", lambda *words: warnings.append(words))
    async with comm_pair() as (near, far):
        await near.write(to_serialize(pattern(4 * MIB)))
        with dask.config.set({"distributed.comm.timeouts.tcp": "50ms"}):
            await near.close()
        assert "1 of its sends" in str(warnings)
        await soon(far.closed)


@awaited
async def test_a_reply_arrives_though_its_comm_is_aborted_at_once(transport):
    async with comm_pair() as (near, far):
        await far.write("OK")
        far.abort()
        assert far.closed()
        await asyncio.sleep(0.02)
        assert not near.closed() and await near.read() == "OK"


@pytest.mark.parametrize("ending", ["close", "abort", "abort in a thread"])
@awaited
async def test_an_ending_fails_the_reads_and_writes_of_both_sides(transport, ending):
    async with comm_pair() as (near, far):
        reads = [asyncio.create_task(end.read()) for end in (near, far)]
        await asyncio.sleep(0)
        if ending == "close":
            await near.close()
        elif ending == "abort":
            near.abort()
        else:
            await asyncio.to_thread(near.abort)
        for call in *reads, near.read(), far.read(), near.write({}), far.write({}):
            with pytest.raises(CommClosedError):
                await call
        for end in near, far:
            assert end.closed() and "closed" in repr(end)
            await end.close()


@awaited
async def test_a_cancelled_read_ends_the_comm(transport):
    async with comm_pair() as (near, far):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(near.read(), 0.01)
        assert near.closed()
        await soon(far.closed)


def end_of_file():
    raise EOFError


class Truncated:
    def __reduce__(self):
        return end_of_file, ()


@awaited
async def test_only_a_truncated_message_ends_the_comm():
    async with comm_pair() as (near, far):
        with pytest.raises(TypeError):
            await near.write(to_serialize(number for number in ()), on_error="raise")
        assert await carried(near, far, 1) == 1
        with pytest.raises(CommClosedError, match="cut short"):
            await carried(near, far, Truncated())
        assert far.closed()


@awaited
async def test_a_pool_replaces_an_idle_comm_whose_peer_is_gone(transport):
    accepted = asyncio.Queue()
    async with listen(ANY_PORT, accepted.put) as listener, ConnectionPool() as pool:
        first = await pool.connect(listener.contact_address)
        pool.reuse(listener.contact_address, first)
        (await accepted.get()).abort()
        await soon(first.closed)
        second = await pool.connect(listener.contact_address)
        far = await accepted.get()
        assert second is not first and await carried(second, far, 1) == 1
        far.abort()


@awaited
async def test_many_comms_at_once_take_three_descriptors_each():
    accepted, count = [], 100
    async with listen(ANY_PORT, accepted.append) as listener:
        before = leaks.descriptors().total()
        comms = await asyncio.gather(*[connect(listener.contact_address) for _ in range(count)])
        await soon(lambda: len(accepted) == count)
        assert leaks.descriptors().total() - before <= 2 * count * 3 + 1
        for number, comm in enumerate(comms):
            await comm.write(number)
        assert sorted([await comm.read() for comm in accepted]) == list(range(count))
        await asyncio.gather(*[comm.close() for comm in comms + accepted])
