"""This process's membership of one group: its connections, its news of faults, and its closing.

Within a host, faults spread through the segment. The lowest rank of each host passes them on to its
neighbours in the hypercube, and watches those for a death.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from pinwire._api import shutdown
from pinwire._api.connection import Connection
from pinwire._api.group.agreement import SILENCE, Agreement
from pinwire._api.group.failure import FailureReport, spell_ranks, with_ranks
from pinwire._api.group.inquiry import Inquiry
from pinwire._api.group.mesh import TICK, Mesh, Purpose, Route
from pinwire._api.group.messages import (
    Agreeing,
    Closed,
    Control,
    Decide,
    Late,
    Membership,
    Revoke,
    WhoIsLate,
)
from pinwire._api.wait import Waitable, wait
from pinwire._coll.call import FaultKind
from pinwire._coll.communicator import Communicator
from pinwire._coll.executor import Executor
from pinwire._coll.schedules import Hypercube
from pinwire._linux import fork
from pinwire._linux.poller import EventFd
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire.errors import ClosedError, GroupTimeoutError, PeerClosedError, PeerLostError

# Seconds from the loss of a neighbour until collectives fail. It may have finished the one that
# this rank is still in, and have left without a word.
_LOSS_DELAY = 0.3
_SHRINK_GRACE = 4 * SILENCE  # for the agreement itself, after the timeout


class _Condition(Waitable):
    def __init__(self, event: EventFd, test: Callable[[], object]) -> None:
        self._event, self._test = event, test

    def _ready(self) -> bool:
        return bool(self._test())

    def _source(self) -> EventFd:
        return self._event


class Member:
    def __init__(
        self, mesh: Mesh, context: int, world: list[int], offset: int, name: str, timeout: Timeout
    ) -> None:
        """`world` has each rank's number in the mesh. `offset` is that of this host's segment."""
        self.mesh, self.context, self.world, self.timeout = mesh, context, world, timeout
        self._ranks = {number: rank for rank, number in enumerate(world)}
        self.rank, self.size = self._ranks[mesh.rank], len(world)
        self.name = f"{name} (rank {self.rank} of {self.size})"
        by_host = defaultdict(list)
        for rank, number in enumerate(world):
            by_host[mesh.entries[number].host].append(rank)
        self.hosts = list(by_host.values())
        self.local = by_host[mesh.entries[mesh.rank].host]
        cube = Hypercube(self.hosts.index(self.local), len(self.hosts))
        is_lowest = self.rank == self.local[0]
        self._neighbours = [self.hosts[host][0] for host in cube.neighbours() if is_lowest]
        self.event, self._generation = EventFd(), fork.current_generation()
        wake_fd, done_fd = mesh.wakeup.event.watch(), self.event.watch()
        self.comm = Communicator(
            self.rank, self.hosts, world, mesh.file, offset, context, mesh.options, wake_fd
        )
        connect = self._connect = partial(
            _connect_for_data, mesh, context, world, self.rank, set(self.local)
        )
        self.executor = Executor(self.comm, mesh.options, self.name, timeout, connect, done_fd)
        self.failure = FailureReport(self.name, self.comm)
        self.connections: dict[Route, Connection] = {}
        self._unattached: dict[int, Connection] = {}
        self._errors: dict[int, Exception] = {}  # why there is no connection for the user
        self._told: object = None
        self._have_revoked: set[int] = set()
        self._losses: dict[int, tuple[float, int]] = {}
        self._inquiry: Inquiry | None = None
        self._agreement: Agreement | None = None
        self._has_crashed = self._has_told_dropped = False

    def start(self) -> None:
        """Begins to take messages, and connects to the neighbours. It may be called again."""
        with self.mesh.lock:
            shutdown.open_groups.add(self)
            self.mesh.add(self.context, self)
            self._connect(self._neighbours)
            for rank in self._neighbours:
                if rank > self.rank:
                    self.mesh.connect(Route(Purpose.CONTROL, 0, self.world[rank]))

    def derive_context(self, *words: object) -> int:
        digest = hashlib.sha256(repr((self.context, *words)).encode()).digest()
        return int.from_bytes(digest[:8]) >> 1

    def connection(self, rank: int, timeout: Timeout) -> Connection:
        route = Route(Purpose.USER, self.context, self.world[rank])

        def is_settled() -> bool:
            return route in self.connections or rank in self._errors or self.comm.is_closed

        if route not in self.connections:
            self._errors.pop(rank, None)
            self.mesh.connect(route)
            if not wait([_Condition(self.event, is_settled)], timeout):
                text = f"{self.name}: rank {rank} did not answer within {seconds_in(timeout)} s"
                raise with_ranks(GroupTimeoutError(text), [rank])
            self.executor.check_open()
        if route not in self.connections:
            raise self._errors.pop(rank)
        return self.connections[route]

    def agree(self, timeout: Timeout) -> Membership:
        """Takes part in `shrink`, and returns the new group."""
        deadline = Deadline(timeout)
        with self.mesh.lock:
            self.comm.revoke(FaultKind.RANK_SHRINKS, [self.rank], self.executor.calls + 1)
            self.tell_neighbours()
            agreement = self._agreeing()
            if not self.comm.is_dropped:
                agreement.start(time.monotonic(), deadline.left())
            self.mesh.wakeup.event.ring()

        def is_over() -> object:
            has_ended = self.comm.is_closed or self.comm.is_dropped
            return has_ended or agreement.decision or agreement.absent is not None

        try:
            left = deadline.left()
            wait([_Condition(self.event, is_over)], None if left is None else left + _SHRINK_GRACE)
        finally:
            with self.mesh.lock:
                silent = agreement.silent_ranks(time.monotonic())
                agreement.stop()
                self._on_agreement()
        self.executor.check_open()
        decision = agreement.decision
        if self.comm.is_dropped or (decision is not None and self.rank not in decision.ranks):
            raise ClosedError(
                f"{self.name}: the others have shrunk the group without this rank, which did not "
                "call shrink in time"
            )
        if decision is None:
            absent = silent if agreement.absent is None else agreement.absent
            text = (
                f"{self.name}: shrink needs more than half of the ranks that are not known to be "
                f"dead, and {spell_ranks(absent)} did not come within {seconds_in(timeout)} s"
            )
            raise with_ranks(GroupTimeoutError(text), absent)
        # A call that waits for a dropped rank must not write to its arrays when that rank comes.
        self.comm.revoke(FaultKind.RANK_SHRINKS, [self.rank], self.comm.finished + 1)
        self.tell_neighbours()
        self.executor.finish_posted()
        return decision

    def close(self, has_crashed: bool) -> None:
        if self._generation != fork.current_generation():
            shutdown.open_groups.discard(self)
            return
        with self.mesh.lock:
            if not self.comm.is_closed:
                self._has_crashed = has_crashed
                self.comm.close(has_crashed)
            self.tell_neighbours()
        self.event.ring()
        self._leave()

    def _leave(self) -> None:
        """The rest of closing. If another thread is in a collective, a tick does it."""
        if not self.executor.stop():
            return
        with self.mesh.lock:
            self.failure.detach()
            if not self.comm.has_left:
                self.comm.leave()
            decision = None if self._agreement is None else self._agreement.decision
        self.event.ring()
        self.mesh.remove(self.context, decision, self._has_crashed)
        shutdown.open_groups.discard(self)

    def tell_neighbours(self) -> None:
        with self.mesh.lock:
            fault = self.comm.known_fault() if self._neighbours else None
            if fault is not None and fault != self._told and not self.comm.has_left:
                self._told = fault
                for rank in self._neighbours:
                    self._send(rank, Revoke(*fault))

    def tick(self) -> float:
        if self.comm.is_closed:
            self._leave()
            return 0.01
        now = time.monotonic()
        self._attach()
        for rank, (due, kind) in list(self._losses.items()):
            if now >= due and self._losses.pop(rank) and rank not in self._have_revoked:
                self.comm.revoke(kind, [rank], self.comm.finished + 1)
        self._inquire(now)
        self.tell_neighbours()
        agreement = self._agreement
        if agreement is not None and agreement.is_active and not self.comm.is_dropped:
            agreement.tick(now)
            self._on_agreement()
        self.executor.tick()
        is_busy = self._losses or self._inquiry or (agreement is not None and agreement.is_active)
        return 0.02 if is_busy else TICK

    def on_message(self, number: int, message: Control) -> None:
        rank = self._ranks.get(number)
        if rank is None:
            return
        match message:
            case Revoke(kind, ranks, first_call):
                self._have_revoked.add(rank)
                self.comm.revoke(kind, ranks, first_call)
            case WhoIsLate(call):
                self._send(rank, Late(call, self.comm.late_ranks(call)))
            case Late(call, ranks):
                if self._inquiry is not None and self._inquiry.call == call:
                    self._inquiry.receive(rank, ranks)
            case _:
                if isinstance(message, Closed):
                    self._fail_connection(rank, True)
                self._agreeing().receive(rank, message, time.monotonic())
                self._on_agreement()

    def on_connection(self, route: Route, outcome: Connection | Exception) -> None:
        rank = self._ranks.get(route.rank)
        if rank is None:
            return
        if isinstance(outcome, Connection):
            self.connections[route] = outcome
            outcome._source().label = f"{self.name}: the connection to rank {rank}"
            if route.purpose == Purpose.DATA:
                self._unattached[rank] = outcome
                self._attach()
        elif route.purpose == Purpose.USER:
            self._errors[rank] = outcome
        else:
            self.comm.revoke(FaultKind.RANK_GAVE_UP, [self.rank], self.comm.finished + 1)
        self.event.ring()

    def _attach(self) -> None:
        """A collective needs the control connection too, or a fault after it could go untold."""
        for rank in list(self._unattached):
            if rank not in self._neighbours or self.mesh.is_connected(self.world[rank]):
                self.comm.attach(rank, self._unattached.pop(rank)._source())

    def on_loss(self, number: int, is_clean: bool, is_needed: bool) -> None:
        rank = self._ranks.get(number)
        if rank is None:
            return
        self._fail_connection(rank, is_clean)
        if is_needed or rank in self._neighbours:
            kind = FaultKind.RANK_CLOSED if is_clean else FaultKind.RANK_LOST
            self._losses.setdefault(rank, (time.monotonic() + _LOSS_DELAY, kind))

    def _fail_connection(self, rank: int, is_clean: bool) -> None:
        if is_clean or self.comm.has_closed(rank):
            error: PeerClosedError | PeerLostError
            error = PeerClosedError(f"{self.name}: rank {rank} has closed the group")
        else:
            error = PeerLostError(f"{self.name}: rank {rank} has died, or has closed the group")
        self._errors[rank] = with_ranks(error, [rank])
        self.event.ring()

    def _send(self, rank: int, message: Control) -> None:
        self.mesh.send(self.world[rank], self.context, message)

    def _inquire(self, now: float) -> None:
        call = self.comm.overdue
        if self._inquiry is None or self._inquiry.call != call:
            self._inquiry = None
            if not call or not self.comm.claim_inquiry(call):
                return
            others = [host for host in self.hosts if host is not self.local]
            self._inquiry = Inquiry(call, self.comm.late_ranks(call), others, self._send, now)
        if (late := self._inquiry.tick(now)) is not None:
            self.comm.revoke(FaultKind.RANK_LATE, late, call)
            self._inquiry = None

    def _agreeing(self) -> Agreement:
        if self._agreement is None:
            mesh, world, context, count = self.mesh, self.world, self.context, len(self.local)

            def send(rank: int, message: Agreeing) -> None:
                mesh.send(world[rank], context, message)

            self._agreement = Agreement(
                self.rank,
                self.size,
                send,
                lambda rank: mesh.is_gone(world[rank]),
                lambda: mesh.file.reserve(count),
            )
        return self._agreement

    def _on_agreement(self) -> None:
        agreement = self._agreement
        if agreement is None or (agreement.decision is None and agreement.absent is None):
            return
        if agreement.decision is not None and not self._has_told_dropped:
            # A stopped rank takes no new connection, so each survivor tells those that it can.
            self._has_told_dropped, members = True, set(agreement.decision.ranks)
            self.comm.mark_dropped(members)
            for rank in set(range(self.size)) - members:
                if self.mesh.is_connected(self.world[rank]):
                    self._send(rank, Decide(agreement.decision))
        self.event.ring()


def _connect_for_data(
    mesh: Mesh,
    context: int,
    world: list[int],
    own: int,
    settled: set[int],
    ranks: Iterable[int],
) -> None:
    """Both ranks of a pair know that they need a connection, so only the higher one dials."""
    for rank in set(ranks) - settled:
        if rank < own:
            mesh.connect(Route(Purpose.DATA, context, world[rank]))
        settled.add(rank)
