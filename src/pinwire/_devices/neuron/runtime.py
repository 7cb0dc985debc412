"""The Neuron runtime. Loading it reserves no core: only the first allocation does."""

from pinwire._devices.backend import Backend, Runtime
from pinwire._devices.neuron.backend import Neuron
from pinwire._devices.neuron.driver import Driver
from pinwire._devices.neuron.library import Library


class NeuronRuntime(Runtime):
    def __init__(self) -> None:
        self._library = Library()
        self._driver = Driver(self._library.addresses)
        self.version, self.count = self._library.version, self._library.count

    def identity(self, number: int) -> bytes:
        return bytes(16)  # no two processes hold the same core

    def device_of(self, address: int) -> int | None:
        """Returns the address's core, but only for tensors that pinwire allocated."""
        found = self._driver.find(address)
        return None if found is None else found[0]

    def open(self, number: int) -> Backend:
        return Neuron(self._library, self._driver, number)


def load() -> Runtime:
    return NeuronRuntime()
