"""Sends and receives between two ranks, on the group's connections."""

import threading
from concurrent import futures
from contextlib import suppress
from datetime import timedelta

from torch import Tensor

import pinwire
from pinwire.torch._errors import PeerClosedError, timed_out, translate
from pinwire.torch._futures import Completer
from pinwire.torch._tensors import plain
from pinwire.torch._work import Work

_POLL_INTERVAL = 0.1  # seconds until a receive from any rank sees that it has been withdrawn


class Messages:
    def __init__(self, group: pinwire.Group, completer: Completer, timeout: timedelta) -> None:
        self.group, self.completer, self.timeout = group, completer, timeout
        self._searches: dict[int, futures.Future[int]] = {}  # the latest unfinished, by tag
        self._lock = threading.Lock()

    def send(self, tensor: Tensor, rank: int, tag: int) -> Work:
        try:
            request = self.group.connection(rank, timeout=self.timeout).isend(plain(tensor), tag)
        except pinwire.PinwireError as error:
            raise translate(error, rank) from None
        return _Transfer(self, tensor, request, rank, f"a send to rank {rank} with tag {tag}")

    def recv(self, tensor: Tensor, rank: int, tag: int) -> Work:
        target, partial = _target(tensor)
        try:
            conn = self.group.connection(rank, timeout=self.timeout)
            request = conn.irecv_into(target, tag, partial=partial)
        except pinwire.PinwireError as error:
            raise translate(error, rank) from None
        return _Transfer(self, tensor, request, rank, f"a receive from rank {rank} with tag {tag}")

    def recv_from_any(self, tensor: Tensor, tag: int) -> Work:
        """One target cannot be posted on several connections, so a thread watches them all."""
        target, partial = _target(tensor)
        found: futures.Future[int] = futures.Future()
        with self._lock:
            earlier, self._searches[tag] = self._searches.get(tag), found

        def receive() -> None:
            rank = None
            try:
                with suppress(futures.CancelledError):
                    if earlier is not None:  # receives with one tag are filled in their order
                        earlier.exception()
                claim = self._claim(tag, found)
                if found.set_running_or_notify_cancel() and claim is not None:
                    rank, message = claim
                    message.recv_into(target, partial=partial, timeout=self.timeout)
                    found.set_result(rank)
            except Exception as error:
                with suppress(futures.InvalidStateError):
                    found.set_exception(translate(error, rank))
            with self._lock:
                if self._searches.get(tag) is found:
                    del self._searches[tag]

        threading.Thread(target=receive, name="pinwire-recv", daemon=True).start()
        return _Search(self, tensor, found, tag)

    def _claim(self, tag: int, found: "futures.Future[int]") -> tuple[int, pinwire.Message] | None:
        """Waits for a message from any rank. Returns None if the receive is withdrawn first."""
        group, ranks = self.group, {}
        for rank in range(group.size):
            with suppress(pinwire.PeerClosedError):
                if rank != group.rank:
                    ranks[group.connection(rank, timeout=self.timeout)] = rank
        while ranks and not found.cancelled():
            loss = None
            for conn in pinwire.wait(list(ranks), _POLL_INTERVAL, tag=tag):
                try:
                    if not found.cancelled() and (message := conn.probe(tag, claim=True)):
                        return ranks[conn], message
                except pinwire.PeerClosedError:
                    del ranks[conn]
                except pinwire.PeerLostError as error:
                    loss = translate(error, ranks[conn])
            if loss is not None:
                raise loss
        if not ranks:
            raise PeerClosedError("no rank is left to receive from: all others have closed")
        return None


def _target(tensor: Tensor) -> tuple[Tensor, bool]:
    """As with gloo, a contiguous tensor takes a message of any shape that fits into it."""
    target = plain(tensor)
    return (target.view(-1), True) if target.is_contiguous() else (target, False)


class _Transfer(Work):
    def __init__(
        self, messages: Messages, tensor: Tensor, request: pinwire.Request, peer: int, name: str
    ) -> None:
        super().__init__([tensor], messages.completer)
        self._request, self._peer, self._name = request, peer, name
        self._timeout = messages.timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout or self._timeout
        try:
            try:
                self._request.wait(limit)
            except TimeoutError:
                if self._request.cancel():  # so that nobody writes to the tensor later
                    text = f"{self._name} did not end within {limit.total_seconds():g} s"
                    raise timed_out(text, [self._peer]) from None
                self._request.wait()
        except pinwire.PinwireError as error:
            raise translate(error, self._peer) from None
        return True

    def is_completed(self) -> bool:
        return self._request.done()

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank


class _Search(Work):
    def __init__(
        self, messages: Messages, tensor: Tensor, found: "futures.Future[int]", tag: int
    ) -> None:
        super().__init__([tensor], messages.completer)
        self._found, self._tag, self._timeout = found, tag, messages.timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = (timeout or self._timeout).total_seconds()
        if not futures.wait([self._found], seconds).done:
            self._found.cancel()
        if self._found.cancelled():
            raise timed_out(f"no rank sent a message with tag {self._tag} within {seconds:g} s", [])
        self._found.result()
        return True

    def is_completed(self) -> bool:
        return self._found.done()

    def _source_rank(self) -> int:
        self.wait()
        return self._found.result()

    source_rank = _source_rank
