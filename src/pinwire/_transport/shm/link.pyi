from collections.abc import Mapping
from typing import final

from pinwire._faults import Fault
from pinwire._transport.link import Link
from pinwire._transport.shm.segment import End

@final
class ShmLink(Link):
    def __init__(self, end: End, faults: Mapping[str, Fault], pid: int = 0) -> None: ...
