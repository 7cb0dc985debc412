"""Waits for the user's streams, which HSA cannot see. HIP is used only if already loaded."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from pinwire._devices.polling import poll
from pinwire._devices.rocm.hsa import Hsa, address_of, bind
from pinwire._devices.rocm.libraries import loaded_library
from pinwire.errors import PinwireError, UnavailableError

# These are the vendor's constants, without the hip prefix.
ERROR_OUT_OF_MEMORY = 2
ERROR_NO_DEVICE = 100
ERROR_NOT_READY = 600
EVENT_DISABLE_TIMING = 2

REQUIRED: dict[str, tuple[Any, ...]] = {
    "hipGetErrorString": (c_char_p, c_int),
    "hipGetLastError": (c_int,),
    "hipGetDeviceCount": (c_int, c_void_p),
    "hipDeviceGetPCIBusId": (c_int, c_void_p, c_int, c_int),
    "hipGetDevice": (c_int, c_void_p),
    "hipSetDevice": (c_int, c_int),
    "hipDeviceSynchronize": (c_int,),
    "hipEventCreateWithFlags": (c_int, c_void_p, c_uint),
    "hipEventRecord": (c_int, c_void_p, c_void_p),
    "hipEventQuery": (c_int, c_void_p),
    "hipEventDestroy": (c_int, c_void_p),
}


class Hip:
    def __init__(self, path: str, hsa: Hsa, bus_ids: list[str]) -> None:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        self._functions = bind(library, REQUIRED)
        # The lookup also searches the libraries that HIP links to.
        own = getattr(library, "hsa_init", None)
        if own is not None and address_of(own) != hsa.addresses["hsa_init"]:
            raise UnavailableError(
                f"{path} uses another copy of the HSA runtime than the one that was loaded first; "
                "import the framework before pinwire first uses ROCm"
            )
        self._ordinals = match_devices([self._bus_id(n) for n in range(self._count())], bus_ids)

    def ordinal_of(self, bus_id: str) -> int | None:
        """Returns HIP's number for the GPU, or None. HIP_VISIBLE_DEVICES affects only HIP."""
        return self._ordinals.get(bus_id)

    def wait(self, ordinal: int, stream: int | None, timeout: float | None) -> None:
        with self._on(ordinal):
            if stream is None:
                self._call("hipDeviceSynchronize")
                return
            # An event ignores work that is queued later, and flushes the GPU's caches.
            event = c_void_p()
            self._call("hipEventCreateWithFlags", byref(event), EVENT_DISABLE_TIMING)
            try:
                self._call("hipEventRecord", event, stream)
                if not poll(lambda: self._has_ended(event), timeout):
                    raise TimeoutError(f"the HIP stream's work did not end within {timeout:g} s")
            finally:
                self._call("hipEventDestroy", event)

    def _has_ended(self, event: c_void_p) -> bool:
        status = self._functions["hipEventQuery"](event)
        if status == ERROR_NOT_READY:
            self._functions["hipGetLastError"]()  # clear it, or the user's next check would see it
            return False
        self._check("hipEventQuery", status)
        return True

    @contextmanager
    def _on(self, ordinal: int) -> Iterator[None]:
        before = c_int()
        self._call("hipGetDevice", byref(before))
        try:
            if before.value != ordinal:
                self._call("hipSetDevice", ordinal)
            yield
        finally:
            if before.value != ordinal:
                self._call("hipSetDevice", before)

    def _count(self) -> int:
        count = c_int()
        status = self._functions["hipGetDeviceCount"](byref(count))
        if status == ERROR_NO_DEVICE:
            return 0
        self._check("hipGetDeviceCount", status)
        return count.value

    def _bus_id(self, ordinal: int) -> str:
        text = ctypes.create_string_buffer(64)
        self._call("hipDeviceGetPCIBusId", text, len(text), ordinal)
        return text.value.decode().lower()

    def _call(self, name: str, *args: object) -> None:
        self._check(name, self._functions[name](*args))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = (self._functions["hipGetErrorString"](status) or b"").decode(errors="replace")
            self._functions["hipGetLastError"]()
            kind = MemoryError if status == ERROR_OUT_OF_MEMORY else PinwireError
            raise kind(f"{name} failed: {text} (status {status})")


def match_devices(of_hip: list[str], of_hsa: list[str]) -> dict[str, int]:
    """Maps HSA's PCI addresses to HIP's ordinals.

    It raises if a match is ambiguous, since a wrong guess would skip a stream's work.
    """
    ordinals: dict[str, int] = {}
    for ordinal, bus_id in enumerate(of_hip):
        found = [known for known in of_hsa if known == bus_id]
        # Some versions of HIP give 0 for the PCI function.
        found = found or [known for known in of_hsa if known[:-1] == bus_id[:-1]]
        if len(found) != 1 or found[0] in ordinals:
            raise UnavailableError(f"cannot tell which GPU is HIP's device {ordinal}, at {bus_id}")
        ordinals[found[0]] = ordinal
    return ordinals


def find_hip(hsa: Hsa, bus_ids: list[str]) -> Hip | None:
    path = loaded_library(b"libamdhip64")
    return None if path is None else Hip(os.fsdecode(path), hsa, bus_ids)
