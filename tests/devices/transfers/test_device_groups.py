"""Collectives take device arrays through the host."""

import numpy as np
import pytest
from support.gear import DEVICES, holds, need, put, where
from support.peers import PATIENCE, unique_address

import pinwire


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
