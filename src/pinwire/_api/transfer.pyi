from collections.abc import Iterable
from typing import final

from pinwire._api.ops.status import Status
from pinwire._api.request import Request
from pinwire._util.deadline import Timeout

@final
class Transfer:
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def run(self, timeout: Timeout = None) -> Status: ...
    def start(self) -> Request: ...

def start_all(transfers: Iterable[Transfer]) -> list[Request]: ...
