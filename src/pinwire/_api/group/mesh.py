"""The connections from this process to a job's other ranks, and the thread that looks after them.

The groups that are split or shrunk from one share its mesh, in which ranks keep their numbers.
Each group has its own connections for data and for the user. Those for control messages are shared.
"""

import dataclasses
import hmac
import os
import time
from collections import defaultdict, deque
from collections.abc import Generator
from enum import IntEnum
from typing import NamedTuple, Protocol

from pinwire._api.closing import Closer
from pinwire._api.connection import Connection
from pinwire._api.group import messages
from pinwire._api.group.bootstrap import Formed
from pinwire._api.group.dial import DialFailure, dial
from pinwire._api.group.messages import Control, Hello, Membership
from pinwire._api.wait import Waitable, wait
from pinwire._linux.poller import EventFd
from pinwire._log import log
from pinwire._options import Options
from pinwire._util.deadline import Deadline
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire._util.unpatched import RLock, select, start_thread
from pinwire.errors import ClosedError, PeerClosedError, PinwireError

TICK = 0.2  # seconds
_MAX_UNSENT = 256  # for each rank; the oldest go first, and the protocols repeat what they need
_FLUSH_TIMEOUT = 1.0
_CLOSE_TIMEOUT = 30.0


class Purpose(IntEnum):
    CONTROL = 0
    DATA = 1
    USER = 2


class Route(NamedTuple):
    purpose: int
    context: int
    rank: int


class Client(Protocol):
    """A group, as the mesh sees it. The mesh's lock is held during each call."""

    def on_message(self, rank: int, message: Control) -> None: ...
    def on_connection(self, route: Route, outcome: Connection | Exception) -> None: ...
    def on_loss(self, rank: int, is_clean: bool, is_needed: bool) -> None:
        """`is_needed` says that a collective of this group is waiting for a connection to it."""

    def tick(self) -> float:
        """Does what is due, and returns the seconds until it wants the next tick."""


class ReadyEvent(Waitable):
    """An eventfd that is ready until it has been cleared."""

    def __init__(self) -> None:
        self.event = EventFd()
        self._poller = select.poll()
        self._poller.register(self.event.watch(), select.POLLIN)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.event.watch())

    def _ready(self) -> bool:
        return bool(self._poller.poll(0))

    def _source(self) -> EventFd:
        return self.event


class Mesh:
    def __init__(self, rank: int, formed: Formed, options: Options) -> None:
        self.rank, self.entries, self.file = rank, formed.entries, formed.file
        may_pickle = all(entry.may_pickle for entry in formed.entries)
        # A rank's data also passes between other ranks, so one rank's wish holds for all.
        encrypt = any(entry.wants_encryption for entry in formed.entries)
        self.options = dataclasses.replace(
            options, authkey=formed.authkey, allow_pickle=may_pickle, encrypt=encrypt
        )
        self.lock, self.wakeup = RLock(), ReadyEvent()
        self._token, self._listener = formed.token, formed.listener
        self._clients: dict[int, Client] = {}
        # The groups that this process has closed, each with the one that it was shrunk to, if any.
        self._closed: dict[int, Membership | None] = {}
        self._early: dict[int, deque[tuple[int, Control]]] = {}  # for those that it has yet to make
        self._dials: dict[Route, Generator[None, None, Connection | DialFailure]] = {}
        self._dialled_at = 0.0
        self._greeting: list[Connection] = []
        self._links: dict[Route, Connection] = {}
        self._control: dict[Connection, int] = {}
        self._unsent: dict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=_MAX_UNSENT))
        self._closers: dict[Closer, tuple[Deadline, bool]] = {}  # and whether it is the user's
        self._gone: set[int] = set()
        self._has_thread = self._is_closed = False

    def add(self, context: int, client: Client) -> None:
        with self.lock:
            self._clients[context] = client
            for route, conn in list(self._links.items()):
                if route.context == context and route.purpose != Purpose.CONTROL:
                    client.on_connection(route, conn)
            for rank, message in self._early.pop(context, ()):
                client.on_message(rank, message)
            if not self._has_thread:
                start_thread(self._run, "pinwire-mesh")
                self._has_thread = True

    def remove(self, context: int, shrunk: Membership | None, has_crashed: bool) -> None:
        """Closes a group's connections and, after the last group, all else.

        It waits only until the peers' kernels have what was sent.
        """
        with self.lock:
            self._closed[context] = shrunk
            self._clients.pop(context, None)
            self._is_closed = not self._clients
            closing: dict[Connection, bool] = {}
            for route in [
                route for route in self._dials if self._is_closed or route.context == context
            ]:
                self._dials.pop(route).close()
            for route in [
                route for route in self._links if self._is_closed or route.context == context
            ]:
                conn = self._links.pop(route)
                if has_crashed and route.purpose == Purpose.USER:
                    conn._abort()
                elif route.purpose != Purpose.CONTROL:
                    closing[conn] = route.purpose == Purpose.USER
            if self._is_closed:
                self._listener.close()
                closing |= dict.fromkeys([*self._control, *self._greeting], False)
                self._control, self._greeting = {}, []
            closers = {
                Closer(conn._source()).__enter__(): conn for conn in closing if not conn.closed
            }
            for closer, conn in closers.items():
                self._closers[closer] = Deadline(_CLOSE_TIMEOUT), closing[conn]
            flushed = [closer for closer, conn in closers.items() if conn._source().idle]
            self.wakeup.event.ring()
        deadline = Deadline(_FLUSH_TIMEOUT)
        while any(closer in self._closers for closer in flushed) and deadline.left():
            with self.lock:
                self._finish_closing()
            time.sleep(0.0001)

    def is_gone(self, rank: int) -> bool:
        """Whether the rank is known to have died, or to have closed all its groups."""
        is_local = self.entries[rank].host == self.entries[self.rank].host
        return rank in self._gone or (is_local and self.file.is_dead(rank))

    def is_connected(self, rank: int) -> bool:
        return Route(Purpose.CONTROL, 0, rank) in self._links

    def connect(self, route: Route) -> None:
        """Begins to make the connection, unless it exists or is being made."""
        with self.lock:
            if route in self._links or route in self._dials or self._is_closed:
                return
            address, options = self.entries[route.rank].address, self.options
            if route.purpose == Purpose.CONTROL and address.startswith("tcp:"):
                transport = "socket" if options.transport == "auto" else options.transport
                options = dataclasses.replace(options, transport=transport)
            hello = messages.encode(Hello(self._token, route.purpose, route.context, self.rank))
            self._dials[route] = dial(address, options, hello, route.purpose == Purpose.USER)
            self._dialled_at = time.monotonic()
            self.wakeup.event.ring()

    def send(self, rank: int, context: int, message: Control) -> None:
        """Sends a control message without waiting. It is lost if the connection is."""
        with self.lock:
            if rank != self.rank and self.is_gone(rank):
                return
            self._unsent[rank].append(messages.encode((context, message)))
            if rank == self.rank:
                self.wakeup.event.ring()
            elif self.is_connected(rank):
                self._flush(rank)
            else:
                self.connect(Route(Purpose.CONTROL, 0, rank))

    def _flush(self, rank: int) -> None:
        conn = self._links[Route(Purpose.CONTROL, 0, rank)]
        for data in self._unsent.pop(rank, ()):
            with suppress(PinwireError):  # the thread finds the end of the connection
                conn.isend(data)

    def _run(self) -> None:
        pause = 0.0
        while not self._is_closed:
            items: list[Waitable] = [self.wakeup, self._listener, *self._greeting, *self._control]
            try:
                ready = wait(items, pause)
                with self.lock:
                    pause = self._serve(ready)
            except ClosedError:  # the last group was closed meanwhile, or the process is exiting
                time.sleep(0.001)
            except Exception:
                log.exception("%s: its thread met an error", self.options.name)
                time.sleep(TICK)
        while self._closers:
            time.sleep(0.005)
            with self.lock:
                self._finish_closing()

    def _serve(self, ready: list[Waitable]) -> float:
        for item in ready:
            if item is self.wakeup:
                self.wakeup.clear()
            elif item is self._listener:
                self._greeting.append(self._listener.accept(0))
            elif isinstance(item, Connection) and item in self._control:
                self._read(item)
            elif isinstance(item, Connection) and item in self._greeting:
                self._greet(item)
        for data in self._unsent.pop(self.rank, ()):
            self._deliver(self.rank, *messages.decode_control(data))
        for route in list(self._dials):
            self._advance(route)
        self._finish_closing()
        pause = min([TICK, *(client.tick() for client in list(self._clients.values()))])
        if self._dials or self._closers:  # these are polled, ever more slowly
            pause = min(pause, max((time.monotonic() - self._dialled_at) / 8, 0.0002), 0.05)
        return pause

    def _greet(self, conn: Connection) -> None:
        self._greeting.remove(conn)
        try:
            hello = messages.decode_hello(conn.recv(timeout=0))
            route = Route(Purpose(hello.purpose), hello.context, hello.rank)
            if not hmac.compare_digest(hello.token, self._token) or route.rank >= len(self.entries):
                raise ValueError("it is not a rank of this job")
            if route.purpose == Purpose.USER:
                # If both ranks dial at once, the higher one's connection is kept.
                yields = route in self._dials and self.rank > route.rank
                is_kept = not (yields or route in self._links or route.context in self._closed)
                conn.send(is_kept, timeout=0)
                if not is_kept:
                    return
                if route in self._dials:
                    self._dials.pop(route).close()
        except Exception as error:
            log.debug("%s refused a connection: %s", self.options.name, error)
            conn._abort()
        else:
            self._adopt(route, conn)

    def _advance(self, route: Route) -> None:
        outcome: Connection | DialFailure | Exception
        try:
            next(self._dials[route])
            return
        except StopIteration as done:
            outcome = done.value
        except Exception as error:
            outcome = error.with_traceback(None)
        self._dials.pop(route, None)
        if isinstance(outcome, Connection):
            self._adopt(route, outcome)
        elif isinstance(outcome, Exception):
            log.warning("%s cannot connect to rank %d: %s", self.options.name, route.rank, outcome)
            if client := self._clients.get(route.context):
                client.on_connection(route, outcome)
        elif outcome is not DialFailure.DECLINED:
            if outcome is DialFailure.GONE:
                self._gone.add(route.rank)
            self._unsent.pop(route.rank, None)
            self._report_loss(
                route.rank, False, route.context if route.purpose == Purpose.DATA else 0
            )
        elif route not in self._links:
            # Either its own connection is on its way, or it has closed the group and says so.
            self.send(route.rank, route.context, messages.Ping(False))

    def _adopt(self, route: Route, conn: Connection) -> None:
        if route.purpose == Purpose.CONTROL:
            self._control[conn] = route.rank
            self._links.setdefault(route, conn)
            self._flush(route.rank)
        elif route.context not in self._closed and self._links.setdefault(route, conn) is conn:  # noqa: SIM102
            if client := self._clients.get(route.context):
                client.on_connection(route, conn)

    def _read(self, conn: Connection) -> None:
        rank = self._control[conn]
        try:
            received = messages.decode_control(conn.recv(timeout=0))
        except TimeoutError:
            return
        except Exception as error:
            del self._control[conn]
            conn._abort()
            route = Route(Purpose.CONTROL, 0, rank)
            if self._links.get(route) is conn:
                del self._links[route]
            # Both ranks may have dialled, and the other connection may hold a last message.
            for other in [other for other, peer in self._control.items() if peer == rank]:
                self._links.setdefault(route, other)
                return
            self._report_loss(rank, isinstance(error, PeerClosedError))
        else:
            self._deliver(rank, *received)

    def _deliver(self, rank: int, context: int, message: Control) -> None:
        if client := self._clients.get(context):
            client.on_message(rank, message)
        elif context not in self._closed:
            self._early.setdefault(context, deque(maxlen=_MAX_UNSENT)).append((rank, message))
        elif isinstance(message, messages.Ping | messages.Prepare | messages.Accept):
            if shrunk := self._closed[context]:
                self.send(rank, context, messages.Decide(shrunk))
            self.send(rank, context, messages.Closed())

    def _report_loss(self, rank: int, is_clean: bool, needed_by: int = 0) -> None:
        for context, client in list(self._clients.items()):
            client.on_loss(rank, is_clean, context == needed_by)

    def _finish_closing(self) -> None:
        for closer, (deadline, is_users) in list(self._closers.items()):
            if closer.is_over() or not deadline.left():
                self._closers.pop(closer, None)
                try:
                    closer.__exit__(None, None, None)
                except (TimeoutError, PinwireError) as error:
                    reraise_interrupt(error)
                    if is_users:
                        log.warning("as its group closed: %s", error)
