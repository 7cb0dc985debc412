"""Which methods the tuner chooses. Eager sends of these sizes are never timed for real."""

import pytest
from bare_tuner import BareTuner
from support.stage import MIB


@pytest.fixture
def apart(wire):
    """Runs a function in a child, so that the timings which it shares end with it."""
    return lambda function: wire.fork(function).finish()


@pytest.mark.parametrize("nbytes", [MIB, 64 * MIB])
def test_it_starts_with_the_guess_and_then_finds_the_fastest(apart, nbytes):
    def check():
        chosen = BareTuner().run({3: 2, 0: 4, 1: 1}, 100, nbytes)
        assert chosen[:16] == [3] * 16 and chosen[-50:] == [1] * 50

    apart(check)


def test_a_likely_method_is_tried_early_and_once(apart):
    def check():
        chosen = BareTuner().run({3: 2, 0: 4, 1: 1}, 16, 64 * MIB, likely=[3, 0])
        assert chosen == [3] * 3 + [0] + [3] * 12
        chosen = BareTuner().run({3: 2, 0: 4, 1: 1}, 16, 16 * MIB, likely=[3, 1])
        assert chosen == [3] * 3 + [1] * 13

    apart(check)


@pytest.mark.parametrize("slower", [1, 2, 5])
def test_trials_cost_little(apart, slower):
    def check():
        costs = {0: 10, 1: 11 * slower, 2: 12 * slower, 3: 13 * slower}
        chosen = BareTuner().run(costs, 10_000, MIB)
        assert sum(costs[method] for method in chosen) < 1.04 * 10 * len(chosen)
        assert set(chosen[-2000:]) == set(costs)

    apart(check)


def test_it_follows_a_change(apart):
    def check():
        tuner = BareTuner()
        tuner.run({0: 1, 1: 2}, 100, MIB)
        assert tuner.run({0: 5, 1: 2}, 10, MIB)[-5:] == [1] * 5
        assert tuner.run({0: 1, 1: 2}, 1100, MIB)[-50:].count(0) >= 48

    apart(check)


def test_a_new_connection_starts_from_what_the_others_have_learnt(apart):
    def check():
        costs, first = {0: 2, 1: 1}, BareTuner()
        for _ in range(15):
            BareTuner().run(costs, 4, MIB)
        assert first.run(costs, 10, MIB) == [1] * 10
        assert BareTuner().run({2: 3, 0: 2}, 1, MIB) == [2]
        BareTuner().run({0: 1, 1: 9}, 100, MIB)
        assert first.run(costs, 10, MIB) == [1] * 10

    apart(check)


def test_sizes_and_layouts_are_timed_apart(apart):
    def check():
        tuner = BareTuner()
        cases = [
            (size * MIB, size * runs) for size in (1, 2, 4, 8, 16, 32) for runs in (1, 32, 4096)
        ]
        for _ in range(60):
            chosen = [
                tuner.run({0: 10 * number + 2, 1: 10 * number + 1 + number % 2 * 9}, 1, *case)[0]
                for number, case in enumerate(cases)
            ]
        assert sum(method == 1 - number % 2 for number, method in enumerate(chosen)) >= 16

    apart(check)
