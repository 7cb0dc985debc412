"""What connections on verbs pin and hold, and whom their keys serve."""

import ctypes
import os
import resource
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from support import fabric, leaks
from support.payloads import noise, same
from support.peers import PATIENCE, eventually
from support.stage import MIB

import pinwire


def move(near, far, source):
    target = np.empty_like(source)
    request = near.isend(source)
    far.recv_into(target, timeout=PATIENCE)
    request.wait(PATIENCE)
    assert same(target, source)


def with_limit(verbs, nbytes, function):
    """Runs `function(wire)` in a process that can lock only that much."""

    def run():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0
        with ExitStack() as cleanup:
            function(fabric.wire_for("fabric-verbs", cleanup))

    verbs.fork(run).finish()


@pytest.mark.parametrize("count", [pytest.param(4, marks=pytest.mark.quick), 64])
def test_each_peer_costs_under_2_mib_and_4_descriptors(verbs, count):
    def connect_all():
        with ExitStack() as cleanup:
            for _ in range(count):
                conn = cleanup.enter_context(pinwire.connect(listener.address, **verbs.options))
                conn.send(conn.recv())
                conn.recv()
            signal.pause()

    source, held = noise(MIB // 4), []
    listener = verbs.listen()
    before = fabric.pinned_bytes()
    verbs.fork(connect_all)
    for _ in range(count):
        conn = verbs.own(listener.accept(PATIENCE))
        conn.send(source, timeout=PATIENCE)
        assert same(conn.recv(timeout=PATIENCE), source)
        assert conn.stats()["fabric"]["bytes_read"] == source.nbytes
        # A connection has a timer only while it retries something, such as its second port.
        assert eventually(lambda: not leaks.descriptors()["anon_inode:[timerfd]"])
        held.append(leaks.descriptors())
        conn.send("next")
    pinned = fabric.pinned_bytes() - before
    added = held[-1] - held[0]
    each = added.total() / (count - 1)
    print(f"{count} peers: {pinned / MIB:.1f} MiB pinned, {each:.1f} descriptors for each: {added}")
    assert count * MIB < pinned < (count + 1) * 2 * MIB
    assert count < 64 or pinned < 128 * MIB
    assert each <= 4


def test_a_key_serves_one_peer(verbs):
    """A card honours a key only on the queue pairs of the key's protection domain."""

    def listed(kind):
        lines = subprocess.check_output(["rdma", "resource", "show", kind], text=True).splitlines()
        rows = [dict(zip(line.split()[::2], line.split()[1::2], strict=False)) for line in lines]
        return [row["pdn"] for row in rows if row.get("pid") in os.listdir("/proc/self/task")]

    source = noise(MIB)
    for _ in range(3):
        conn, _ = verbs.spawn(lambda conn: [None for _ in conn])
        conn.send(source, timeout=PATIENCE)
    domains = listed("qp")
    assert [domains.count(domain) for domain in set(domains)] == [2, 2, 2]
    assert sorted(listed("mr")) == sorted(domains)  # in each, the packets and the array


def test_idle_registrations_stay_under_half_of_the_limit(verbs):
    def check(wire):
        pairs = [wire.pair() for _ in range(3)]
        base, arrays = fabric.pinned_bytes(), [noise(MIB, seed) for seed in range(12)]
        for number, array in enumerate(arrays):
            move(*pairs[number % 3], array)
            assert fabric.pinned_bytes() - base <= 8 * MIB
        assert sum(far.stats()["fabric"]["bytes_read"] for _, far in pairs) == 12 * MIB

    with_limit(verbs, 16 * MIB, check)


@pytest.mark.quick
def test_the_usual_limit_of_8_mib_is_enough_for_any_message(verbs):
    def check(wire):
        near, far = wire.pair()
        for size in MIB, 9 * MIB:
            move(near, far, noise(size))
        assert far.stats()["fabric"]["bytes_read"] == MIB

    with_limit(verbs, 8 * MIB, check)


def test_too_low_a_limit_is_named_at_once(verbs):
    def check(wire):
        with pytest.raises(pinwire.UnavailableError, match="ulimit -l"):
            wire.pair()

    with_limit(verbs, MIB // 2, check)


def test_short_runs_are_copied_into_new_memory_and_not_registered(verbs):
    near, far = verbs.pair()
    message = [noise(4096, seed) for seed in range(100)]
    request = near.isend(message)
    assert all(map(same, far.recv(timeout=PATIENCE), message))
    request.wait(PATIENCE)
    assert far.stats()["fabric"]["bytes_read"] == 0
