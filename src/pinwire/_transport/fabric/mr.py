"""Registers the user's memory, through one cache for each device and access right.

The peer may read the memory of a send or of a window. No cached key allows it to write.
"""

import functools
import mmap

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._transport.fabric import library, ofi
from cython.cimports.pinwire._transport.fabric.domain import FabricDomain
from cython.cimports.pinwire._transport.mr_set import MrSet, Registered
from cython.cimports.pinwire._util.buffer import extend

from pinwire._log import log
from pinwire._memory.device import registry
from pinwire._memory.rcache import monitor
from pinwire._memory.rcache.cache import RegistrationCache
from pinwire._memory.rcache.keys import DmaBuf, Span
from pinwire._transport.fabric import pinned
from pinwire._transport.fabric.library import children_lose_registered_pages
from pinwire.errors import PinwireError, UnavailableError

INTERFACES = {
    "cpu": ofi.FI_HMEM_SYSTEM,
    "cuda": ofi.FI_HMEM_CUDA,
    "rocm": ofi.FI_HMEM_ROCR,
    "neuron": ofi.FI_HMEM_NEURON,
}
COUNTERS = ("hits", "misses", "merges", "evictions", "invalidations", "entries", "bytes")


@cython.final
@cython.cclass
class MrAttributes:
    """The arguments of `fi_mr_regattr`. Unless `for_peer`, the memory receives our own reads."""

    def __init__(self, key: object, for_peer: bint, kind: str, number: cython.int) -> None:
        request = address(self.request)
        if isinstance(key, DmaBuf):
            ofi.ask_for_dmabuf(request, key.fd, key.offset, key.length, key.base_address)
        else:
            ofi.ask_for_span(request, key.address, key.length)
        request.attr.access = ofi.FI_REMOTE_READ if for_peer else ofi.FI_READ
        ofi.name_device(request, INTERFACES[kind], number)

    @property
    def attr(self) -> int:
        """The address of the `fi_mr_attr`."""
        return cast(cython.size_t, address(self.request.attr))

    @property
    def flags(self) -> int:
        return self.request.flags


@cython.final
@cython.cclass
class FabricMr:
    """One registered memory region, which the registration cache holds as its handle."""


def register(domain: FabricDomain, for_peer: bint, backend: object, key: object) -> FabricMr:
    """`backend` is None for the host."""
    made: FabricMr = FabricMr.__new__(FabricMr)
    made.domain, made.entry.start, made.entry.end = domain, key.address, key.address + key.length
    kind, number = ("cpu", 0) if backend is None else (backend.device.kind, backend.device.number)
    if backend is not None and domain.choice.takes_dmabuf and backend.capabilities().dmabuf:
        fd, offset = backend.export_dmabuf(key.address, key.length)
        made.undo = functools.partial(backend.close_dmabuf, fd)
        key = DmaBuf(fd, offset, key.length, key.address - offset)
    request = MrAttributes(key, for_peer, kind, number)
    made.entry.origin = 0 if domain.by_address else made.entry.start
    listed: bint = for_peer and backend is None
    with cython.nogil:
        lock(address(domain.mutex))
        code = domain.register(address(request.request), address(made.region))
        if not code:
            made.entry.key = ofi.fi_mr_key(made.region)
            made.entry.descriptor = ofi.fi_mr_desc(made.region)
            added = extend(address(domain.for_peer), sizeof(Registered)) if listed else NULL
            if added != NULL:
                cast(pointer[Registered], added)[0] = made.entry
        unlock(address(domain.mutex))
    if code:
        if made.undo is not None:
            made.undo()
        raise library.error_of("fi_mr_regattr", code)
    if backend is None and domain.by_hardware:
        made.budget = pinned.budget.get()
        made.budget.nbytes += made.entry.end - made.entry.start
    return made


def deregister(made: FabricMr) -> None:
    domain = made.domain
    if domain.generation == fork.generation:
        with cython.nogil:
            lock(address(domain.mutex))
            domain.deregister(made.region)
            unlock(address(domain.mutex))
        if made.budget is not None:
            made.budget.nbytes -= made.entry.end - made.entry.start
        if made.undo is not None:
            made.undo()


def check_cache(cache: str) -> None:
    obstacle = monitor.obstacle() if cache == "yes" else None
    if obstacle is not None:
        raise UnavailableError(f"cache is yes, but no cache can be kept safely: {obstacle}")


@cython.final
@cython.cclass
class Registrar:
    def __init__(self, domain: FabricDomain, cache: str) -> None:
        # A child would crash on an array that was once sent, if its pages were left out.
        keeps: bint = cache != "no" and not (
            domain.by_hardware and children_lose_registered_pages()
        )
        self.domain, self.caches, self.most_idle = domain, {}, 1024 if keeps else 0

    def hold(self, pieces: pointer[Piece], count: cython.size_t, for_peer: bint) -> MrSet:
        """Returns None if the memory cannot be registered, or a key would expose gaps in it."""
        spans: list = []
        for index in range(count):
            piece: pointer[Piece] = pieces + index
            if not piece.nbytes:
                continue
            low: uint64_t = cast(uint64_t, piece.base)
            high: uint64_t = low + piece.run
            for axis in range(piece.ndim):
                reach: int64_t = (piece.axes[axis].length - 1) * piece.axes[axis].stride
                low, high = low + min(reach, 0), high + max(reach, 0)
            if piece.index != NULL or (for_peer and high - low > piece.nbytes):
                return None
            if piece.device and not self.domain.choice.takes_devices:
                return None
            spans.append((piece.device, low, high))
        mrs: MrSet = MrSet.__new__(MrSet)
        mrs.leases = []
        try:
            for device, start, end in joined(spans):
                mrs.leases.append(self.acquire(device, for_peer, Span(start, end - start)))
        except (PinwireError, MemoryError) as error:
            warn_once(str(error))
            return None
        return list_entries(mrs)

    def acquire(self, device: cython.int, for_peer: bint, span: object) -> object:
        cache = self.cache(device, for_peer)
        if device:
            return cache.acquire(span)
        if not self.most_idle:
            lease = cache.acquire(span)
            cache.invalidate(span)  # no monitor watches it, so no other message may use it
            return lease
        if not self.domain.by_hardware:
            return cache.acquire(span)
        budget = pinned.budget.get()
        budget.note_use(cache)
        before = budget.nbytes
        try:
            lease = cache.acquire(span)
        except UnavailableError:
            budget.shrink_to(0)  # what other connections keep may have used up `ulimit -l`
            lease, before = cache.acquire(span), 0
        if budget.nbytes > before and not budget.shrink_to(pinned.limit()):
            cache.invalidate(span)  # the registration ends with this lease
        return lease

    def cache(self, device: cython.int, for_peer: bint) -> object:
        if (device, for_peer) not in self.caches:
            backend = registry.by_index[device].backend if device else None
            # No monitor sees a driver free its memory, so nothing on a device stays registered.
            cache = RegistrationCache(
                functools.partial(register, self.domain, for_peer, backend),
                deregister,
                page_size=1 if device else None,
                max_entries=0 if device else self.most_idle,
                monitor="auto" if self.most_idle and not device else "none",
            )
            self.caches.setdefault((device, for_peer), cache)
        return self.caches[device, for_peer]

    def forget(self, mrs: MrSet) -> None:
        """Releases the leases, and invalidates each key so that it ends with its last lease."""
        leases, mrs.leases, mrs.reach.count = mrs.leases, [], 0
        for lease in leases:
            made: FabricMr = lease.handle
            for cache in list(self.caches.values()):
                cache.invalidate(Span(made.entry.start, made.entry.end - made.entry.start))
            lease.release()

    def stats(self) -> dict:
        each = [cache.stats() for cache in list(self.caches.values())]
        return {name: sum([stats[name] for stats in each]) for name in COUNTERS}

    def close(self) -> None:
        for cache in list(self.caches.values()):
            cache.close()


@cython.cfunc
def joined(spans: list) -> list:
    """Joins host spans that touch or share a page.

    The cache would merge them one by one, and pin all the pages so far again each time.
    """
    found: list = []
    for device, start, end in sorted(spans):
        if found and not device:
            first, last = found[-1][1:]
            if start <= last or start // mmap.PAGESIZE == (last - 1) // mmap.PAGESIZE:
                found[-1] = device, first, max(last, end)
                continue
        found.append((device, start, end))
    return found


@cython.cfunc
def list_entries(mrs: MrSet) -> MrSet:
    reach = address(mrs.reach)
    reach.entries = cast(pointer[Registered], malloc(len(mrs.leases) * sizeof(Registered) + 1))
    if reach.entries == NULL:
        return None
    for lease in sorted(mrs.leases, key=order_of):
        entry: Registered = cast(FabricMr, lease.handle).entry
        if not reach.count or entry.end > reach.entries[reach.count - 1].end:
            reach.entries[reach.count] = entry
            reach.count += 1
    return mrs


def order_of(lease: object) -> tuple:
    return lease.address, -lease.length


warned = set()


def warn_once(reason: str) -> None:
    if reason not in warned:
        warned.add(reason)
        log.warning("memory is copied instead of registered: %s", reason)
