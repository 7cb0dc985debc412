"""Bounds the memory that all this process's connections keep registered between messages.

The kernel counts a page against `ulimit -l` once for each registration, so an array that was sent
to ten peers counts ten times. Only the GIL guards what is here.
"""

import os
import resource
import weakref

from pinwire._linux import fork
from pinwire._memory.rcache.cache import RegistrationCache


def limit() -> int:
    """Leaves half of `ulimit -l` to packets, to messages under way and to other libraries."""
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 8
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return share if lockable == resource.RLIM_INFINITY else min(share, lockable // 2)


class Budget:
    def __init__(self) -> None:
        self.nbytes = 0  # of the user's host memory, whether idle or in use
        # The least recently used comes first.
        self._caches: weakref.WeakKeyDictionary[RegistrationCache, None]
        self._caches = weakref.WeakKeyDictionary()

    def note_use(self, cache: RegistrationCache) -> None:
        self._caches.pop(cache, None)
        self._caches[cache] = None

    def shrink_to(self, nbytes: int) -> bool:
        """Drops idle registrations, a cache at a time. Returns whether that was enough."""
        for reference in self._caches.keyrefs():
            cache = reference()
            if self.nbytes > nbytes and cache is not None:
                cache.flush()
        return self.nbytes <= nbytes


budget = fork.PerProcess(Budget)
