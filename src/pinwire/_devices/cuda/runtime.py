"""The CUDA driver as a whole: its devices, and which of them an address belongs to."""

import ctypes
from ctypes import byref, c_int, c_uint

from pinwire._devices.backend import Backend, Runtime
from pinwire._devices.cuda import driver as cu
from pinwire._devices.cuda.backend import CudaBackend, device_of
from pinwire._devices.cuda.engine import CudaLocator
from pinwire._devices.cuda.pins import Pins
from pinwire.errors import UnavailableError


class CudaRuntime(Runtime):
    """Creates no context until a device is opened, since a context costs device memory."""

    def __init__(self) -> None:
        self._driver = driver = cu.Driver()
        self._pins, self.locator = Pins(), CudaLocator()
        version = driver.fetch(c_int, "cuDriverGetVersion")
        self.version = f"{version // 1000}.{version % 1000 // 10}"
        self.count = driver.fetch(c_int, "cuDeviceGetCount")
        if not self.count:
            raise UnavailableError(f"{cu.SONAME} finds no device")

    def identity(self, number: int) -> bytes:
        uuid = ctypes.create_string_buffer(16)
        handle = self._driver.fetch(c_int, "cuDeviceGet", number)
        self._driver.call("cuDeviceGetUuid_v2", uuid, handle)
        return uuid.raw

    def device_of(self, address: int) -> int | None:
        return device_of(self._driver, address)

    def is_in_use(self, number: int) -> bool:
        handle, active = self._driver.fetch(c_int, "cuDeviceGet", number), c_int()
        self._driver.call("cuDevicePrimaryCtxGetState", handle, byref(c_uint()), byref(active))
        return bool(active.value)

    def open(self, number: int) -> Backend:
        return CudaBackend(self._driver, number, self._pins)


def load() -> Runtime:
    return CudaRuntime()
