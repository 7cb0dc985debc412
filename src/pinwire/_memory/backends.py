"""Loads each device's back end on first use."""

import logging
from collections.abc import Callable

from pinwire._devices.backend import Backend
from pinwire._devices.names import Device, parse_device
from pinwire._memory import shared
from pinwire.errors import UnavailableError


def _load_host(number: int) -> Backend:
    from pinwire._devices.host import Host

    return Host(shared.allocate, shared.find)


LOADERS: dict[str, Callable[[int], Backend]] = {"cpu": _load_host}
loaded: dict[Device, Backend] = {}


def backend_for(name: object) -> Backend:
    device = parse_device(name)
    if device not in loaded:
        if device.kind not in LOADERS:
            raise UnavailableError(
                f"pinwire has no back end for {device}, only for {', '.join(LOADERS)}"
            )
        # Of two threads that load it at once, both use the first one's.
        loaded.setdefault(device, LOADERS[device.kind](device.number))
        logging.getLogger("pinwire").debug("loaded the back end for %s", device)
    return loaded[device]
