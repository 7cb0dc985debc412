"""A device's primary context, which is current only for the length of each call."""

from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any, TypeVar

from pinwire._devices.cuda.driver import CU_STREAM_CAPTURE_MODE_RELAXED, Driver
from pinwire._devices.names import Device
from pinwire._log import log

T = TypeVar("T")
_EXCHANGE = "cuThreadExchangeStreamCaptureMode"


class Context:
    """The context is never released, since the last release destroys all memory on the device."""

    def __init__(self, driver: Driver, device: Device, handle: int) -> None:
        self.driver, self.device = driver, device
        self.address = driver.fetch(c_void_p, "cuDevicePrimaryCtxRetain", handle)

    def attempt(self, name: str, *arguments: object, context: int = 0) -> int:
        code: int = self.run(self.driver.functions[name], *arguments, context=context)
        return code

    def run(self, function: Callable[..., T], *arguments: object, context: int = 0) -> T:
        """Calls the function with this context current, or with `context` if that is given.

        `enter` in calls.py explains why the capture mode is changed.
        """
        self.driver.check()
        functions, mode = self.driver.functions, c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
        pop, exchange = functions["cuCtxPopCurrent_v2"], functions[_EXCHANGE]
        popped, refused, unchanged = byref(c_void_p()), 0, 0
        try:  # Ctrl-C is raised after a call has returned, so each call is inside its `try`
            if refused := functions["cuCtxPushCurrent_v2"](context or self.address):
                raise self.driver.error("cuCtxPushCurrent_v2", refused, self.device)
            other = byref(mode)
            try:
                if unchanged := exchange(other):
                    raise self.driver.error(_EXCHANGE, unchanged, self.device)
                return function(*arguments)
            finally:
                if not unchanged and exchange(other):
                    exchange(other)
        finally:
            # If our context stayed current, the application's next calls would run in it.
            if not refused and pop(popped):
                pop(popped)

    def call(self, name: str, *arguments: object) -> None:
        if code := self.attempt(name, *arguments):
            raise self.driver.error(name, code, self.device)

    def fetch(self, kind: Any, name: str, *arguments: object) -> int:
        """Makes a call whose first parameter receives the result, and returns that result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def release(self, name: str, resource: int) -> None:
        """Frees a resource from a finaliser. It never raises, and does nothing after a fork."""
        if self.driver.inherited:
            return
        try:
            try:
                code = self.attempt(name, resource)
            except Exception:  # entering the context failed, so the call itself was not made
                code = self.attempt(name, resource)
            if code:
                raise self.driver.error(name, code, self.device)
        except Exception as error:
            log.debug("could not release %#x: %s", resource, error)
