from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, final

from pinwire._api.endpoint import Endpoint
from pinwire._api.message import Message
from pinwire._api.ops.status import Status
from pinwire._api.pair_end import PairEnd
from pinwire._api.reports import Peer, Pending
from pinwire._api.request import Request
from pinwire._api.rma.windows import RemoteWindow, Window
from pinwire._api.transfer import Transfer
from pinwire._api.wait import Waitable
from pinwire._options import Options
from pinwire._transport.link import Link
from pinwire._util.deadline import Timeout
from pinwire._wireup.handshake import Terms

def from_link(
    options: Options,
    label: str,
    make_link: Callable[[], Link],
    terms: Terms,
    peer_address: str | None,
) -> Connection: ...
def from_pair_end(unused: PairEnd) -> Connection: ...

@final
class Connection(Waitable):
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def send(
        self,
        obj: object,
        tag: int = 0,
        *,
        copy: bool = True,
        sync: bool = False,
        replace: bool = False,
        writable: bool = False,
        timeout: Timeout = None,
    ) -> None: ...
    def recv(
        self,
        tag: int | None = None,
        *,
        mask: int | None = None,
        device: object = None,
        timeout: Timeout = None,
    ) -> Any: ...
    def recv_into(
        self,
        target: object,
        tag: int | None = None,
        *,
        mask: int | None = None,
        partial: bool = False,
        timeout: Timeout = None,
    ) -> Status: ...
    def isend(
        self,
        obj: object,
        tag: int = 0,
        *,
        copy: bool = True,
        sync: bool = False,
        replace: bool = False,
        writable: bool = False,
    ) -> Request: ...
    def irecv(
        self, tag: int | None = None, *, mask: int | None = None, device: object = None
    ) -> Request: ...
    def irecv_into(
        self,
        target: object,
        tag: int | None = None,
        *,
        mask: int | None = None,
        partial: bool = False,
    ) -> Request: ...
    def send_init(self, obj: object, tag: int = 0) -> Transfer: ...
    def recv_init(
        self, target: object, tag: int | None = None, *, mask: int | None = None
    ) -> Transfer: ...
    def probe(
        self,
        tag: int | None = None,
        *,
        mask: int | None = None,
        claim: bool = False,
        timeout: Timeout = 0,
    ) -> Message | None: ...
    def poll(self, timeout: Timeout = 0) -> bool: ...
    def fileno(self) -> int: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
    def expose(self, arrays: object, *, axis: int = 0, writable: bool = False) -> Window: ...
    def open_window(self, key: bytes) -> RemoteWindow: ...
    def on(self, name: str, handler: Callable[[Any], object], *, concurrency: int = 1) -> None: ...
    def call(self, name: str, obj: object = None, *, timeout: Timeout = None) -> Any: ...
    def notify(self, name: str, obj: object = None) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def transport(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def peer(self) -> Peer: ...
    def pending(self) -> list[Pending]: ...
    def stats(self) -> dict[str, Any]: ...
    def close(self, timeout: Timeout = 30.0) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def __del__(self) -> None: ...
    def _isend_named(
        self,
        space: int,
        tag: int,
        name: str,
        obj: object,
        block: bool = False,
        defer: bool = True,
        snapshot: bool = False,
    ) -> Request: ...
    def _try_send(self, obj: object, tag: int) -> bool: ...
    def _irecv_into(
        self, target: object, tag: int | None, mask: int | None, partial: bool
    ) -> Request: ...
    def _irecv_named(self, space: int, tag: int | None) -> Request: ...
    def _source(self) -> Endpoint: ...
    def _in_use(self) -> Endpoint | None: ...
    def _abort(self) -> None: ...
