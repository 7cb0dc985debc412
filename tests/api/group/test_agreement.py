"""The agreement of `shrink` on a network in memory, where a seed chooses every delay and death."""

import itertools
import random
from collections import defaultdict, deque

import pytest

from pinwire._api.group.agreement import Agreement

TIMEOUT = 3.0


class Network:
    """Messages between two ranks keep their order. Each rank learns of a death in its own time."""

    def __init__(self, size, seed):
        self.random, self.now, self.steps = random.Random(seed), 0.0, 0
        self.queues, self.dead, self.cut = defaultdict(deque), {}, set()
        offsets = itertools.count()
        self.ranks = [
            Agreement(
                rank,
                size,
                lambda to, message, rank=rank: self.queues[rank, to].append(message),
                lambda other, rank=rank: self.knows_dead(rank, other),
                lambda: next(offsets),
            )
            for rank in range(size)
        ]

    def reaches(self, first, second):
        return (first in self.cut) == (second in self.cut)

    def knows_dead(self, rank, other):
        return (
            other in self.dead and self.reaches(rank, other) and self.now >= self.dead[other][rank]
        )

    def kill(self, rank):
        self.dead[rank] = [self.now + self.random.uniform(0, 0.3) for _ in self.ranks]
        for (sender, _), queue in self.queues.items():
            while sender == rank and queue and self.random.random() < 0.5:
                queue.pop()  # it died before it had sent these

    def run(self, callers, events=None, seconds=TIMEOUT + 4):
        """`events` has functions by the number of the step before which they happen."""
        events, end = dict(events or {}), self.now + seconds
        starts = {rank: self.now + self.random.uniform(0, 0.05) for rank in callers}
        while self.now < end and (starts or any(one.is_active for one in self.alive().values())):
            events.pop(self.steps, lambda: None)()
            ready = [pair for pair, queue in self.queues.items() if queue and self.reaches(*pair)]
            if ready:
                sender, rank = self.random.choice(ready)
                message = self.queues[sender, rank].popleft()
                self.steps, self.now = self.steps + 1, self.now + 0.001
                if rank not in self.dead:
                    self.ranks[rank].receive(sender, message, self.now)
                    self.ranks[rank].tick(self.now)
                continue
            self.now += 0.05
            for rank, agreement in self.alive().items():
                if starts.get(rank, end) <= self.now:
                    agreement.start(self.now, TIMEOUT)
                starts = {one: at for one, at in starts.items() if one != rank or at > self.now}
                agreement.tick(self.now)
            starts = {one: at for one, at in starts.items() if one not in self.dead}

    def alive(self):
        return {rank: one for rank, one in enumerate(self.ranks) if rank not in self.dead}

    def decision(self, ranks=None):
        """What those ranks have agreed on. No other rank, dead or alive, has decided otherwise."""
        (decision,) = {self.ranks[rank].decision for rank in ranks or self.alive()}
        assert {one.decision for one in self.ranks} <= {decision, None}
        return decision


def length_of_a_run(size):
    network = Network(size, 0)
    network.run(range(size))
    assert network.decision().ranks == tuple(range(size))
    return network.steps


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_death_at_every_step(size):
    for victim, step in itertools.product(range(size), range(length_of_a_run(size))):
        network = Network(size, step)
        network.run(range(size), {step: lambda: network.kill(victim)})  # noqa: B023
        assert set(network.decision().ranks) >= set(network.alive())
        assert network.now < TIMEOUT


def test_two_deaths_at_every_pair_of_steps():
    steps = length_of_a_run(4)
    for first, gap in itertools.product(range(steps), range(1, steps, 2)):
        network = Network(4, 1000 * first + gap)
        one, other = network.random.choice([(0, 1), (0, 1), (1, 0), (0, 3), (2, 0)])
        kill = network.kill
        network.run(range(4), {first: lambda: kill(one), first + gap: lambda: kill(other)})  # noqa: B023
        assert set(network.decision().ranks) >= set(network.alive())


@pytest.mark.parametrize("cut", [{0}, {0, 1}, {3, 4}, {1, 4}])
def test_a_partition_at_every_step_never_gives_two_groups(cut):
    larger = set(range(5)) - cut
    for step in range(length_of_a_run(5)):
        network = Network(5, step)
        network.run(range(5), {step: lambda: network.cut.update(cut)})  # noqa: B023
        decision = network.decision(larger)
        assert set(decision.ranks) >= larger
        network.cut.clear()
        network.run(cut)
        assert network.decision() == decision


def test_a_partition_and_a_death_on_the_larger_side():
    for step in range(length_of_a_run(6)):
        network = Network(6, step)
        events = {step: lambda: network.cut.add(5), step + 3: lambda: network.kill(0)}  # noqa: B023
        network.run(range(6), events)
        assert set(network.decision(range(1, 5)).ranks) >= {1, 2, 3, 4}


def test_half_is_not_enough_until_the_others_come():
    network = Network(4, 0)
    network.cut = {2, 3}
    network.run(range(4))
    assert network.decision() is None
    assert [one.absent for one in network.ranks] == [(2, 3), (2, 3), (0, 1), (0, 1)]
    network.cut.clear()
    network.run(range(4))
    assert network.decision().ranks == (0, 1, 2, 3)


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_answers_but_has_not_called_is_waited_for_and_then_dropped(late):
    network = Network(3, 0)
    network.run({0, 1, 2} - {late})
    assert network.now > TIMEOUT and late not in network.decision({0, 1, 2} - {late}).ranks


def test_a_silent_host_with_the_lowest_ranks_is_passed_over_quickly():
    network = Network(20, 0)
    network.cut = set(range(8))
    network.run(range(8, 20))
    assert network.decision(range(8, 20)).ranks == tuple(range(8, 20))
