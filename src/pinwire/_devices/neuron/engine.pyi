from typing import final

from pinwire._devices.backend import Backend
from pinwire._devices.engine import Engine
from pinwire._devices.neuron.driver import Driver

@final
class NeuronEngine(Engine):
    def __init__(self, backend: Backend, driver: Driver) -> None: ...
