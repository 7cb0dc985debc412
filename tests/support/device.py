"""An accelerator that lives in Python, for testing what lies above the back ends."""

import ctypes
import os
import weakref

import numpy as np

from pinwire._devices.backend import Allocation, Backend, Capabilities, Pin
from pinwire._devices.names import Device
from pinwire._memory.device import backends
from support.doubles import Double

FAR = 1 << 62  # added to its addresses, so that the CPU faults on them


class Accelerator(Backend):
    def __init__(self, device):
        self.device = device
        self.blocks = weakref.WeakValueDictionary()
        self.pins = []

    def capabilities(self):
        own, both = frozenset({self.device.kind}), frozenset({self.device.kind, "cpu"})
        return Capabilities(
            registers=both,
            allocates=own,
            accesses=both,
            detects=own,
            ipc=False,
            dmabuf=True,
            max_allocation=None,
            max_registration=None,
            registration_cost=0,
        )

    def allocate(self, nbytes):
        assert nbytes > 0
        block = np.full(nbytes, 0xEE, np.uint8)
        self.blocks[FAR + block.ctypes.data] = block
        return FAR + block.ctypes.data, block

    def find(self, address):
        for base, block in self.blocks.items():
            if base <= address < base + block.size:
                return Allocation(base, block.size)
        return None

    def copy(self, target, source, nbytes):
        assert 0 < nbytes <= abs(target - source)
        for address in (target, source):
            if address >= FAR:
                found = self.find(address)
                assert found and address + nbytes <= found.base + found.length
        ctypes.memmove(target % FAR, source % FAR, nbytes)

    def pin(self, address, length):
        self.pins.append(Pin(address, length, address + FAR // 2, None))
        return self.pins[-1]

    def unpin(self, pin):
        self.pins.remove(pin)

    def export_dmabuf(self, address, length):
        return os.memfd_create("dmabuf"), address - self.find(address).base


def install_accelerators(monkeypatch):
    for kind in ("cuda", "rocm"):
        for number in (0, 1):
            device = Device(kind, number)
            monkeypatch.setitem(backends.loaded, device, Accelerator(device))


def use_the_cuda_double():
    """In their place, for an isolated test whose strided copies need an engine."""
    for number in (0, 1):
        del backends.loaded[Device("cuda", number)]
    Double("cuda")
