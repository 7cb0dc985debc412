"""Promise 13: a queue against a list, while real processes are killed or stopped at every step."""

import itertools
import queue
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support.queue_users import descriptor_of
from support.stepping import Stepper

import pinwire.multiprocessing as mp

pytestmark = pytest.mark.unsanitized("a sanitizer multiplies the instructions to step through")

ROOT = Path(__file__).parents[2]
MAX_STEPS = 20  # `test_a_death_at_every_step` checks that this reaches the end of a call
STEPS = st.integers(0, MAX_STEPS)
OTHERS = st.lists(st.sampled_from(["put", "get"]), max_size=4)


class Model(RuleBasedStateMachine):
    @initialize(maxsize=st.sampled_from([0, 1, 3]))
    def make(self, maxsize):
        self.queue, self.maxsize = mp.Queue(maxsize), maxsize or 1000
        self.items, self.numbers = [], itertools.count(1)
        self.put()  # so that the blocks' pages are among those that a stepper watches
        self.get()

    def try_put(self, item):
        try:
            self.queue.put_nowait(item)
        except queue.Full:
            return None
        return item

    def try_get(self):
        try:
            return self.queue.get_nowait()
        except queue.Empty:
            return None

    @rule()
    def put(self):
        item = self.try_put(next(self.numbers))
        assert (item is None) == (len(self.items) == self.maxsize)
        self.items += [item] if item else []

    @rule()
    def get(self):
        assert self.try_get() == (self.items.pop(0) if self.items else None)

    def begin(self, call, steps):
        """Returns a child that is part way through a call, and its item if that has had effect."""
        item, fifo = next(self.numbers), self.queue._fifo
        work = (lambda: self.try_put(item)) if call == "put" else self.try_get
        child = Stepper(descriptor_of(self.queue), lambda: fifo.tags_taken_by(0), work)
        child.advance(steps)
        change = self.queue.qsize() - len(self.items)
        assert change in (0, 1 if call == "put" else -1)
        if change > 0:
            self.items.append(item)
        return child, item, item if change > 0 else self.items.pop(0) if change else None

    @rule(call=st.sampled_from(["put", "get"]), steps=STEPS)
    def kill(self, call, steps):
        child, _, _ = self.begin(call, steps)
        child.kill()

    @rule(call=st.sampled_from(["put", "get"]), steps=STEPS, others=OTHERS)
    def stop(self, call, steps, others):
        child, item, effect = self.begin(call, steps)
        had_no_chance = len(self.items) == (self.maxsize if call == "put" else 0)
        for other in others:
            getattr(self, other)()
        result = child.finish()
        if effect:
            assert result == effect
        elif result is None:
            assert had_no_chance or len(self.items) == (self.maxsize if call == "put" else 0)
        elif call == "put":
            self.items.append(item)
        else:
            assert result == self.items.pop(0)

    @invariant()
    def counts_agree(self):
        size = len(self.items)
        assert self.queue.qsize() == size <= self.maxsize
        assert (self.queue.empty(), self.queue.full()) == (size == 0, size == self.maxsize)

    def teardown(self):
        if hasattr(self, "queue"):
            self.cycle()
            self.queue.close()

    def cycle(self):
        """Enough traffic to reuse every block, those of the dead included."""
        for _ in range(3):
            for step in self.put, self.get:
                for _ in range(70):
                    step()


TestModel = Model.TestCase
TestModel.settings = settings(max_examples=8, stateful_step_count=8)


@pytest.mark.parametrize("call", ["put", "get"])
def test_a_death_at_every_step(call):
    sizes = []
    for steps in range(MAX_STEPS + 1):
        model = Model()
        model.make(0)
        model.put()
        child, _, _ = model.begin(call, steps)
        child.kill()
        sizes.append(len(model.items))
        model.teardown()
        if child.is_finished:
            break
    assert child.is_finished and len(sizes) > 4
    assert set(sizes) == {1, 2 if call == "put" else 0}


def test_a_short_run_of_random_kills_and_stops():
    command = [sys.executable, "-m", "stress.queues", "--events", "50"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "kills of a consumer" in done.stdout and "kills of a worker" in done.stdout
