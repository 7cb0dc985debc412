"""Device arrays in collectives, registered values and queues."""

import dataclasses

import numpy as np
import pytest
from support.gear import DEVICES, LARGE, SMALL, holds, need, put, tensor, where
from support.peers import PATIENCE, unique_address
from support.stage import pattern

import pinwire
import pinwire.multiprocessing as mp


@pytest.mark.parametrize("device", DEVICES[1:3])
def test_device_arrays_are_reduced_and_copied(start, device):
    need(device)
    address, ramp = unique_address(), np.arange(100_000, dtype="f4")

    def check(rank):
        with pinwire.group(address, rank, 2, timeout=PATIENCE) as group:
            array = put(ramp * (rank + 1), device)
            assert holds(group.allreduce({"a": array})["a"], 3 * ramp)
            out = put(np.zeros_like(ramp), device if rank else "cpu")
            assert holds(group.iallreduce(array, "avg", out=out).wait(), 3 * ramp)
            assert holds(group.broadcast_into(put(ramp + rank, device), root=1), ramp + 1)
            gathered = group.allgather({"a": put(ramp + rank, device)})[1]["a"]
            assert holds(gathered, ramp + 1) and where(gathered) == where(array)

    for child in [start(check, rank) for rank in range(2)]:
        child.finish()


@dataclasses.dataclass
class Batch:
    images: object
    step: int


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_registered_values_hold_device_arrays(duet, device, size):
    need(device)

    def sender(conn):
        pinwire.register(Batch)
        for step in range(2):
            conn.send(Batch(put(pattern(size, step), device), step))

    def receiver(conn):
        pinwire.register(Batch)
        batch = conn.recv(device=device)
        assert (type(batch), where(batch.images)) == (Batch, device)
        assert holds(batch.images, pattern(size))
        assert conn.recv_into(batch).value.step == 1
        assert holds(batch.images, pattern(size, 1))

    duet(sender, receiver)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_queue_takes_a_snapshot_of_a_tensor(start, device):
    need(device)
    queue = mp.get_context("fork").Queue()

    def producer():
        for size in (0, SMALL, LARGE):
            array = tensor(pattern(size), device)
            queue.put({"whole": array, "again": array, "view": array[::-2]})

    def consumer():
        for size in (0, SMALL, LARGE):
            item = queue.get(timeout=PATIENCE)
            assert item["again"] is item["whole"]
            assert holds(item["whole"], pattern(size)) and holds(item["view"], pattern(size)[::-2])
            assert getattr(item["view"], "device", "cpu") == device.replace("neuron:0", "cpu")

    start(producer).finish()
    start(consumer).finish()
    queue.close()
