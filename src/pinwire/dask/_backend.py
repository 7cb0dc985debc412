"""The class that Dask loads for the scheme `pinwire`."""

from collections.abc import Callable
from typing import Any

from distributed.comm.core import Comm
from distributed.comm.tcp import BaseTCPBackend

from pinwire.dask._connector import PinwireConnector
from pinwire.dask._listener import PinwireListener


class PinwireBackend(BaseTCPBackend):
    """Its addresses are a host and a port, so it leaves their handling to Dask's TCP back end."""

    def get_connector(self) -> PinwireConnector:
        return PinwireConnector()

    def get_listener(
        self, loc: str, handle_comm: Callable[[Comm], object], deserialize: bool, **options: Any
    ) -> PinwireListener:
        return PinwireListener(loc, handle_comm, deserialize, **options)
