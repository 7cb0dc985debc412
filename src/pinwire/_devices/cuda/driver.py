"""The binding of libcuda. Constants have their names from cuda.h."""

import ctypes
import os
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from pinwire._devices.cuda import calls
from pinwire._linux.fork import current_generation
from pinwire.errors import PinwireError, UnavailableError

SONAME = "libcuda.so.1"

CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_NO_DEVICE = 100
CUDA_ERROR_OPERATING_SYSTEM = 304
CUDA_ERROR_NOT_FOUND = 500
CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712
CUDA_ERROR_NOT_PERMITTED = 800
CUDA_ERROR_NOT_SUPPORTED = 801

CU_DEVICE_ATTRIBUTE_MAX_PITCH = 11
CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41
CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99
CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED = 113
CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED = 125

CU_POINTER_ATTRIBUTE_CONTEXT = 1
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_BUFFER_ID = 7
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14

CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_DEVICE = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_MEMHOSTREGISTER_READ_ONLY = 8
CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_IPC_HANDLE_SIZE = 64


class IpcHandle(Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * CU_IPC_HANDLE_SIZE),)


_int, _u64, _size, _handle = map(POINTER, (c_int, c_uint64, c_size_t, c_void_p))

# The _v2 suffixes matter: the same name without one is an older call with other types.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_int,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_int,),
    "cuDeviceGet": (_int, c_int),
    "cuDeviceGetAttribute": (_int, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDeviceTotalMem_v2": (_size, c_int),
    "cuDevicePrimaryCtxRetain": (_handle, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), _int),
    "cuThreadExchangeStreamCaptureMode": (_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_handle,),
    "cuCtxSynchronize": (),
    "cuCtxRecordEvent": (c_void_p, c_void_p),
    "cuMemGetInfo_v2": (_size, _size),
    "cuMemAlloc_v2": (_u64, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemGetAddressRange_v2": (_u64, _size, c_uint64),
    "cuPointerGetAttributes": (c_uint, _int, _handle, c_uint64),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemHostGetDevicePointer_v2": (_u64, c_void_p, c_uint),
    "cuMemHostAlloc": (_handle, c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpy2DAsync_v2": (c_void_p, c_void_p),
    "cuStreamCreate": (_handle, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamIsCapturing": (c_void_p, _int),
    "cuStreamQuery": (c_void_p,),
    "cuStreamGetCtx": (c_void_p, _handle),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuEventCreate": (_handle, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventDestroy_v2": (c_void_p,),
    "cuModuleLoadData": (_handle, c_void_p),
    "cuModuleGetFunction": (_handle, c_void_p, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _handle, _handle),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (_u64, IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuMemRetainAllocationHandle": (_u64, c_void_p),
    "cuMemRelease": (c_uint64,),
    "cuMemExportToShareableHandle": (c_void_p, c_uint64, c_int, c_uint64),
    "cuMemImportFromShareableHandle": (_u64, c_void_p, c_int),
    "cuMemAddressReserve": (_u64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemAddressFree": (c_uint64, c_size_t),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemSetAccess": (c_uint64, c_size_t, c_void_p, c_size_t),
    "cuMemGetHandleForAddressRange": (c_void_p, c_uint64, c_size_t, c_int, c_uint64),
}
_OPTIONAL = {"cuMemGetHandleForAddressRange", "cuCtxRecordEvent"}  # from CUDA 11.7 and 12.5
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had started CUDA; "
    "use the spawn or forkserver start method"
)


def is_started() -> bool:
    """Returns whether anything in this process has started the driver, without loading it."""
    try:
        library = ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        return False
    return not library.cuDeviceGetCount(byref(c_int()))


class Driver:
    """The initialised library. It is never unloaded, since the application may use it too."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(SONAME)
        except OSError as error:
            raise UnavailableError(f"cannot load {SONAME}, NVIDIA's driver: {error}") from None
        self.functions: dict[str, Any] = {}
        for name, arguments in SIGNATURES.items():
            if (function := getattr(library, name, None)) is not None:
                function.argtypes = arguments
                self.functions[name] = function
            elif name not in _OPTIONAL:
                raise UnavailableError(
                    f"{SONAME} lacks the symbol {name}; pinwire needs CUDA 11.4 or later"
                )
        self._generation = current_generation()
        if code := self.attempt("cuInit", 0):
            reasons = {
                CUDA_ERROR_NO_DEVICE: f"{SONAME} finds no device",
                CUDA_ERROR_NOT_INITIALIZED: _FORKED,
            }
            reason = reasons.get(code, f"{SONAME} cannot start")
            raise UnavailableError(f"{reason} (cuInit: {self._text(code)})")
        calls.bind(
            {name: ctypes.cast(one, c_void_p).value or 0 for name, one in self.functions.items()}
        )

    @property
    def inherited(self) -> bool:
        return self._generation != current_generation()

    def check(self) -> None:
        if self.inherited:
            raise UnavailableError(_FORKED)

    def attempt(self, name: str, *arguments: object) -> int:
        self.check()
        code: int = self.functions[name](*arguments)
        return code

    def call(self, name: str, *arguments: object) -> None:
        if code := self.attempt(name, *arguments):
            raise self.error(name, code)

    def fetch(self, kind: Any, name: str, *arguments: object) -> int:
        """Makes a call whose first parameter receives the result, and returns that result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def describe(self, address: int, *attributes: int) -> list[int]:
        """Returns attributes of a pointer, and needs no context. Unknown memory has the type 0."""
        count = len(attributes)
        values = (c_uint64 * count)()  # the attributes differ in width, so each gets 8 zeroed bytes
        first = ctypes.addressof(values)
        slots = (c_void_p * count)(*range(first, first + 8 * count, 8))
        self.call("cuPointerGetAttributes", count, (c_int * count)(*attributes), slots, address)
        return list(values)

    def error(self, call: str, code: int, device: object = None) -> Exception:
        if self.inherited:
            return UnavailableError(_FORKED)
        kind = MemoryError if code == CUDA_ERROR_OUT_OF_MEMORY else PinwireError
        return kind(f"{call} failed{f' on {device}' if device else ''}: {self._text(code)}")

    def _text(self, code: int) -> str:
        name, text = c_char_p(), c_char_p()
        self.functions["cuGetErrorName"](code, byref(name))
        self.functions["cuGetErrorString"](code, byref(text))
        if not (name.value and text.value):
            return f"status {code}"
        return f"{text.value.decode(errors='replace')} ({name.value.decode(errors='replace')})"
