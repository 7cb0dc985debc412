"""Memory domains and the registration cache. Neither needs a connection."""

from pinwire._api.pool import empty_cache, from_handle
from pinwire._memory.domain.domain import open_domain
from pinwire._memory.domain.operands import query
from pinwire._memory.rcache.cache import Lease, RegistrationCache
from pinwire._memory.rcache.keys import DmaBuf, Span

__all__ = [
    "DmaBuf",
    "Lease",
    "RegistrationCache",
    "Span",
    "empty_cache",
    "from_handle",
    "open_domain",
    "query",
]
