"""A device's primary context, which is current only for the length of each call."""

import logging
from ctypes import byref, c_void_p
from typing import Any

from pinwire._devices.cuda.driver import Driver
from pinwire._devices.names import Device


class Context:
    """It is retained for good: the last release would destroy all memory on the device."""

    def __init__(self, driver: Driver, device: Device, handle: int) -> None:
        self.driver, self.device = driver, device
        self.address = driver.fetch(c_void_p, "cuDevicePrimaryCtxRetain", handle)

    def attempt(self, name: str, *arguments: object) -> int:
        self.driver.check()
        functions, refused = self.driver.functions, 0
        pop = functions["cuCtxPopCurrent_v2"]
        popped = byref(c_void_p())
        try:  # Ctrl-C strikes after a call has returned, so the push belongs inside
            if refused := functions["cuCtxPushCurrent_v2"](self.address):
                raise self.driver.error("cuCtxPushCurrent_v2", refused, self.device)
            code: int = functions[name](*arguments)
            return code
        finally:
            # Left current, our context would take the application's next calls.
            if not refused and pop(popped):
                pop(popped)

    def call(self, name: str, *arguments: object) -> None:
        if code := self.attempt(name, *arguments):
            raise self.driver.error(name, code, self.device)

    def fetch(self, kind: Any, name: str, *arguments: object) -> int:
        """For a call whose first parameter takes the result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def release(self, name: str, resource: int) -> None:
        """For finalisers. It never raises, and leaves a parent's resources alone."""
        if self.driver.inherited:
            return
        try:
            try:
                code = self.attempt(name, resource)
            except Exception:  # the context was refused, so the call itself has not been made
                code = self.attempt(name, resource)
            if code:
                raise self.driver.error(name, code, self.device)
        except Exception as error:
            logging.getLogger("pinwire").debug("could not release %#x: %s", resource, error)
