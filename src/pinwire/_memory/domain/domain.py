"""Allocates, copies and registers memory for one device."""

import dataclasses
import functools
import itertools
import mmap
import weakref
from contextlib import ExitStack, suppress
from typing import Self, cast, final

import numpy as np

from pinwire import _options
from pinwire._devices.backend import Backend, Capabilities, Pin
from pinwire._log import log
from pinwire._memory.device import strided
from pinwire._memory.device.backends import backend_for
from pinwire._memory.device.tensor import Tensor, tensor_of
from pinwire._memory.domain import operands, rkey
from pinwire._memory.domain.region import Region
from pinwire._memory.domain.rkey import KEY_SIZE, Key
from pinwire._memory.rcache import monitor
from pinwire._memory.rcache.cache import STATS, RegistrationCache
from pinwire._memory.rcache.keys import Span
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import ClosedError, UnavailableError

_numbers = itertools.count()
# All domains share the limit on pinned memory, so one that runs out flushes every domain's cache.
_domains: "weakref.WeakValueDictionary[int, Domain]" = weakref.WeakValueDictionary()


@final
class Domain:
    """Allocates, copies and registers memory for one device. Any thread may use it.

    Closing it, or dropping it and its regions, unpins everything that it pinned.
    """

    def __init__(self, backend: Backend, cached: bool) -> None:
        self._backend, self._device = backend, backend.device
        self._kinds = backend.capabilities()
        self._regions: dict[int, weakref.ref[Region]] = {}
        self._pins: dict[int, Pin] = {}  # those made without a cache
        self._misses = 0
        self._closed = False
        self._cache: RegistrationCache | None = None
        if cached:
            self._cache = RegistrationCache(
                lambda key: backend.pin(key.address, key.length),
                backend.unpin,
                max_entries=1024 if backend.may_keep_idle_pins else 0,
            )
        _domains[next(_numbers)] = self

    @property
    def caps(self) -> Capabilities:
        """What this domain's device can do."""
        return dataclasses.replace(self._backend.capabilities(), key_size=KEY_SIZE)

    def allocate(self, nbytes: int | str) -> Tensor:
        """Allocates uninitialised bytes, which stay valid as long as anything refers to them."""
        self._check_open()
        try:
            size = _options.SIZE.parse(nbytes)
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            if isinstance(nbytes, int | np.integer) and nbytes > 1:
                raise MemoryError(f"cannot allocate {nbytes} bytes on {self._device}") from None
            raise type(error)(f"nbytes must be {_options.SIZE.good}; got {nbytes!r}") from None
        return tensor_of(strided.allocate(self._backend, (size,), np.dtype(np.uint8)))

    def copy(self, dst: object, src: object) -> None:
        """Copies between arrays of the same dtype and shape, in any layouts. They may overlap."""
        self._check_open()
        target = operands.operand(dst, "dst", in_place=True)
        source = operands.operand(src, "src", in_place=False)
        for side in (target, source):
            self._check_kind(side.array.backend, self._kinds.accesses, "access")
        operands.copy(dst, target, source)

    def register(self, array: object) -> Region:
        """Makes the array's memory reachable by the device, from its lowest byte to its highest."""
        self._check_open()
        self._backend.check()
        found = operands.operand(array, "what is registered", in_place=True).array
        self._check_kind(found.backend, self._kinds.registers, "register")
        low, high = found.bounds()
        number = next(_numbers)
        with ExitStack() as undo:
            # This callback runs last, so it keeps the memory and the domain alive until the unpin.
            undo.callback(self._forget, number, found)
            device_address = low
            if found.on_host and low < high:
                pin = self._pin_or_make_room(low, high, undo)
                device_address += pin.device_address - pin.address
            key = Key(low, device_address, high - low)
            region = Region(key, self._backend, found.backend, undo.pop_all())
        self._regions[number] = weakref.ref(region)
        if self._closed:  # another thread has closed the domain meanwhile
            region.close()
            self._check_open()
        return region

    def unpack_key(self, data: bytes | bytearray | memoryview) -> Key:
        """Validates and decodes the bytes from a region's `pack_key`."""
        self._check_open()
        return rkey.unpack(data, self._device)

    def stats(self) -> dict[str, int]:
        """The cache's counters, the open `regions`, and whether pins are `cached`."""
        if self._cache is not None:
            self._drop_stale(self._cache)
            counters = self._cache.stats()
        else:
            pins = list(self._pins.values())
            counters = dict.fromkeys(STATS, 0)
            counters.update(misses=self._misses, entries=len(pins))
            counters.update(bytes=sum(pin.length for pin in pins))
        return {**counters, "regions": len(self._regions), "cached": self._cache is not None}

    def close(self) -> None:
        """Closes the domain and its regions. Its tensors stay valid."""
        self._closed = True
        with ExitStack() as closing:  # so that one failure does not stop the rest
            if self._cache is not None:
                closing.callback(self._cache.close)
            for reference in list(self._regions.values()):
                if (region := reference()) is not None:
                    closing.callback(region.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}memory domain of {self._device}>"

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the memory domain of {self._device} is closed")

    def _check_kind(self, memory: Backend, kinds: frozenset[str], verb: str) -> None:
        if memory.device.kind not in kinds:
            raise UnavailableError(
                f"the domain of {self._device} cannot {verb} memory on {memory.device}"
            )

    def _forget(self, number: int, array: strided.Strided) -> None:
        self._regions.pop(number, None)

    def _drop_stale(self, cache: RegistrationCache) -> None:
        for entry in () if self._closed else cache.entries():
            if self._backend.is_stale(entry.handle):
                cache.invalidate(Span(entry.address, entry.length))

    def _pin_or_make_room(self, low: int, high: int, undo: ExitStack) -> Pin:
        with suppress(MemoryError):
            return self._pin(low, high, undo)
        for reference in _domains.valuerefs():
            if (domain := reference()) is not None and domain._cache is not None:
                domain._cache.flush()
        return self._pin(low, high, undo)

    def _pin(self, low: int, high: int, undo: ExitStack) -> Pin:
        if self._cache is not None:
            lease = self._cache.acquire(Span(low, high - low))
            if self._backend.is_stale(lease.handle):
                with lease:
                    self._cache.invalidate(Span(lease.address, lease.length))
                lease = self._cache.acquire(Span(low, high - low))
            return cast(Pin, undo.enter_context(lease).handle)
        low, high = low - low % mmap.PAGESIZE, high + -high % mmap.PAGESIZE
        self._misses += 1
        pin = self._backend.pin(low, high - low)
        undo.callback(self._backend.unpin, pin)
        self._pins[id(pin)] = pin
        undo.callback(self._pins.pop, id(pin))
        return pin


def open_domain(device: object = "cpu", *, cache: bool | str | None = None) -> Domain:
    """Opens a memory domain for a device.

    `cache` is "yes", "no" or "try", and says whether to cache registrations. It defaults to
    `PINWIRE_CACHE`, or else to "try".
    """
    wanted = _options.resolve({"cache": cache}).cache
    backend = backend_for(device)
    obstacle = None if wanted == "no" else monitor.obstacle()
    if obstacle is not None:
        if wanted == "yes":
            raise UnavailableError(f"cache is yes, but no cache can be kept safely: {obstacle}")
        _warn_once(obstacle)
    return Domain(backend, cached=wanted != "no" and obstacle is None)


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("registrations will not be cached: %s", obstacle)
