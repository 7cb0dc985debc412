"""The registration cache. Its callbacks run under no lock, and never inside a `Registry` call."""

import _thread
import collections
import logging
import mmap

import cython
from cython import NULL, address, bint, pointer
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory.cache import lru as tables
from cython.cimports.pinwire._memory.rcache import keys
from cython.cimports.pinwire._memory.rcache import monitor as watcher
from cython.cimports.pinwire._memory.rcache.keys import DMABUF, SPAN, KeyRange
from cython.cimports.pinwire._memory.rcache.table import RegistrationRecord, Registry

from pinwire._log import log
from pinwire._memory.rcache.keys import DmaBuf, Span
from pinwire.errors import AlreadyRegisteredError, ClosedError

__all__ = ["STATS", "DmaBuf", "Lease", "RegistrationCache", "Span"]

warned = set()  # the reasons for not watching memory that have been logged already

Registration = collections.namedtuple("Registration", "address length handle holders")
CAUSES = ("dropped", "evicted", "invalidated", "merged")
STATS = ("hits", "misses", "merges", "evictions", "invalidations", "entries", "bytes")


@cython.final
@cython.cclass
class Lease:
    """A reference to one cache entry, which also keeps alive the array it was acquired for."""

    def __init__(self) -> None:
        raise TypeError("a Lease comes from a RegistrationCache")

    @property
    def handle(self) -> object:
        """What the cache's `register` returned for the entry."""
        return self.record.handle

    @property
    def address(self) -> int:
        """The address where the entry starts, which may be before the key's."""
        return self.record.slot.entry.range.start

    @property
    def length(self) -> int:
        """The entry's size in bytes."""
        return self.record.slot.entry.range.end - self.record.slot.entry.range.start

    def release(self) -> bool:
        """Releases the entry, and returns True if this was its last holder."""
        cache = self.cache
        if cache is None:
            raise ValueError("the lease has already been released")
        last = self.let_go()
        try:
            cache.tidy(True)
        finally:
            self.array = None  # only now, so that `deregister` finds the memory still mapped
        return last

    def let_go(self) -> bint:
        last = self.cache.registry.release(self.record, address(self.key))
        self.cache = None
        return last

    def __enter__(self) -> object:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.cache is not None:
            self.release()

    def __del__(self) -> None:
        cache = self.cache
        if cache is not None:
            self.let_go()
            # The garbage collector may have interrupted a callback that holds a lock, so do not
            # start another. The caller of that callback deregisters this entry afterwards.
            if not cache.callbacks:
                try:
                    cache.tidy(False)
                except KeyboardInterrupt:
                    _thread.interrupt_main()  # a finaliser's exception would be dropped

    def __repr__(self) -> str:
        state = "released" if self.cache is None else "held"
        return f"<Lease of {self.length} bytes at {self.address:#x}, {state}>"


@cython.final
@cython.cclass
class RegistrationCache:
    """Caches the results of `register(key)` until the memory is unmapped, moved or discarded.

    `deregister(handle)` is called once for each result, and never while a lease holds it. With
    `monitor="none"`, the caller must `invalidate` memory that changes.
    """

    def __cinit__(
        self,
        register: object,
        deregister: object,
        *,
        page_size: object = None,
        max_entries: object = 1024,
        max_bytes: object = None,
        monitor: object = "auto",
    ) -> None:
        if register is not None and not callable(register):
            raise TypeError(f"register must be callable or None, not {type(register).__name__}")
        if not callable(deregister):
            raise TypeError(f"deregister must be callable, not {type(deregister).__name__}")
        size = mmap.PAGESIZE if page_size is None else keys.whole_number("page_size", page_size)
        if size.bit_count() != 1 or size > UINT64_MAX:
            raise ValueError(f"page_size must be a power of two below 2**64, not {size}")
        mode = monitor.strip().lower() if isinstance(monitor, str) else None
        if mode not in ("auto", "none"):
            raise ValueError(f"monitor must be 'auto' or 'none', not {monitor!r}")
        self.register, self.deregister, self.page_size = register, deregister, size
        self.registry = Registry(
            limit("max_entries", max_entries), limit("max_bytes", max_bytes), mode == "auto"
        )

    def acquire(self, key_or_array: object) -> Lease:
        """Returns a lease on an entry that contains the key, registering one if there is none."""
        if self.register is None:
            raise TypeError("acquire needs a register function; use lookup and insert without one")
        lease = self.new_lease(key_or_array)
        if not self.search(lease):
            self.register_missing(lease, key_or_array)
        return lease

    def lookup(self, key: object) -> Lease | None:
        """Returns a lease on an entry that contains the key, or None if there is none."""
        lease = self.new_lease(key)
        return lease if self.search(lease) else None

    def insert(self, key: object, handle: object) -> Lease:
        """Adds a registration that the caller made. If this raises, the caller still owns it."""
        lease = self.new_lease(key)
        record = RegistrationRecord()
        self.tidy(False)
        known = self.registry.find(address(lease.key))
        if known is None:
            self.registry.begin(record, address(lease.key))
            try:
                self.watch(record, lease)
                report("inserting", record)
            except BaseException:
                self.registry.abandon(record)
                raise
            known = self.registry.find(address(lease.key))  # another thread may have been quicker
        if known is not None:
            self.registry.abandon(record)
            span = known.slot.entry.range
            raise AlreadyRegisteredError(
                f"the {span.end - span.start} bytes registered at {span.start:#x} contain this key"
            )
        record.handle = handle
        self.registry.publish(record, address(lease.key), False)
        lease.cache, lease.record = self, record
        self.tidy(False)
        return lease

    def invalidate(self, key: object) -> None:
        """Drops the entries that overlap the key. Held ones are deregistered at last release."""
        extent = cython.declare(KeyRange)
        keys.locate(key, 1, address(extent))
        self.registry.catch_up()
        self.registry.invalidate(SPAN, extent.start, extent.end)
        self.registry.invalidate(DMABUF, extent.start, extent.end)
        self.tidy(True)

    def flush(self) -> None:
        """Deregisters every idle entry."""
        self.registry.catch_up()
        tables.evict_idle(address(self.registry.table))
        self.tidy(True)

    def entries(self) -> list:
        """Returns the address, length, handle and number of holders of each valid entry."""
        found = []
        record: RegistrationRecord
        for record in self.registry.listed():
            entry = address(record.slot.entry)
            length = entry.range.end - entry.range.start
            found.append(Registration(entry.range.start, length, record.handle, entry.holders))
        self.tidy(False)
        return found

    def stats(self) -> dict:
        """Counts of hits, misses, entries and their bytes."""
        self.registry.catch_up()
        self.tidy(False)
        snapshot = self.registry.stats
        counters: dict = snapshot
        return {name: counters[name] for name in STATS}

    def close(self) -> None:
        """Deregisters the idle entries now, and the held ones at their last release."""
        self.registry.closed = True
        self.registry.retire_all()
        self.tidy(True)

    def __enter__(self) -> object:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self.registry is not None:
            self.close()

    def new_lease(self, key: object) -> Lease:
        lease: Lease = Lease.__new__(Lease)
        lease.array = keys.locate(key, self.page_size, address(lease.key))
        self.check_open()
        return lease

    def check_open(self) -> cython.int:
        if self.registry.closed:
            raise ClosedError("the registration cache is closed")
        return 0

    def search(self, lease: Lease) -> bint:
        record = self.registry.find(address(lease.key))
        if record is None:
            self.registry.stats.misses += 1
        else:
            self.registry.stats.hits += 1
            self.registry.hold(record, address(lease.key))
            lease.cache, lease.record = self, record
        self.tidy(False)
        return record is not None

    def register_missing(self, lease: Lease, key: object) -> cython.int:
        """Registers a key. On failure it retries after evicting idle entries, then unmerged."""
        may_flush: bint = True
        may_merge: bint = True
        while True:
            record = RegistrationRecord()
            self.check_open()
            self.registry.catch_up()
            extent = self.registry.widen(address(lease.key)) if may_merge else lease.key
            try:
                self.register_once(lease, key, address(extent), record)
                break
            except Exception:
                if may_flush and tables.evict_idle(address(self.registry.table)):
                    may_flush = False
                elif extent.start != lease.key.start or extent.end != lease.key.end:
                    may_merge = False
                else:
                    raise
            finally:
                self.tidy(False)
        return report("registered", record)

    def register_once(
        self, lease: Lease, key: object, extent: pointer[KeyRange], record: RegistrationRecord
    ) -> cython.int:
        self.registry.begin(record, extent)
        self.callbacks += 1
        try:
            self.watch(record, lease)  # first, so that no change after registering is missed
            if extent.kind == SPAN:
                key = Span(extent.start, extent.end - extent.start)
            record.handle = self.register(key)
        except BaseException:
            self.registry.abandon(record)
            raise
        finally:
            self.callbacks -= 1
        self.registry.publish(record, address(lease.key), True)
        lease.cache, lease.record = self, record
        return 0

    def watch(self, record: RegistrationRecord, lease: Lease) -> cython.int:
        span = address(record.slot.entry.range)
        if self.registry.monitored:
            if span.space != SPAN:
                reason = "it is a dma-buf"
            elif keys.is_on_device(lease.array, address(lease.key)):
                reason = "it is on a device, which frees memory without unmapping it"
            else:
                reason = watcher.watch(span.start, span.end)
            record.unwatched = reason is not None
            if record.unwatched and reason not in warned:
                warned.add(reason)
                log.warning("memory is not kept registered between uses: %s", reason)
        return 0

    def tidy(self, raising: bint) -> cython.int:
        return (
            0 if self.registry.table.finished.oldest == NULL else self.deregister_finished(raising)
        )

    def deregister_finished(self, raising: bint) -> cython.int:
        """Deregisters every finished entry, even if some fail.

        With `raising`, the first failure is raised at the end. Other failures are logged.
        """
        failure = None
        while True:
            record = self.registry.take_finished()
            if record is None:
                break
            if record.generation != fork.generation:
                continue  # the parent still uses it
            self.callbacks += 1
            try:
                self.deregister(record.handle)
                report(CAUSES[record.slot.entry.cause], record)
            except BaseException as error:
                if not isinstance(error, Exception) or (raising and failure is None):
                    failure = error
                else:
                    log.warning("deregistering %r failed: %r", record.handle, error)
            finally:
                self.callbacks -= 1
        if failure is not None:
            raise failure
        return 0


@cython.cfunc
@cython.exceptval(0, check=True)
def limit(name: str, value: object) -> uint64_t:
    return UINT64_MAX if value is None else min(keys.whole_number(name, value), UINT64_MAX)


@cython.cfunc
@cython.exceptval(-1, check=False)
def report(event: str, record: RegistrationRecord) -> cython.int:
    """Logs an event. Hits are never logged, since even checking the log level would slow them."""
    if log.isEnabledFor(logging.DEBUG):
        span = address(record.slot.entry.range)
        log.debug("cache: %s %d bytes at %#x", event, span.end - span.start, span.start)
    return 0
