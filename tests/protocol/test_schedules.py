"""Cancellation, credit, closing and death, at each step of seeded schedules in memory."""

from collections import defaultdict

import numpy as np
import pytest
from support.memory_link import Scheduler
from support.rogue import CTS

SIZES = [8, 900, 900, 1001, 5000, 60_000, 150_000]
SEEDS = range(150)

pytestmark = pytest.mark.parametrize("is_local", [True, False], ids=["local", "remote"])


def message(number, size):
    """Every word of it says which message it is."""
    return np.full(size // 4, number, np.uint32)


class Traffic:
    """Random sends from side 0 and receives on side 1, on three tags."""

    def __init__(self, is_local, seed):
        self.scheduler = Scheduler(is_local, seed)
        self.dice, (self.sender, self.receiver) = self.scheduler.dice, self.scheduler.sides
        self.sends, self.receives = [], []

    def send(self):
        tag, array = self.dice.randrange(3), message(len(self.sends), self.dice.choice(SIZES))
        self.sends.append((tag, self.sender.send(array, tag)))

    def receive(self, tag=None):
        tag = self.dice.randrange(3) if tag is None else tag
        self.receives.append((tag, self.receiver.recv(message(2**32 - 1, max(SIZES)), tag)))

    def cancel(self, side, requests):
        if pending := [request for _, request in requests if request.result is None]:
            request = self.dice.choice(pending)
            if side.cancel(request):
                request.array[:] = 2**32 - 2  # it is the caller's again, and must stay so

    def run(self, steps, cancels):
        actions = [self.send, self.receive, *[self.scheduler.step] * 10]
        if cancels:
            actions.append(lambda: self.cancel(self.sender, self.sends))
            actions.append(lambda: self.cancel(self.receiver, self.receives))
        for _ in range(steps):
            self.dice.choice(actions)()

    def drain(self):
        for tag, _ in self.sends:
            self.receive(tag)
        self.scheduler.settle()

    def sent(self):
        return sorted(number for number, (_, one) in enumerate(self.sends) if one.result == "ok")

    def received(self):
        """The messages' numbers for each tag, in the order of the receives. Each must be whole."""
        numbers = defaultdict(list)
        for tag, request in self.receives:
            if request.result == "ok":
                number = int(request.array[0])
                sent_tag, send = self.sends[number]
                assert (sent_tag, send.nbytes) == (tag, request.nbytes)
                assert (request.array[: request.nbytes // 4] == number).all()
                numbers[tag].append(number)
            elif request.result == "cancelled":
                assert (request.array == 2**32 - 2).all()
        return numbers

    def all_received(self):
        return sorted(number for numbers in self.received().values() for number in numbers)


def test_messages_keep_their_order_within_a_tag_and_all_credit_returns(is_local):
    for seed in SEEDS:
        traffic = Traffic(is_local, seed)
        traffic.run(300, cancels=False)
        traffic.drain()
        assert traffic.all_received() == list(range(len(traffic.sends))), seed
        assert all(numbers == sorted(numbers) for numbers in traffic.received().values()), seed
        sender, receiver = traffic.sender.state, traffic.receiver.state
        assert receiver["charged"] == receiver["owed"] == 8000 - sender["credit"] <= 500, seed


def test_a_message_arrives_once_if_its_send_succeeded_and_otherwise_never(is_local):
    for seed in SEEDS:
        traffic = Traffic(is_local, seed)
        traffic.run(400, cancels=True)
        traffic.drain()
        assert {request.result for _, request in traffic.sends} <= {"ok", "cancelled"}, seed
        assert traffic.all_received() == traffic.sent(), seed
        assert traffic.sender.state["error"] == traffic.receiver.state["error"] == "ok", seed


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_at_any_step_ends_every_request_and_tears_no_message(is_local, victim):
    for steps in range(300):
        traffic = Traffic(is_local, steps // 100)
        traffic.run(steps, cancels=True)
        traffic.scheduler.kill(victim)
        traffic.scheduler.settle()
        survivor = traffic.scheduler.sides[1 - victim].state
        assert (survivor["pending"], survivor["error"]) == (0, "peer lost"), steps
        received = traffic.all_received()
        assert len(received) == len(set(received)), steps


def test_a_close_at_any_step_delivers_the_sends_that_were_posted(is_local):
    for steps in range(200):
        traffic = Traffic(is_local, steps // 100)
        traffic.run(steps, cancels=True)
        traffic.sender.stop_receiving()
        traffic.drain()
        assert traffic.sender.state["pending"] == 0, steps
        traffic.sender.end_stream()
        traffic.scheduler.settle()
        assert traffic.all_received() == traffic.sent(), steps
        assert traffic.receiver.state["pending"] == 0, steps
        assert traffic.receiver.state["error"] == "peer closed", steps


def test_a_receiver_that_closes_at_any_step_ends_every_send(is_local):
    for steps in range(200):
        traffic = Traffic(is_local, steps // 100)
        traffic.run(steps, cancels=True)
        traffic.receiver.stop_receiving()
        assert traffic.receiver.state["pending"] == 0, steps
        traffic.receiver.end_stream()
        traffic.scheduler.settle()
        assert traffic.sender.state["pending"] == 0, steps
        assert set(traffic.all_received()) <= set(traffic.sent()), steps


@pytest.mark.parametrize(("tag", "overtakes"), [(2, True), (1, False)])
def test_a_small_payload_overtakes_a_large_one_only_on_another_tag(is_local, tag, overtakes):
    scheduler = Scheduler(is_local)
    sender, receiver = scheduler.sides
    large = receiver.recv(message(0, 4 << 20), 1)
    small = receiver.recv(message(0, 100_000), tag)
    sender.send(message(1, 4 << 20), 1)
    sender.send(message(2, 100_000), tag)
    while small.result is None:
        scheduler.step()
    assert (small.array == 2).all()
    assert (large.array == 1).mean() < 0.25 if overtakes else large.result == "ok"


def test_only_a_remote_receiver_sends_each_cts_before_the_last_payload_has_landed(is_local):
    scheduler = Scheduler(is_local)
    sender, receiver = scheduler.sides
    for number in range(4):
        receiver.recv(message(0, 100_000), 1)
        sender.send(message(number, 100_000), 1)
    scheduler.run(1)
    assert scheduler.halves[1].written.count(CTS) == (1 if is_local else 4)


def test_an_empty_message_whose_first_receive_was_cancelled_goes_to_the_next(is_local):
    for seed in range(20):
        scheduler = Scheduler(is_local, seed)
        sender, receiver = scheduler.sides
        first, send = receiver.recv(message(0, 8), 1), sender.send(message(0, 0), 1, sync=True)
        scheduler.run(1)
        last = receiver.recv(message(0, 8), 1) if receiver.cancel(first) else first
        scheduler.settle()
        assert (send.result, last.result, last.nbytes) == ("ok", "ok", 0)


def test_a_large_message_that_is_wholly_here_outlives_a_failure_of_the_channel(is_local):
    scheduler = Scheduler(is_local, eager_limit=1 << 20, max_queued=1 << 21)
    sender, receiver = scheduler.sides
    sender.send(message(7, 200_000), 1)
    scheduler.settle()
    receiver.reject()
    request = receiver.recv(message(0, 200_000), 1)
    scheduler.run(1)
    assert request.result == "ok" and (request.array == 7).all()


def test_a_receive_far_behind_a_large_payload_is_cancelled_without_a_trace(is_local):
    scheduler = Scheduler(is_local)
    sender, receiver = scheduler.sides
    receives = [receiver.recv(message(0, 20 << 20), 1) for _ in range(2)]
    sends = [sender.send(message(1, 20 << 20), 1) for _ in range(2)]
    scheduler.run(1)
    assert receiver.cancel(receives[1])
    scheduler.settle()
    assert [send.result for send in sends] == ["ok", None]
