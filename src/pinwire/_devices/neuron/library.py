"""Loads libnrt, and makes the queries that work before it is initialised."""

import _ctypes
import ctypes
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from pinwire.errors import UnavailableError

SONAME = "libnrt.so.1"
REQUIRED = (
    "nrt_init",
    "nrt_tensor_allocate",
    "nrt_tensor_free",
    "nrt_tensor_get_va",
    "nrt_tensor_get_size",
    "nrt_tensor_allocate_slice",
    "nrt_tensor_read",
    "nrt_tensor_write",
    "nrt_tensor_copy",
)
OPTIONAL = (
    "nrt_tensor_read_batch",
    "nrt_tensor_write_batch",
    "nrt_memcpy_to_device",
    "nrt_get_dmabuf_fd",
    "nrt_get_dmabuf_fd_v2",
)
# One of these is required. The best comes first; "nc" is the older spelling.
COUNTERS = (
    "nrt_get_visible_vnc_count",
    "nrt_get_visible_nc_count",
    "nrt_get_total_vnc_count",
    "nrt_get_total_nc_count",
)

RESOURCE, FAIL_HOST_MEM_ALLOC, CLOSED = 4, 11, 14
# For libraries without nrt_get_status_as_str.
_STATUSES = {
    1: "NRT_FAILURE",
    2: "NRT_INVALID",
    3: "NRT_INVALID_HANDLE",
    RESOURCE: "NRT_RESOURCE",
    5: "NRT_TIMEOUT",
    6: "NRT_HW_ERROR",
    7: "NRT_QUEUE_FULL",
    9: "NRT_LOAD_NOT_ENOUGH_NC",
    FAIL_HOST_MEM_ALLOC: "NRT_FAIL_HOST_MEM_ALLOC",
    13: "NRT_UNINITIALIZED",
    CLOSED: "NRT_CLOSED",
}


class _Version(ctypes.Structure):
    _fields_ = (("numbers", c_uint64 * 4), ("detail", c_char * 128), ("git_hash", c_char * 64))


class Library:
    """The loaded library. Without a core, it is unloaded again and `UnavailableError` is raised."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(SONAME)
        except OSError as error:
            raise UnavailableError(f"cannot load the Neuron library {SONAME}: {error}") from None
        try:
            self.addresses = {name: self._address(name) for name in REQUIRED + OPTIONAL}
            if missing := [name for name in REQUIRED if not self.addresses[name]]:
                raise UnavailableError(f"{SONAME} lacks the symbol {', '.join(missing)}")
            self.count = self._count_cores()
            self.version = self._read_version()
        except UnavailableError:
            _ctypes.dlclose(self._library._handle)
            raise

    def describe(self, status: int) -> str:
        name = None
        if function := self._function("nrt_get_status_as_str", c_char_p, c_int):
            name = function(status)
        text = name.decode(errors="replace") if name else _STATUSES.get(status, "unknown status")
        return f"{text} ({status})"

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        try:
            return ctypes.CFUNCTYPE(result, *arguments)((name, self._library))
        except AttributeError:
            return None

    def _address(self, name: str) -> int:
        return ctypes.cast(self._function(name, None), c_void_p).value or 0

    def _count_cores(self) -> int:
        name = next(filter(self._address, COUNTERS), None)
        if name is None:
            raise UnavailableError(f"{SONAME} lacks the symbol {COUNTERS[0]}, and its older forms")
        count = c_uint32()
        if status := self._function(name, c_int, c_void_p)(byref(count)):
            raise UnavailableError(f"no Neuron device: {name} failed: {self.describe(status)}")
        if not count.value:
            raise UnavailableError(f"no Neuron device: {name} counts zero cores")
        return count.value

    def _read_version(self) -> str:
        version, function = _Version(), self._function("nrt_get_version", c_int, c_void_p, c_size_t)
        if function is None or function(byref(version), ctypes.sizeof(version)):
            return "unknown"
        return ".".join(map(str, version.numbers))
