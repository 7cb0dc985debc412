"""The HIP library, which is used only if the application has loaded it."""

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from pinwire._devices.rocm import streams
from pinwire._devices.rocm.hsa import Hsa, address_of, bind
from pinwire._devices.rocm.libraries import loaded_library
from pinwire.errors import PinwireError, UnavailableError

# These are the vendor's constants, without the hip prefix.
ERROR_OUT_OF_MEMORY = 2
ERROR_NO_DEVICE = 100
STREAM_NON_BLOCKING = 1

_LOW_PRIORITY = 1

REQUIRED: dict[str, tuple[Any, ...]] = {
    "hipGetErrorString": (c_char_p, c_int),
    "hipGetLastError": (c_int,),
    "hipGetDeviceCount": (c_int, c_void_p),
    "hipDeviceGetPCIBusId": (c_int, c_void_p, c_int, c_int),
    "hipMalloc": (c_int, c_void_p, c_size_t),
    "hipMemGetInfo": (c_int, c_void_p, c_void_p),
    "hipStreamCreateWithPriority": (c_int, c_void_p, c_uint, c_int),
}


class Hip:
    """The methods that name no device act on the current one."""

    def __init__(self, path: str, hsa: Hsa, bus_ids: list[str]) -> None:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        self._functions = bind(library, dict.fromkeys(streams.CALLS, (c_int,)) | REQUIRED)
        # The lookup also searches the libraries that HIP links to.
        own = getattr(library, "hsa_init", None)
        if own is not None and address_of(own) != hsa.addresses["hsa_init"]:
            raise UnavailableError(
                f"{path} uses another copy of the HSA runtime than the one that was loaded first; "
                "import the framework before pinwire first uses ROCm"
            )
        streams.bind({name: address_of(call) for name, call in self._functions.items()})
        self._ordinals = match_devices([self._bus_id(n) for n in range(self._count())], bus_ids)

    def ordinal_of(self, bus_id: str) -> int | None:
        """Returns HIP's number for the GPU, or None. HIP_VISIBLE_DEVICES affects only HIP."""
        return self._ordinals.get(bus_id)

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self._call("hipMalloc", byref(address), nbytes)
        return address.value or 0

    def free_memory(self) -> int:
        free = c_size_t()
        self._call("hipMemGetInfo", byref(free), byref(c_size_t()))
        return free.value

    def new_stream(self) -> int:
        """Creates a stream that the user's work does not hold up.

        Streams of one priority share a few hardware queues, and frameworks do not use the lowest.
        """
        stream = c_void_p()
        self._call("hipStreamCreateWithPriority", byref(stream), STREAM_NON_BLOCKING, _LOW_PRIORITY)
        return stream.value or 0

    def error(self, call: str, status: int) -> Exception:
        text = (self._functions["hipGetErrorString"](status) or b"").decode(errors="replace")
        kind = MemoryError if status == ERROR_OUT_OF_MEMORY else PinwireError
        return kind(f"{call} failed: {text} (status {status})")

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
            self._functions["hipGetLastError"]()  # clear it, or the user's next check would see it
            raise self.error(name, status)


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
