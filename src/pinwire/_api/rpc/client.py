"""The calling side of active messages. `server` describes their format."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from pinwire._api.endpoint import CALLS, REPLIES
from pinwire._api.request import Request
from pinwire._api.rpc.server import check_may_call, check_name, split_name
from pinwire._codec.values.attachments import DescriptorLimitError
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import LimitError, RemoteError

if TYPE_CHECKING:
    from pinwire._api.connection import Connection

_numbers = itertools.count(1)


def start_call(connection: Connection, name: str, obj: object) -> tuple[Request, Request]:
    """Returns the requests for the call and for its reply."""
    name = check_name(name)
    check_may_call(connection._source())
    number = next(_numbers)
    sent = connection._isend_named(CALLS, number, name, obj)
    return sent, connection._irecv_named(REPLIES, number)


def give_up_call(sent: Request, reply: Request) -> None:
    """If the call got through, its receive stays posted, to swallow the reply."""
    if sent.cancel() or sent.status is None:
        reply.cancel()


def no_reply(name: str, reply: Request, timeout: Timeout) -> TimeoutError:
    return TimeoutError(
        f"{reply._endpoint.name}: the call of {name!r} got no reply within {seconds_in(timeout)} s"
    )


def read_reply(name: str, reply: Request) -> Any:
    try:
        failure, result = split_name(reply.wait())
    except (LimitError, MemoryError, DescriptorLimitError) as error:
        reraise_interrupt(error)
        reply._endpoint.discard(REPLIES, reply._tag)
        raise
    if failure:
        raise _remote_error(f"{reply._endpoint.name}: the call of {name!r}", failure)
    return result


def _remote_error(call: str, failure: str) -> RemoteError:
    type_name, _, text = failure.partition("\n")
    error = RemoteError(f"{call} failed in the peer: {text}")
    error.type_name = type_name
    return error


def call(connection: Connection, name: str, obj: object, timeout: Timeout) -> Any:
    deadline = None if timeout is None else Deadline(timeout)
    sent, reply = start_call(connection, name, obj)
    try:
        if deadline is not None and not sent._finish_by(deadline.left()):
            raise no_reply(name, reply, timeout)
        sent.wait()
        if not reply._finish_by(None if deadline is None else deadline.left()):
            raise no_reply(name, reply, timeout)
    except BaseException:
        give_up_call(sent, reply)
        raise
    return read_reply(name, reply)
