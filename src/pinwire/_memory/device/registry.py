"""Numbers the devices in use, which is how compiled code and peers refer to them."""

import struct
import threading
from typing import NamedTuple

from pinwire._devices.backend import Backend
from pinwire._devices.names import KINDS
from pinwire._memory.device import backends
from pinwire.errors import LimitError

MAX_DEVICES = 63  # a `Copier` has 64 slots, and slot 0 stands for the host
DEVICE_ID = struct.Struct("II16s")


class Accelerator(NamedTuple):
    backend: Backend
    number: int  # from 1; 0 stands for the host
    kind: int
    device_id: bytes
    identities: bytes  # the identities of all devices of this kind, concatenated


by_index: dict[int, Accelerator] = {}
_by_backend: dict[Backend, Accelerator] = {}
_guard = threading.RLock()


def register_backend(backend: Backend) -> Accelerator:
    if backend not in _by_backend:
        runtime = backends.runtime_for(backend.device.kind)
        identities = [runtime.identity(number) for number in range(runtime.count)]
        kind = KINDS.index(backend.device.kind)
        with _guard:
            if backend not in _by_backend:
                index = len(by_index) + 1
                if index > MAX_DEVICES:
                    raise LimitError(f"one process can use {MAX_DEVICES} devices in its messages")
                device_id = DEVICE_ID.pack(kind, index, identities[backend.device.number])
                by_index[index] = Accelerator(backend, index, kind, device_id, b"".join(identities))
                _by_backend[backend] = by_index[index]
    return _by_backend[backend]
