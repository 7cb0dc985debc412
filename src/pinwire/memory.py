"""Memory domains and the registration cache. Neither needs a connection."""

from pinwire._memory.cache import Lease, RegistrationCache
from pinwire._memory.domain import open_domain
from pinwire._memory.keys import DmaBuf, Span
from pinwire._memory.operands import query

__all__ = ["DmaBuf", "Lease", "RegistrationCache", "Span", "open_domain", "query"]
