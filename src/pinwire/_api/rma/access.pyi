from collections.abc import Callable

from pinwire._api.endpoint import Endpoint
from pinwire._api.ops.status import Status
from pinwire._api.request import Request
from pinwire._api.rma.rkey import WindowTerms
from pinwire._util.deadline import Timeout

def run(
    endpoint: Endpoint,
    terms: WindowTerms,
    local: object,
    rows: object,
    local_rows: object,
    fence: Callable[[], None] | None,
    timeout: Timeout,
) -> Status: ...
def start(
    endpoint: Endpoint,
    terms: WindowTerms,
    local: object,
    rows: object,
    local_rows: object,
    fence: Callable[[], None] | None,
) -> Request: ...
def ask_if_open(endpoint: Endpoint, terms: WindowTerms, timeout: float) -> None: ...
def owner_is_running(endpoint: Endpoint) -> bool: ...
def peer_is_halted(endpoint: Endpoint) -> bool: ...
def visible_pid(endpoint: Endpoint) -> int: ...
