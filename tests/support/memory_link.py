"""Two channels joined in memory. Nothing moves until the test or its scheduler says so."""

import random
from collections import deque

from bare_channel import BULK, CLOSED, CONTROL, LOST, MESSAGES, OPEN, BareChannel

CAPACITIES = {MESSAGES: 20_000, CONTROL: 128, BULK: 40_000}  # small, so that each fills often
STATE = -1  # in place of a lane


class Half:
    """One side's view of the link.

    As over shared memory, a local link's lanes are read apart and the two sides share the outcome
    of a rendezvous. As over TCP, a remote link shows its frames and its end in one order.
    """

    def __init__(self, is_local):
        self.is_local, self.peer, self.slots = is_local, None, {}
        self.in_flight, self.arrived = deque(), deque()  # of the frames that come to this side
        self.unread = dict.fromkeys(CAPACITIES, 0)
        self.state, self.written = OPEN, []

    def has_room(self, lane, size):
        return self.peer.unread[lane] + size <= CAPACITIES[lane]

    def commit(self, lane, frame):
        self.peer.unread[lane] += len(frame)
        self.peer.in_flight.append((lane, frame))
        self.written.append(frame[0])

    def announce(self, state):
        self.peer.in_flight.append((STATE, state))

    def deliver(self, count):
        for _ in range(min(count, len(self.in_flight))):
            self.arrived.append(self.in_flight.popleft())

    def peer_state(self):
        while (entry := self._next(STATE)) is not None:
            self.arrived.remove(entry)
            self.state = self.state if self.state >= CLOSED else entry[1]
        return self.state

    def peek(self, lane):
        self.peer_state()
        entry = self._next(lane)
        return entry and entry[1]

    def consume(self, lane):
        entry = self._next(lane)
        self.arrived.remove(entry)
        self.unread[lane] -= len(entry[1])

    def _next(self, lane):
        for entry in self.arrived:
            if entry[0] == lane:
                return entry
            if not self.is_local:
                break
        return None


class Scheduler:
    """`sides` are the two channels, and `halves` their links."""

    def __init__(self, is_local, seed=0, eager_limit=1000, max_queued=8000):
        self.dice, self.halves = random.Random(seed), [Half(is_local), Half(is_local)]
        self.halves[0].peer, self.halves[1].peer = reversed(self.halves)
        self.sides = [BareChannel(half, is_local, eager_limit, max_queued) for half in self.halves]
        self.alive = [0, 1]

    def step(self):
        """Delays everything but one thing: a few frames arrive, or one side makes a pass."""
        side = self.dice.choice(self.alive)
        if self.dice.random() < 0.5:
            self.halves[side].deliver(self.dice.choice([1, 1, 2, 8]))
        else:
            self.sides[side].progress()

    def run(self, side):
        """One side takes all that has been sent to it, while the other stands still."""
        self.halves[side].deliver(len(self.halves[side].in_flight))
        for _ in range(4):
            self.sides[side].progress()

    def settle(self):
        """Runs until no frame is written any more."""
        written = None
        while written != (written := [len(half.written) for half in self.halves]):
            for side in 2 * self.alive:
                self.run(side)

    def kill(self, side):
        self.alive.remove(side)
        self.halves[side].announce(LOST)
