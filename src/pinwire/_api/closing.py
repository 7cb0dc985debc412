"""The one state machine by which threads, coroutines and the exit close an endpoint.

    open -> closing: no more receives, and the posted sends are being finished
         -> parting: the stream has ended, and a remote peer is to acknowledge it
         -> shut

Any number of callers may be closing at once, a signal handler too. None owns the work: each takes
whatever step is due. One that runs out of time raises, and leaves the rest to the others. The last
to leave shuts the endpoint in any case.
"""

from __future__ import annotations

import cython
from cython import NULL, cast
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.arguments import read_deadline
from cython.cimports.pinwire._api.endpoint import LINGER_STEP, MIN_LINGER, Endpoint
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol.progress import wait

from pinwire.errors import PeerLostError


def close(endpoint: Endpoint, timeout: object) -> None:
    deadline = read_deadline(timeout)
    closer = Closer(endpoint)
    with closer:
        closer.wait(deadline)


@cython.final
@cython.cclass
class Closer:
    """One caller's share of a close. Inside `with`, it waits until `is_over` or its timeout."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def __enter__(self) -> Closer:
        endpoint = self.endpoint
        if endpoint.generation != fork.generation:
            endpoint.release()
        elif not endpoint.shutting:
            # Count this closer first: the next step wakes threads whose errors would otherwise
            # abort the endpoint.
            self.has_joined = True
            endpoint.closers += 1
            endpoint.stop_receiving()
        return self

    def is_over(self) -> bool:
        endpoint = self.endpoint
        return not self.has_joined or endpoint.shutting or (endpoint.idle and endpoint.part(0))

    def wait(self, deadline: int64_t) -> cython.int:
        endpoint = self.endpoint
        if self.has_joined and wait.wait(endpoint, NULL, deadline):
            left: int64_t = 0
            while not endpoint.part(min(left, cast(int64_t, LINGER_STEP))):
                PyErr_CheckSignals()
                left = max(deadline, endpoint.parted_at + MIN_LINGER) - now()
                if left <= 0:
                    break
        return 0

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        endpoint = self.endpoint
        if not self.has_joined:
            return
        is_over = self.is_over()
        self.has_joined = False
        endpoint.closers -= 1
        if is_over or not endpoint.closers:
            endpoint.shut_down(endpoint.idle)
        if kind is not None:
            return
        unsent = endpoint.unsent if endpoint.shutting else endpoint.pending
        if unsent:
            raise TimeoutError(
                f"{endpoint.name} closed with {unsent} of its sends not yet received"
            )
        if endpoint.told_of_loss:
            return
        if endpoint.counters.lost_sends:
            raise PeerLostError(
                f"{endpoint.name}: the peer died, or gave up on an error, before it had received "
                f"{endpoint.counters.lost_sends} of the sends that close was finishing"
            )
        if not endpoint.delivered:
            raise TimeoutError(f"{endpoint.name} closed before the peer acknowledged what was sent")
