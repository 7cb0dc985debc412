"""The schedules between hosts, run on simulated hosts: their results, and their costs."""

import math
from collections import Counter

import pytest

from pinwire._coll.schedules import Hypercube

HOSTS = [*range(1, 20), 100, 511, 512]


def simulate(schedules, blocks):
    """Runs the steps on each host's list of blocks, without buffering any message.

    Returns the number of steps that follow one another, and the most blocks that a host sent.
    """
    left, depth, sent = [list(steps) for steps in schedules], 0, Counter()
    while any(left):
        pairs = [
            (host, steps[0])
            for host, steps in enumerate(left)
            if steps and left[steps[0].host] and left[steps[0].host][0].host == host
        ]
        assert pairs, "a deadlock"
        messages = {host: blocks[host][step.send_from : step.send_to] for host, step in pairs}
        for host, step in pairs:
            wanted = range(step.receive_from, step.receive_to)
            for number, block in zip(wanted, messages[step.host], strict=True):
                blocks[host][number] = blocks[host][number] + block if step.reduces else block
            sent[host] += len(messages[host])
            left[host].pop(0)
        depth += 1
    return depth, max(sent.values(), default=0)


class Sum(tuple):
    """Hosts as a bit mask, with their count to show one that was added twice."""

    def __add__(self, other):
        return Sum((self[0] | other[0], self[1] + other[1]))


def cubes(hosts):
    return [Hypercube(host, hosts) for host in range(hosts)]


def allowed(hosts, factor, extra):
    return factor * int(math.log2(hosts)) + extra * (hosts.bit_count() > 1)


@pytest.mark.parametrize("hosts", HOSTS)
def test_the_reductions_count_every_host_once(hosts):
    everyone, corners = Sum((2**hosts - 1, hosts)), Hypercube(0, hosts).corners
    for name, count, factor in ("recursive_doubling", 1, 1), ("recursive_halving", corners, 2):
        blocks = [[Sum((1 << host, 1))] * count for host in range(hosts)]
        depth, sent = simulate([getattr(cube, name)() for cube in cubes(hosts)], blocks)
        assert blocks == [[everyone] * count] * hosts
        assert allowed(hosts, factor, 0) <= depth <= allowed(hosts, factor, 2)
    assert sent < (2 if hosts == corners else 3) * corners


@pytest.mark.parametrize("hosts", HOSTS)
def test_the_copies_reach_every_host_by_its_few_neighbours(hosts):
    blocks = [[host if host == block else None for block in range(hosts)] for host in range(hosts)]
    schedules = [cube.allgather() for cube in cubes(hosts)]
    assert simulate(schedules, blocks)[0] <= allowed(hosts, 1, 3)
    assert blocks == [list(range(hosts))] * hosts
    for root in range(0, hosts, 1 + hosts // 20 * 7):
        blocks, spread = (
            [[host] for host in range(hosts)],
            [c.broadcast(root) for c in cubes(hosts)],
        )
        assert simulate(spread, blocks)[0] <= allowed(hosts, 1, 2)
        assert blocks == [[root]] * hosts
        schedules = [first + second for first, second in zip(schedules, spread, strict=True)]
    for cube, steps in zip(cubes(hosts), schedules, strict=True):
        assert {step.host for step in steps + cube.recursive_halving()} == set(cube.neighbours())
        assert len(cube.neighbours()) <= allowed(hosts, 1, 1)
