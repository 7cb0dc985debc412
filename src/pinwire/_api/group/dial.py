"""Makes a connection to another rank in small steps, so that one thread can make many at once."""

import time
from collections.abc import Generator
from contextlib import closing
from enum import Enum

from pinwire._api.connect import StalledError, attempt
from pinwire._api.connection import Connection
from pinwire._options import Options
from pinwire._util.deadline import Deadline
from pinwire._wireup.unix_address import parse
from pinwire.errors import AuthError, PeerClosedError, PeerLostError, ProtocolError

_ATTEMPT_TIMEOUT = 5.0
_RETRY = 0.05


class DialFailure(Enum):
    GONE = "nobody listens at its address, so it has died or has closed its groups"
    SILENT = "its host has been silent for peer_timeout"
    DECLINED = "it has another connection for the purpose, or has closed the group"


def dial(
    address: str, options: Options, hello: bytes, wants_answer: bool
) -> Generator[None, None, Connection | DialFailure]:
    """Never waits. A stopped rank is not silent, since its kernel accepts the connection."""
    where, silence = parse(address), Deadline(options.peer_timeout or None)
    while True:
        conn: Connection | None = None
        try:
            with closing(attempt(where, options, Deadline(_ATTEMPT_TIMEOUT))) as steps:
                while conn is None:
                    try:
                        next(steps)
                    except StopIteration as done:
                        conn = done.value
                    else:
                        yield
            conn.isend(hello)
            while wants_answer and not conn.poll():
                yield
            if wants_answer and conn.recv(timeout=_ATTEMPT_TIMEOUT) is not True:
                return DialFailure.DECLINED
            made, conn = conn, None
            return made
        except (FileNotFoundError, ConnectionRefusedError, AuthError, ProtocolError):
            return DialFailure.GONE
        except (StalledError, BlockingIOError, PeerClosedError, PeerLostError):
            silence = Deadline(options.peer_timeout or None)
        except ConnectionError:
            if silence.left() == 0:
                return DialFailure.SILENT
        finally:
            if conn is not None:
                conn._abort()
        end = time.monotonic() + _RETRY
        while time.monotonic() < end:
            yield
