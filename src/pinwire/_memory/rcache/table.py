"""The entries of a registration cache, kept up to date with the memory monitor.

The GIL is the only lock. While the tables are in use, no method runs Python code or allocates an
object that the garbage collector tracks, so no thread, signal handler or finaliser can interrupt.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.object import PyObject
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory.cache import interval_tree, lru
from cython.cimports.pinwire._memory.cache.lru import DROPPED, INVALIDATED, MERGED, LruEntry
from cython.cimports.pinwire._memory.rcache import monitor
from cython.cimports.pinwire._memory.rcache.keys import DMABUF, SPAN, KeyRange
from cython.cimports.pinwire._memory.rcache.monitor import Change
from cython.cimports.pinwire._memory.rcache.table import Slot


@cython.final
@cython.cclass
class RegistrationRecord:
    """One registration."""


@cython.final
@cython.cclass
class Registry:
    def __cinit__(self, max_entries: uint64_t, max_bytes: uint64_t, monitored: bint) -> None:
        self.table.max_entries, self.table.max_bytes = max_entries, max_bytes
        self.table.stats, self.pending.stats = address(self.stats), address(self.pending_stats)
        self.monitored = monitored
        self.generation = fork.generation
        self.records = set()
        monitor.start_reading(address(self.reader))

    def catch_up(self) -> cython.void:
        change = cython.declare(Change)
        if self.generation != fork.generation:
            self.generation = fork.generation
            self.retire_all()
        while self.monitored and monitor.next_change(address(self.reader), address(change)):
            self.invalidate(SPAN, change.start, change.end)

    def find(self, key: pointer[KeyRange]) -> RegistrationRecord:
        """A record that contains the key and is not stale, or None."""
        if self.monitored and key.kind == SPAN:
            # In a large cache a lookup misses the CPU cache, so prefetch during the system call.
            interval_tree.fetch_ahead(address(self.table.index), key.start)
            if not monitor.settle():
                self.invalidate(SPAN, key.start, key.end)
        self.catch_up()
        entry = lru.containing(address(self.table), key.kind, key.start, key.end)
        return None if entry == NULL else record_of(entry)

    def invalidate(self, kind: cython.int, start: uint64_t, end: uint64_t) -> cython.void:
        lru.invalidate(address(self.table), kind, start, end)
        lru.invalidate(address(self.pending), kind, start, end)

    def widen(self, key: pointer[KeyRange]) -> KeyRange:
        """Returns the key's range, widened to cover the entries that it would merge with."""
        table, wide = address(self.table), key[0]
        if key.kind == SPAN:
            entry = lru.overlapping(table, SPAN, key.start, key.end, NULL)
            while entry != NULL:
                wide.start = min(wide.start, entry.range.start)
                wide.end = max(wide.end, entry.range.end)
                entry = lru.overlapping(table, SPAN, key.start, key.end, entry)
        return wide

    def begin(self, record: RegistrationRecord, extent: pointer[KeyRange]) -> cython.int:
        """Tracks changes to a range being registered. `publish` or `abandon` must follow."""
        self.records.add(record)
        record.slot.record, record.generation = cast(pointer[PyObject], record), self.generation
        span = address(record.slot.entry.range)
        span.space, span.start, span.end = extent.kind, extent.start, extent.end
        lru.add(address(self.pending), address(record.slot.entry))
        return 0

    def abandon(self, record: RegistrationRecord) -> cython.int:
        lru.retire(address(self.pending), address(record.slot.entry), DROPPED)
        self.records.discard(record)
        return 0

    def publish(
        self, record: RegistrationRecord, key: pointer[KeyRange], absorb: bint
    ) -> cython.void:
        """Adds a record, held for `key`. If it is already stale, only that holder can use it."""
        table, new = address(self.table), address(record.slot.entry)
        self.catch_up()
        stale: bint = not new.listed or self.closed
        lru.retire(address(self.pending), new, DROPPED)
        if absorb and key.kind == SPAN and not stale:
            old = lru.overlapping(table, SPAN, key.start, key.end, NULL)
            while old != NULL:
                if new.range.start <= old.range.start and old.range.end <= new.range.end:
                    lru.retire(table, old, MERGED)
                old = lru.overlapping(table, SPAN, key.start, key.end, old)
        lru.add(table, new)
        record.whole_holders = covers(key, new)
        if stale:
            lru.retire(table, new, INVALIDATED)
        if self.closed:
            self.retire_all()

    def hold(self, record: RegistrationRecord, key: pointer[KeyRange]) -> cython.void:
        lru.hold(address(self.table), address(record.slot.entry))
        record.whole_holders += covers(key, address(record.slot.entry))

    def release(self, record: RegistrationRecord, key: pointer[KeyRange]) -> bint:
        """True if that was the last holder."""
        table = address(self.table)
        self.catch_up()
        record.whole_holders -= covers(key, address(record.slot.entry))
        if record.unwatched:
            # Unwatched memory is known to be mapped only while it is held, and this holder may now
            # unmap its part. So drop overlapping entries that nobody holds in full.
            lru.invalidate(address(self.pending), key.kind, key.start, key.end)
            entry = lru.overlapping(table, key.kind, key.start, key.end, NULL)
            while entry != NULL:
                other = record_of(entry)
                if other.unwatched and not other.whole_holders:
                    lru.retire(table, entry, DROPPED)
                entry = lru.overlapping(table, key.kind, key.start, key.end, entry)
        return lru.release(table, address(record.slot.entry))

    def take_finished(self) -> RegistrationRecord:
        """The next record that is neither listed nor held, or None."""
        entry = lru.take_finished(address(self.table))
        if entry == NULL:
            return None
        record = record_of(entry)
        self.records.discard(record)
        return record

    def listed(self) -> list:
        """The records that a search can find, by kind and address."""
        found, table = [], address(self.table)
        self.catch_up()
        for kind in range(DMABUF + 1):
            entry = lru.overlapping(table, kind, 0, UINT64_MAX, NULL)
            while entry != NULL:
                found.append(record_of(entry))
                entry = lru.overlapping(table, kind, 0, UINT64_MAX, entry)
        return found

    def retire_all(self) -> cython.void:
        lru.retire_all(address(self.table))
        lru.retire_all(address(self.pending))


@cython.cfunc
def record_of(entry: pointer[LruEntry]) -> RegistrationRecord:
    return cast(RegistrationRecord, cast(pointer[Slot], entry).record)


@cython.cfunc
@cython.exceptval(check=False)
def covers(key: pointer[KeyRange], entry: pointer[LruEntry]) -> bint:
    return key.start == entry.range.start and key.end == entry.range.end
