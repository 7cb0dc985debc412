"""The registration cache against a model made of plain lists."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support.books import Books

from pinwire import AlreadyRegisteredError
from pinwire._memory.rcache.cache import DmaBuf, RegistrationCache, Span

PAGE = 4
starts, lengths = st.integers(0, 80), st.integers(1, 4) | st.integers(1, 30)
keys = st.builds(Span, starts, lengths) | st.builds(
    DmaBuf, st.integers(3, 4), st.integers(0, 3), lengths, starts
)


@dataclass(eq=False)
class Entry:
    kind: type
    start: int
    end: int
    handle: int = 0
    holders: int = 0

    def contains(self, other):
        return self.kind is other.kind and self.start <= other.start and other.end <= self.end

    def overlaps(self, other):
        return self.start < other.end and other.start < self.end


def extent(key, page=PAGE):
    if isinstance(key, DmaBuf):
        start = key.base_address + key.offset
        return Entry(DmaBuf, start, start + key.length)
    return Entry(Span, key.address // page * page, -(-(key.address + key.length) // page) * page)


class Machine(RuleBasedStateMachine):
    @initialize(entries=st.sampled_from([0, 1, 3, 1000]), size=st.sampled_from([20, 1000]))
    def start(self, entries, size):
        self.books, self.limits = Books(), (entries, size)
        self.cache = RegistrationCache(
            self.register,
            self.books.deregister,
            page_size=PAGE,
            max_entries=entries,
            max_bytes=size,
            monitor="none",
        )
        self.listed, self.leases = [], []  # idle entries stand oldest first
        self.counts, self.failures = Counter(), 0

    def register(self, key):
        if self.failures:
            self.failures -= 1
            raise OSError("refused")
        return self.books.register(key)

    def drop(self, counter, chosen):
        self.listed = [entry for entry in self.listed if entry not in chosen]
        self.counts[counter] += len(chosen)

    def idle(self):
        return [entry for entry in self.listed if not entry.holders]

    def size(self):
        return sum(entry.end - entry.start for entry in self.listed)

    def keep_limits(self):
        while self.idle() and (len(self.listed) > self.limits[0] or self.size() > self.limits[1]):
            self.drop("evictions", self.idle()[:1])

    def candidates(self, key):
        return {entry.handle: entry for entry in self.listed if entry.contains(extent(key))}

    def overlapped(self, key):
        spans = [entry for entry in self.listed if entry.kind is type(key) is Span]
        return [entry for entry in spans if entry.overlaps(extent(key))]

    def widened(self, key):
        parts = [extent(key), *self.overlapped(key)]
        return Entry(type(key), min(p.start for p in parts), max(p.end for p in parts))

    def hold(self, entry, lease):
        assert (lease.address, lease.length) == (entry.start, entry.end - entry.start)
        entry.handle, entry.holders = lease.handle, entry.holders + 1
        self.leases.append((entry, lease))
        if entry not in self.listed:
            assert extent(self.books.live[lease.handle]).contains(entry)
            self.listed.append(entry)
            self.keep_limits()

    @rule(key=keys, failures=st.sampled_from([0, 0, 0, 1, 2, 3]), keep=st.booleans())
    def acquire(self, key, failures, keep):
        self.failures = failures
        if found := self.candidates(key):
            self.counts["hits"] += 1
            lease = self.cache.acquire(key)
            self.hold(found[lease.handle], lease)
        else:
            self.counts["misses"] += 1
            new = self.widened(key)
            for _ in range(failures):
                if self.idle():
                    self.drop("evictions", self.idle())
                    new = self.widened(key)
                elif not extent(key).contains(new):
                    new = extent(key)
                else:
                    with pytest.raises(OSError, match="refused"):
                        self.cache.acquire(key)
                    return
            self.drop("merges", [old for old in self.overlapped(key) if new.contains(old)])
            self.hold(new, self.cache.acquire(key))
        if not keep:
            self.release(-1)

    @rule(key=keys)
    def lookup(self, key):
        found, lease = self.candidates(key), self.cache.lookup(key)
        self.counts["hits" if found else "misses"] += 1
        assert (lease is None) == (not found)
        if found:
            self.hold(found[lease.handle], lease)

    @rule(key=keys)
    def insert(self, key):
        if self.candidates(key):
            with pytest.raises(AlreadyRegisteredError):
                self.cache.insert(key, "not taken")
        else:
            self.hold(extent(key), self.cache.insert(key, self.books.register(key)))

    @precondition(lambda self: self.leases)
    @rule(choice=st.integers(0, 50))
    def release(self, choice):
        entry, lease = self.leases.pop(choice % len(self.leases))
        entry.holders -= 1
        assert lease.release() is (entry.holders == 0)
        if entry in self.listed:
            self.listed.remove(entry)
            self.listed.append(entry)
            self.keep_limits()

    @rule(key=keys)
    def invalidate(self, key):
        self.cache.invalidate(key)
        self.drop("invalidations", [e for e in self.listed if e.overlaps(extent(key, page=1))])

    @rule()
    def flush(self):
        self.cache.flush()
        self.drop("evictions", self.idle())

    @invariant()
    def exactly_the_listed_and_the_held_are_registered(self):
        expected = {entry.handle for entry in self.listed + [held for held, _ in self.leases]}
        assert set(self.books.live) == expected

    @invariant()
    def reports_agree(self):
        rows = [(e.start, e.end - e.start, e.handle, e.holders) for e in self.listed]
        assert sorted(self.cache.entries()) == sorted(rows)
        sizes = Counter(entries=len(self.listed), bytes=self.size())
        assert Counter(self.cache.stats()) == self.counts + sizes

    def teardown(self):
        if hasattr(self, "cache"):
            self.cache.close()
            while self.leases:
                assert set(self.books.live) == {entry.handle for entry, _ in self.leases}
                self.leases.pop()[1].release()
            assert self.books.balanced()


TestCache = Machine.TestCase
TestCache.settings = settings(max_examples=100, stateful_step_count=50)
