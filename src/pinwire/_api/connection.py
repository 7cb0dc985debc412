# cython: binding=False, embedsignature.format=clinic
"""The connection that users hold. Its methods compile to built-ins, which are faster to call."""

from __future__ import annotations

from collections.abc import Callable

import cython
from cython import NULL, address, bint, pointer
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.pinwire._api import message, request, transfer
from cython.cimports.pinwire._api.arguments import read_deadline, read_poll_deadline, read_selector
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.message import Message
from cython.cimports.pinwire._api.ops import describe, fast_path, prepare_receive, prepare_send
from cython.cimports.pinwire._api.ops.operation import Operation, new_operation
from cython.cimports.pinwire._api.ops.prepare_device import DEFER
from cython.cimports.pinwire._api.ops.status import Status, new_status
from cython.cimports.pinwire._api.request import Request
from cython.cimports.pinwire._api.transfer import Transfer
from cython.cimports.pinwire._api.wait import Waitable, wait_for
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.fast_path import Whole
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.op import CLOSED_HERE, Envelope

from pinwire._api import pair_end, shutdown
from pinwire._api.reports import Peer
from pinwire._api.rpc import client, server
from pinwire._codec.values import attachments
from pinwire._util import lazy
from pinwire.errors import PeerClosedError


def from_link(
    options: object, label: str, make_link: object, terms: object, peer_address: str | None
) -> Connection:
    """Makes the link and its owner in one step, so that no signal handler can orphan the link."""
    connection: Connection = Connection.__new__(Connection)
    limit, pickles = terms.max_queued_bytes, terms.allows_pickle
    connection.endpoint = Endpoint(make_link(), options, label, peer_address, limit, pickles)
    connection.endpoint.announce()
    return connection


def from_pair_end(unused: object) -> Connection:
    connection: Connection = Connection.__new__(Connection)
    connection.unused = unused
    return connection


@cython.final
@cython.cclass
class Connection(Waitable):
    """One end of a two-way connection. Any thread may use it."""

    def __init__(self) -> None:
        raise TypeError("connections come from connect, accept and pair")

    # Messages

    def send(
        self,
        obj: object,
        tag: object = 0,
        *,
        copy: bint = True,
        sync: bint = False,
        replace: bint = False,
        writable: bint = False,
        timeout: object = None,
    ) -> None:
        """Sends `obj`, and returns when it may be changed again.

        A message above `eager_limit`, or with `sync`, waits for a matching receive. A send that
        times out is never delivered. With `copy=False` the peer gets views of the shared arrays
        in `obj`, which must not be written to afterwards unless the views are `writable`.

        With `replace` it never waits for the peer, and drops any earlier `replace` message of this
        tag that the peer has not begun to receive.
        """
        whole = cython.declare(Whole)
        deadline = read_deadline(timeout)
        is_plain: bint = copy and not (sync | replace | writable)
        if is_plain and fast_path.send(self.use(), obj, tag, address(whole)) >= 0:
            return
        operation = self.sending(obj, tag, copy, sync, replace, writable, deadline)
        if replace:
            request.start_detached(operation).wait_until(0, timeout)
        else:
            operation.run(deadline, timeout)

    def recv(
        self,
        tag: object = None,
        *,
        mask: object = None,
        device: object = None,
        timeout: object = None,
    ) -> object:
        """Returns the oldest message whose tag equals `tag` in the bits of `mask`."""
        return self.receive(tag, mask, device, timeout)

    def recv_into(
        self,
        target: object,
        tag: object = None,
        *,
        mask: object = None,
        partial: bint = False,
        timeout: object = None,
    ) -> Status:
        """Receives into an array, or a structure of arrays matched by key, in place."""
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        deadline = read_deadline(timeout)
        status = fast_path.fill(self.use(), target, address(selector), deadline != 0)
        if status is not None:
            return status
        return self.filling(target, address(selector), partial, deadline).run(deadline, timeout)

    def isend(
        self,
        obj: object,
        tag: object = 0,
        *,
        copy: bint = True,
        sync: bint = False,
        replace: bint = False,
        writable: bint = False,
    ) -> Request:
        """Starts a `send`. Leave the arrays of `obj` unchanged until the request has finished."""
        whole = cython.declare(Whole)
        is_plain: bint = copy and not (sync | replace | writable)
        path = fast_path.send(self.use(), obj, tag, address(whole)) if is_plain else -1
        if path < 0:
            operation = self.sending(obj, tag, copy, sync, replace, writable, DEFER)
            return request.start_detached(operation) if replace else request.start(operation)
        status = new_status(whole.tag, path, whole.nbytes, None)
        return request.finished_with(self.endpoint, status, False)

    def _try_send(self, obj: object, tag: object) -> bool:
        """Sends by the fast path, which needs no request, or else returns False."""
        whole = cython.declare(Whole)
        return fast_path.send(self.use(), obj, tag, address(whole)) >= 0

    def irecv(self, tag: object = None, *, mask: object = None, device: object = None) -> Request:
        """Starts a `recv`."""
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        return request.start(self.receiving(address(selector), device))

    def irecv_into(
        self, target: object, tag: object = None, *, mask: object = None, partial: bint = False
    ) -> Request:
        """Starts a `recv_into`. Leave the target alone until the request has finished."""
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        status = fast_path.fill(self.use(), target, address(selector), False)
        if status is not None:
            return request.finished_with(self.endpoint, status, True)
        return request.start(self.filling(target, address(selector), partial, DEFER))

    def _irecv_into(self, target: object, tag: object, mask: object, partial: bint) -> Request:
        """Starts a `recv_into` off the fast path, so that it can still give its message back."""
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        return request.start(self.filling(target, address(selector), partial, DEFER))

    def send_init(self, obj: object, tag: object = 0) -> Transfer:
        """Prepares a send that moves the current contents of the arrays of `obj` at each start.

        The other values of `obj` are sent as they are now.
        """
        return transfer.for_send(self, self.use(), obj, tag)

    def recv_init(self, target: object, tag: object = None, *, mask: object = None) -> Transfer:
        """Prepares a `recv_into` that can be started many times."""
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        return transfer.for_receive(self, self.use(), target, address(selector))

    def probe(
        self, tag: object = None, *, mask: object = None, claim: bint = False, timeout: object = 0
    ) -> Message | None:
        """Describes the oldest matching message, or returns None at the timeout.

        With `claim`, only the returned object can receive it.
        """
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        deadline = read_deadline(timeout)
        found = message.probe(self.use(), self, address(selector), claim)
        while found is None and deadline and wait_for([self], address(selector), deadline):
            found = message.probe(self.endpoint, self, address(selector), claim)
        return found

    def poll(self, timeout: object = 0) -> bool:
        """Whether `recv` would not have to wait, because a message is here or the peer is gone."""
        selector = cython.declare(Selector)
        read_selector(address(selector), None, None)
        return bool(wait_for([self], address(selector), read_poll_deadline(timeout)))

    def fileno(self) -> int:
        """A descriptor that is readable while `poll` would be true. Use it only for waiting."""
        return self.use().fileno()

    def __iter__(self) -> Connection:
        return self

    def __next__(self) -> object:
        try:
            return self.receive(None, None, None, None)
        except PeerClosedError:
            raise StopIteration from None

    def sending(
        self,
        obj: object,
        tag: object,
        copy: bint,
        sync: bint,
        replace: bint,
        writable: bint,
        deadline: int64_t,
    ) -> Operation:
        if replace and sync:
            raise ValueError("replace=True never waits for a receive, so it cannot have sync=True")
        if writable and copy:
            raise ValueError("writable=True gives the peer views, so it needs copy=False")
        operation = new_operation(self.use(), wire.USER)
        prepare_send.set_message(operation, obj, tag, sync, None)
        operation.op.send.replaces, operation.op.send.writable = replace, writable
        prepare_send.share(operation, copy, deadline)
        return operation

    def receive(self, tag: object, mask: object, device: object, timeout: object) -> object:
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, mask)
        deadline = read_deadline(timeout)
        if device is None:
            value = fast_path.receive(self.use(), address(selector), deadline != 0)
            if value is not None:
                return value
        return self.receiving(address(selector), device).run(deadline, timeout)

    def receiving(self, selector: pointer[Selector], device: object) -> Operation:
        operation = new_operation(self.use(), wire.USER)
        prepare_receive.set_selector(operation, selector, device)
        return operation

    def filling(
        self, target: object, selector: pointer[Selector], partial: bint, deadline: int64_t
    ) -> Operation:
        operation = self.receiving(selector, None)
        prepare_receive.set_target(operation, target, partial, deadline)
        return operation

    def is_ready(self, selector: pointer[Selector], certain: bint) -> bint:
        if self.endpoint is None:
            self.use()
        self.endpoint.check()
        self.endpoint.is_awaited = True
        may_be_ready: bint = certain or self.endpoint.receiving.queued != 0
        may_be_ready |= self.endpoint.error != 0 or self.endpoint.closing
        if not (may_be_ready or self.endpoint.link.poll()):
            return False
        seen = cython.declare(Envelope)
        outcome = post.probe(self.endpoint, wire.USER, selector, address(seen), NULL)
        if outcome == CLOSED_HERE:
            raise self.endpoint.failure(outcome)
        return outcome >= 0

    # Windows

    def expose(self, arrays: object, *, axis: object = 0, writable: bint = False) -> object:
        """Lets the peer read, and perhaps write, rows of one array or of a list of similar ones."""
        return lazy.load("pinwire._api.rma.windows").expose(self, arrays, axis, writable)

    def open_window(self, key: object) -> object:
        """Opens one of the peer's windows, given the key that its `expose` produced."""
        return lazy.load("pinwire._api.rma.windows").open_window(self, key)

    # Active messages

    def on(self, name: object, handler: Callable, *, concurrency: object = 1) -> None:
        """Registers `handler(obj)` for the peer's calls of `name`.

        Handlers run in order, on a library thread. With a `concurrency` above 1, that many calls
        of this one may run at once, in no order.
        """
        server.register(self, name, handler, None, concurrency)

    def call(self, name: object, obj: object = None, *, timeout: object = None) -> object:
        """Returns the result of the peer's handler, or raises RemoteError."""
        return client.call(self, name, obj, timeout)

    def notify(self, name: object, obj: object = None) -> None:
        """Runs the peer's handler, without waiting for its result."""
        self._isend_named(wire.CALLS, 0, server.check_name(name), obj, True)

    def _isend_named(
        self,
        space: cython.int,
        tag: object,
        name: str,
        obj: object,
        block: bint = False,
        defer: bint = True,
        snapshot: bint = False,
    ) -> Request | None:
        operation = new_operation(self.use(), space)
        prepare_send.set_message(operation, obj, tag, False, name)
        if snapshot:
            prepare_send.snapshot(operation, INT64_MAX)
        prepare_send.share(operation, True, DEFER if defer and not block else INT64_MAX)
        return operation.run(INT64_MAX, None) if block else request.start(operation)

    def _irecv_named(self, space: cython.int, tag: object) -> Request:
        selector = cython.declare(Selector)
        read_selector(address(selector), tag, None)
        operation = new_operation(self.use(), space)
        prepare_receive.set_selector(operation, address(selector), None)
        return request.start(operation)

    # Lifetime and state

    def use(self) -> Endpoint:
        if self.endpoint is None:
            self.endpoint = self.unused.open()
        if self.endpoint.generation != fork.generation:
            self.endpoint.check()
        return self.endpoint

    def _source(self) -> Endpoint:
        return self.use()

    def _in_use(self) -> Endpoint | None:
        return self.endpoint if self.unused is None else self.unused.endpoint

    @property
    def closed(self) -> bool:
        """Whether this end is closed. The peer's closing does not change it."""
        endpoint = self._in_use()
        return self.unused.closed if endpoint is None else endpoint.closed

    @property
    def transport(self) -> str:
        """The transport that carries its messages: `shm`, `fabric` or `socket`."""
        return "shm" if self.endpoint is None else self.endpoint.transport

    @property
    def name(self) -> str:
        """The name in its error messages: the `name` that it was given, or else its address."""
        return self.unused.label if self.endpoint is None else self.endpoint.given_name

    @property
    def peer(self) -> object:
        """The other end, with `pid` and `address`. Either is None where it is not known."""
        endpoint = self._in_use()
        return (
            Peer(None, None) if endpoint is None else Peer(endpoint.peer_pid, endpoint.peer_address)
        )

    def pending(self) -> list:
        """The unfinished requests and the queued messages, oldest first.

        Each has `kind`, `tag`, `nbytes`, and `age` in seconds.
        """
        return describe.list_pending(self.use())

    def stats(self) -> dict:
        """Counts of messages and bytes by direction and path, queued messages and fallbacks."""
        return self.use().stats()

    def close(self, timeout: object = 30.0) -> None:
        """Finishes the sends already posted, or raises TimeoutError. Either way it closes."""
        read_deadline(timeout)
        if self.unused is not None:
            self.unused.close(True)
        if self._in_use() is not None:
            shutdown.close(self._in_use(), timeout)

    def _abort(self) -> None:
        if self.unused is not None:
            self.unused.close(False)
        if self._in_use() is not None:
            self._in_use().abort()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if shutdown.is_failure(error):
            self._abort()
        else:
            self.close()

    def __del__(self) -> None:
        if shutdown is None or shutdown.drop is None:
            return  # the interpreter is being torn down, and everything is closed
        shutdown.drop(self.unused, self._in_use())

    def __reduce__(self) -> tuple:
        if self._in_use() is not None:
            raise TypeError("only an unused end of pair() can go to another process")
        return from_pair_end, (self.unused,)

    def __repr__(self) -> str:
        name = "an unused end of a pair" if self.endpoint is None else self.endpoint.name
        return f"<pinwire.Connection: {name}{', closed' if self.closed else ''}>"


def _to_attachment(connection: Connection, may_pickle: bool) -> object:
    return pair_end.export(connection.unused, may_pickle)


def _from_attachment(state: object, descriptors: list, may_pickle: bool) -> Connection:
    return from_pair_end(pair_end.rebuild(state, descriptors, may_pickle))


attachments.install(Connection, _to_attachment, _from_attachment)
