"""How the survivors agree on one new group: a single decree of Paxos, as a state machine.

Every rank that has the group open is an acceptor, whether or not its user has called `shrink`. A
rank whose user has asks the lowest rank that answers to lead. The leader proposes the ranks that
have called, once all have or a timeout has come. A quorum is more than half of the ranks that are
not known to be gone, and a rank that is merely silent is never taken for gone.

Nothing here waits or reads a clock, so that tests can replay any order of events.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from pinwire._api.group.messages import (
    Accept,
    Accepted,
    Agreeing,
    Ballot,
    Closed,
    Decide,
    Membership,
    NoMajority,
    Ping,
    Pong,
    Prepare,
    Promise,
    Reject,
)

PING_INTERVAL = 0.2  # seconds
SILENCE = 1.0  # after so long without an answer, a rank is no longer waited for


@dataclass
class _Leadership:
    ballot: Ballot
    started: float
    asked: float  # when a rank last asked this one to lead
    repeat_at: float = 0
    promises: dict[int, Promise] = field(default_factory=dict)
    deadlines: dict[int, float] = field(default_factory=dict)  # of the ranks that are in `shrink`
    proposal: Membership | None = None
    accepted: set[int] = field(default_factory=set)


class Agreement:
    def __init__(
        self,
        rank: int,
        size: int,
        send: Callable[[int, Agreeing], object],
        is_gone: Callable[[int], bool],
        reserve: Callable[[], int],
    ) -> None:
        """`send` may lose or delay a message, and also has to carry those for this rank itself."""
        self._rank, self._size = rank, size
        self._send, self._is_gone, self._reserve = send, is_gone, reserve
        self.decision: Membership | None = None
        self.absent: tuple[int, ...] | None = None  # set when too few ranks have come
        self._closed: set[int] = set()
        self._promised: Ballot = (0, 0)
        self._highest: Ballot = (0, 0)
        self._offset = 0
        self._accepted: tuple[Ballot, Membership] | None = None
        self._leadership: _Leadership | None = None
        self._deadline: float | None = None
        self._heard: dict[int, float] = {}
        self._pinged: dict[int, tuple[float, bool]] = {}
        self._called_at = 0.0

    @property
    def is_active(self) -> bool:
        return self.decision is None and not (self._deadline is None and self._leadership is None)

    def start(self, now: float, timeout: float | None) -> None:
        """The user has called `shrink`."""
        self._deadline = now + (math.inf if timeout is None else timeout)
        self.absent, self._called_at = None, now
        self._pinged.clear()
        self.tick(now)

    def stop(self) -> None:
        self._deadline = None

    def silent_ranks(self, now: float) -> tuple[int, ...]:
        """Those that this rank has lately tried to reach, and has not heard from."""
        tried = self._living() if self._leadership else set(self._pinged) & set(self._living())
        return tuple(sorted(rank for rank in tried if not self._is_heard(rank, now)))

    def tick(self, now: float) -> None:
        if self.decision is None and self._deadline is not None:
            self._find_leader(now)
        if self._leadership is not None:
            self._lead(self._leadership, now)

    def receive(self, sender: int, message: Agreeing, now: float) -> None:
        self._heard[sender] = now
        if self.decision is not None:
            if isinstance(message, Ping | Prepare | Accept):
                self._send(sender, Decide(self.decision))
            return
        lead = self._leadership
        match message:
            case Ping(asks_to_lead):
                self._send(sender, Pong())
                if asks_to_lead:
                    self._on_request(sender, now)
            case Prepare(ballot) | Accept(ballot) if ballot < self._promised:
                self._send(sender, Reject(self._promised))
            case Prepare(ballot):
                if ballot > self._promised:  # two proposals must never share a segment
                    self._promised, self._offset = ballot, self._reserve()
                left = None if self._deadline is None else self._deadline - now
                self._send(sender, Promise(ballot, left, self._offset, self._accepted))
            case Accept(ballot, value):
                if ballot > self._promised:
                    self._promised, self._offset = ballot, self._reserve()
                self._accepted = ballot, value
                self._send(sender, Accepted(ballot))
            case Promise(ballot, left) if lead and ballot == lead.ballot:
                lead.promises[sender] = message
                if left is not None:
                    lead.deadlines[sender] = now + left
            case Accepted(ballot) if lead and ballot == lead.ballot:
                lead.accepted.add(sender)
            case Reject(promised) if lead and promised > lead.ballot:
                self._highest, self._leadership = max(self._highest, promised), None
            case Decide(value):
                self.decision, self._leadership = value, None
            case NoMajority(absent) if (
                self._deadline is not None and now >= self._deadline - SILENCE
            ):
                self.absent, self._deadline = absent, None
            case Closed():
                self._closed.add(sender)

    def _living(self) -> list[int]:
        ranks = range(self._size)
        return [rank for rank in ranks if rank not in self._closed and not self._is_gone(rank)]

    def _is_heard(self, rank: int, now: float) -> bool:
        return now - self._heard.get(rank, -math.inf) < SILENCE

    def _find_leader(self, now: float) -> None:
        """Pings the lowest ranks, twice as many each time, as far as the first that answers."""
        reach = 2 ** min(int((now - self._called_at) / PING_INTERVAL), 12)
        for rank in self._living()[:reach]:
            leads = self._is_heard(rank, now)
            last, led = self._pinged.get(rank, (-math.inf, False))
            if now - last >= PING_INTERVAL or leads != led:
                self._pinged[rank] = now, leads
                self._send(rank, Ping(leads))
            if leads:
                return

    def _on_request(self, sender: int, now: float) -> None:
        lead = self._leadership
        if lead is None:
            self._highest = max(self._highest, self._promised)[0] + 1, self._rank
            self._leadership = _Leadership(self._highest, now, now)
            return
        lead.asked = now
        if lead.proposal is None and sender in lead.promises and sender not in lead.deadlines:
            self._send(sender, Prepare(lead.ballot))  # its user has called since it promised

    def _lead(self, lead: _Leadership, now: float) -> None:
        if now - lead.asked > SILENCE:
            self._leadership = None
            return
        living = self._living()
        if lead.proposal is None:
            lead.proposal = self._propose(lead, living, now)
            if lead.proposal is not None:
                lead.started, lead.repeat_at = now, 0
        elif _is_quorum(lead.accepted, living) and (
            # A member that has accepted can pass the value on, however many others die.
            set(living) & set(lead.proposal.ranks) <= lead.accepted or now - lead.started > SILENCE
        ):
            self.decision, self._leadership = lead.proposal, None
            for rank in living:
                self._send(rank, Decide(lead.proposal))
            return
        if now >= lead.repeat_at:
            lead.repeat_at = now + min(max(now - lead.started, PING_INTERVAL), 5 * SILENCE)
            for rank in living:
                if lead.proposal is None and rank not in lead.promises:
                    self._send(rank, Prepare(lead.ballot))
                elif lead.proposal is not None and rank not in lead.accepted:
                    self._send(rank, Accept(lead.ballot, lead.proposal))

    def _propose(self, lead: _Leadership, living: list[int], now: float) -> Membership | None:
        if not set(living) <= lead.promises.keys() and now - lead.started < SILENCE:
            return None
        earlier = [one.accepted for one in lead.promises.values() if one.accepted is not None]
        if earlier and _is_quorum(set(lead.promises), living):
            return max(earlier, key=lambda accepted: accepted[0])[1]
        callers = [rank for rank in living if rank in lead.deadlines]
        overdue = [rank for rank in callers if lead.deadlines[rank] <= now]
        if len(callers) < len(living) and not overdue:
            return None
        if _is_quorum(set(callers), living):
            offsets = tuple(lead.promises[rank].offset for rank in callers)
            return Membership(int.from_bytes(os.urandom(8)) >> 1, tuple(callers), offsets)
        for rank in overdue:
            del lead.deadlines[rank]
            self._send(rank, NoMajority(tuple(sorted(set(living) - set(callers)))))
        return None


def _is_quorum(ranks: set[int], living: list[int]) -> bool:
    return 2 * len(ranks.intersection(living)) > len(living)
