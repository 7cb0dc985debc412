"""Loads each device's back end on first use."""

import importlib
import threading

from pinwire._devices.backend import Backend, Runtime
from pinwire._devices.names import HOST, Device, parse_device
from pinwire._linux.fork import PerProcess
from pinwire._log import log
from pinwire._memory.host import allocation
from pinwire.errors import UnavailableError

runtimes: dict[str, Runtime] = {}
loaded: dict[Device, Backend] = {}
_guard = PerProcess(threading.RLock)


def runtime_for(kind: str) -> Runtime:
    with _guard.get():
        if kind not in runtimes:
            runtimes[kind] = importlib.import_module(f"pinwire._devices.{kind}.runtime").load()
            log.debug("loaded the %s runtime, version %s", kind, runtimes[kind].version)
        return runtimes[kind]


def backend_for(name: object) -> Backend:
    device = parse_device(name)
    if device not in loaded:
        with _guard.get():
            if device not in loaded:
                loaded[device] = _open(device)
                log.debug("loaded the back end for %s", device)
    loaded[device].check()
    return loaded[device]


def _open(device: Device) -> Backend:
    if device == HOST:
        from pinwire._devices.host import Host

        return Host(allocation.allocate, allocation.find)
    runtime = runtime_for(device.kind)
    if device.number >= runtime.count:
        raise UnavailableError(
            f"there is no {device}: this process sees {runtime.count} of that kind"
        )
    return runtime.open(device.number)
