"""Device arrays for transfer tests, on the doubles or, with TEST_DEVICES=hardware, on hardware.

Only forked children touch a device. Each begins with `switch_on`.
"""

import functools
import gc
import os
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import pinwire
from pinwire._devices import releasing
from pinwire.memory import open_domain
from support.doubles import SONAMES, Double
from support.peers import PATIENCE, Child
from support.stage import shared

ON_HARDWARE = os.environ.get("TEST_DEVICES") == "hardware"
DEVICES = ("cpu", "cuda:0", "rocm:0", "neuron:0")
GPUS = ("cuda:0", "rocm:0")
SMALL, LARGE = 1000, 300_000  # bytes, on either side of eager_limit
GAUGES = ("allocations", "pins", "mappings", "handles", "reservations", "streams", "events")
GUARD = 0xC3
doubles = {}

on_doubles = pytest.mark.skipif(ON_HARDWARE, reason="it steers or reads a double")
on_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="it needs a real GPU")


def switch_on(**switches):
    if not ON_HARDWARE:
        doubles.update({kind: Double(kind, **switches) for kind in SONAMES})
    else:
        with suppress(ImportError):
            __import__("torch")  # before pinwire looks for ROCm's runtime, which it bundles


def kind_of(device):
    return device.partition(":")[0]


def double(device):
    return doubles[kind_of(device)]


def holdings(device):
    gc.collect()
    releasing.settle()
    return {name: double(device).count(name) for name in GAUGES}


@contextmanager
def counting(*names, device="cuda"):
    """Gives a list that ends up with what the device's double has counted, or on hardware zeros."""
    before = [0 if ON_HARDWARE else double(device).count(name) for name in names]
    counts = [0] * len(names)
    yield counts
    if not ON_HARDWARE:
        counts[:] = [double(device).count(name) - n for name, n in zip(names, before, strict=True)]


@functools.cache
def is_present(device):
    answer = shared(1)

    def look():
        switch_on()
        with suppress(pinwire.UnavailableError):
            pinwire.empty(1, device=device)
            answer[0] = 1

    child = Child(look)
    try:
        child.finish()
    finally:
        child.dispose()
    return bool(answer[0])


def need(*devices):
    for device in devices if ON_HARDWARE else ():
        if not is_present(device):
            pytest.skip(f"this machine has no {device}")


def user_of(device, **keywords):
    """The application's own use of the vendor's library."""
    module = __import__(f"support.{kind_of(device)}_user", fromlist=["User"])
    return module.User(int(device.partition(":")[2]), **keywords)


def tensor(array, device):
    """A copy: a pinwire.Tensor, or on the host a private NumPy array."""
    if device == "cpu":
        return array.copy()
    made = pinwire.empty(array.shape, array.dtype, device=device)
    with open_domain(device, cache="no") as domain:
        domain.copy(made, array)
    return made


def torch_for(device):
    """Real PyTorch, if it can use the device."""
    if ON_HARDWARE and device != "cpu":
        import torch

        if torch.cuda.is_available() and kind_of(device) == (
            "rocm" if torch.version.hip else "cuda"
        ):
            return torch
    return None


def put(array, device):
    """Like `tensor`, but in PyTorch's own memory where it can use the device."""
    if torch := torch_for(device):
        return torch.from_numpy(array.copy()).to(f"cuda:{device.partition(':')[2]}")
    return tensor(array, device)


def get(array):
    if isinstance(array, np.ndarray):
        return array
    return array.numpy() if isinstance(array, pinwire.Tensor) else array.cpu().numpy()


def where(array):
    return pinwire.memory.query(array).device


def holds(array, expected):
    found = get(array)
    return found.dtype == expected.dtype and np.array_equal(found, expected)


def guarded(size, device, margin=4096):
    """A target of bytes, and a check that it holds some and that its neighbours are unchanged."""
    whole = put(np.full(size + 2 * margin, GUARD, np.uint8), device)
    edge = np.full(margin, GUARD, np.uint8)
    return whole[margin:-margin], lambda data: holds(whole, np.concatenate([edge, data, edge]))


def meet(conn):
    """A barrier, in a tag of its own."""
    pinwire.wait_all([conn.isend(None, tag=99), conn.irecv(99)], PATIENCE)


def ipc(conn, name):
    return conn.stats()["ipc_cache"][name]
