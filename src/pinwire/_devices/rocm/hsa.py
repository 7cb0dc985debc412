"""The HSA runtime's calls, constants and structures."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from pinwire._devices.rocm.libraries import loaded_library
from pinwire.errors import PinwireError, UnavailableError

SONAME = "libhsa-runtime64.so.1"

# These are the vendor's constants, without the HSA_ prefix.
STATUS_ERROR = 0x1000
STATUS_ERROR_INVALID_ARGUMENT = 0x1001
STATUS_ERROR_INVALID_ALLOCATION = 0x1003
STATUS_ERROR_OUT_OF_RESOURCES = 0x1008
SYSTEM_INFO_VERSION_MAJOR = 0
SYSTEM_INFO_VERSION_MINOR = 1
AMD_SYSTEM_INFO_DMABUF_SUPPORTED = 0x204
AGENT_INFO_DEVICE = 17
AMD_AGENT_INFO_BDFID = 0xA006
AMD_AGENT_INFO_DOMAIN = 0xA00F
AMD_AGENT_INFO_UUID = 0xA011
DEVICE_TYPE_CPU = 0
DEVICE_TYPE_GPU = 1
AMD_MEMORY_POOL_INFO_SEGMENT = 0
AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1
AMD_MEMORY_POOL_INFO_SIZE = 2
AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED = 5
AMD_SEGMENT_GLOBAL = 0
AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4
EXT_POINTER_TYPE_UNKNOWN = 0
EXT_POINTER_TYPE_LOCKED = 2
EXT_POINTER_TYPE_RESERVED_ADDR = 5
EXT_POINTER_TYPE_HSA_VMEM = 6


class PointerInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("type", c_int),
        ("agentBaseAddress", c_void_p),
        ("hostBaseAddress", c_void_p),
        ("sizeInBytes", c_size_t),
        ("userData", c_void_p),
        ("agentOwner", c_uint64),
        ("global_flags", c_uint32),
    )


# An agent, a pool or a signal is a struct of one uint64, which is passed like a plain uint64.
Handle = c_uint64
Visitor = ctypes.CFUNCTYPE(c_int, Handle, c_void_p)

# Each tuple holds the result type, and then the argument types.
REQUIRED: dict[str, tuple[Any, ...]] = {
    "hsa_init": (c_int,),
    "hsa_shut_down": (c_int,),
    "hsa_status_string": (c_int, c_int, POINTER(c_char_p)),
    "hsa_system_get_info": (c_int, c_int, c_void_p),
    "hsa_iterate_agents": (c_int, Visitor, c_void_p),
    "hsa_agent_get_info": (c_int, Handle, c_int, c_void_p),
    "hsa_amd_agent_iterate_memory_pools": (c_int, Handle, Visitor, c_void_p),
    "hsa_amd_memory_pool_get_info": (c_int, Handle, c_int, c_void_p),
    "hsa_amd_memory_pool_allocate": (c_int, Handle, c_size_t, c_uint32, c_void_p),
    "hsa_amd_memory_pool_free": (c_int, c_void_p),
    "hsa_amd_pointer_info": (c_int, c_void_p, POINTER(PointerInfo), c_void_p, c_void_p, c_void_p),
    "hsa_memory_copy": (c_int, c_void_p, c_void_p, c_size_t),
    "hsa_amd_memory_async_copy": (
        *(c_int, c_void_p, Handle, c_void_p, Handle, c_size_t),
        *(c_uint32, c_void_p, Handle),
    ),
    "hsa_amd_memory_async_copy_rect": (
        *(c_int, *[c_void_p] * 5, Handle, c_int),
        *(c_uint32, c_void_p, Handle),
    ),
    "hsa_amd_signal_create": (c_int, c_int64, c_uint32, c_void_p, c_uint64, c_void_p),
    "hsa_signal_destroy": (c_int, Handle),
    "hsa_signal_store_screlease": (None, Handle, c_int64),
    "hsa_signal_wait_scacquire": (c_int64, Handle, c_int, c_int64, c_uint64, c_int),
    "hsa_amd_memory_lock": (c_int, c_void_p, c_size_t, c_void_p, c_int, c_void_p),
    "hsa_amd_memory_unlock": (c_int, c_void_p),
    "hsa_amd_ipc_memory_create": (c_int, c_void_p, c_size_t, c_void_p),
    "hsa_amd_ipc_memory_attach": (c_int, c_void_p, c_size_t, c_uint32, c_void_p, c_void_p),
    "hsa_amd_ipc_memory_detach": (c_int, c_void_p),
    "hsa_amd_register_deallocation_callback": (c_int, c_void_p, c_void_p, c_void_p),
}
DMABUF: dict[str, tuple[Any, ...]] = {
    "hsa_amd_portable_export_dmabuf": (c_int, c_void_p, c_size_t, c_void_p, c_void_p),
    "hsa_amd_portable_close_dmabuf": (c_int, c_int),
}
# These two are optional, and are called only from compiled code.
BATCH_COPY, WAIT_ALL = "hsa_amd_memory_async_batch_copy", "hsa_amd_signal_wait_all"


def is_started() -> bool:
    """Returns whether anything in this process has started the runtime, without loading it."""
    if (path := loaded_library(b"libhsa-runtime64")) is None:
        return False
    library = ctypes.CDLL(os.fsdecode(path))
    return not library.hsa_system_get_info(SYSTEM_INFO_VERSION_MAJOR, byref(c_uint64()))


def bind(library: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    functions = {}
    for name, (result, *arguments) in signatures.items():
        try:
            functions[name] = library[name]
        except AttributeError:
            raise UnavailableError(f"{library._name} lacks the symbol {name}") from None
        functions[name].restype, functions[name].argtypes = result, arguments
    return functions


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Hsa:
    def __init__(self) -> None:
        # A framework may bring a copy of its own, and a second runtime would not know its memory.
        path = loaded_library(b"libhsa-runtime64")
        try:
            library = ctypes.CDLL(os.fsdecode(path or SONAME))
        except OSError as error:
            raise UnavailableError(f"cannot load ROCm's library {SONAME}: {error}") from None
        self.has_dmabuf = all(hasattr(library, name) for name in DMABUF)
        self.functions = bind(library, REQUIRED | DMABUF if self.has_dmabuf else REQUIRED)
        self.addresses = {name: address_of(call) for name, call in self.functions.items()}
        for name in BATCH_COPY, WAIT_ALL:
            if hasattr(library, name):
                self.addresses[name] = address_of(library[name])

    def call(self, name: str, *args: object) -> None:
        if status := self.functions[name](*args):
            raise self.error(name, status)

    def get(self, name: str, kind: Callable[[], Any], *args: object) -> Any:
        """Makes a call whose last argument receives the result, and returns that result."""
        answer = kind()
        self.call(name, *args, byref(answer))
        return answer.value

    def collect(self, name: str, *args: object) -> list[int]:
        """Makes a call that iterates over agents or pools, and returns their handles."""
        handles: list[int] = []

        def visit(handle: int, data: object) -> int:
            handles.append(handle)
            return 0

        self.call(name, *args, Visitor(visit), None)
        return handles

    def describe(self, status: int) -> str:
        if status < 0:
            return f"the copy's signal reported an error ({status})"
        text = c_char_p()
        if self.functions["hsa_status_string"](status, byref(text)) or not text.value:
            return f"status {status:#x}"
        return f"{text.value.decode(errors='replace').strip()} (status {status:#x})"

    def error(self, call: str, status: int, where: str = "") -> Exception:
        kind = MemoryError if status == STATUS_ERROR_OUT_OF_RESOURCES else PinwireError
        return kind(f"{call} failed{where}: {self.describe(status)}")
