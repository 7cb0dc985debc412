"""Promises 6 to 8 for whole processes: importing, idling, and being killed."""

import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import namespaces, seccomp
from support.peers import PATIENCE, Child, eventually, in_thread, unique_address
from support.stage import MIB, pattern, same, shared, within

import pinwire

IMPORT = """
import os, signal, sys
import numpy

def state():
    status = open("/proc/self/status").read().splitlines()
    masks = [int(line.split()[1], 16) for line in status if line[:6] in "SigBlk SigIgn SigCgt"]
    # The C library takes two signals above 31 for itself when the first thread starts.
    masks = [mask & ~(3 << 31) for mask in masks]
    return masks, [signal.getsignal(number) for number in sorted(signal.valid_signals())]

def count(folder):
    return len(os.listdir(f"/proc/self/{folder}"))

before, threads, descriptors = state(), count("task"), count("fd")
import pinwire, pinwire.aio
assert (state(), count("task"), count("fd")) == (before, threads, descriptors)
assert not {"torch", "jax", "cupy", "click", "rich", "matplotlib"} & set(sys.modules)
maps = open("/proc/self/maps").read()
assert not [name for name in ("libcuda", "libhsa", "libnrt", "libfabric") if name in maps]

for number in range(20):
    listener = pinwire.listen(f"{sys.argv[1]}-{number}")
    near, far = pinwire.connect(listener.address), listener.accept()
    far.on("echo", lambda value: value)
    near.call("echo", bytes(1 << 20))
assert state() == before
assert count("task") <= threads + 4
"""


def test_import_and_use_leave_the_process_as_it_was():
    subprocess.run([sys.executable, "-c", IMPORT, unique_address()], check=True, timeout=PATIENCE)


def test_ptrace_policy_is_not_touched(wire):
    """A filter sees the attempt, even on a kernel that has no such policy."""

    def transfer():
        wire.pair()  # starts the threads, which are named through the same system call
        attempts = []
        seccomp.before_each("prctl", lambda: attempts.append(True))
        for cma in ("get", "put"):
            near, far = wire.pair(cma=cma)
            near.isend(pattern(MIB))
            assert far.recv_into(np.empty(MIB, np.uint8)).path == f"cma-{cma}"
        assert not attempts

    wire.fork(transfer).finish()


def test_a_broken_socket_raises_no_sigpipe(wire):
    def send_to_the_dead():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        near, far = pinwire.pair()
        far.close()
        with pytest.raises(pinwire.PeerClosedError):
            near.send(pattern(MIB))

    wire.fork(send_to_the_dead).finish()


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


@pytest.mark.parametrize("one_core", [False, True], ids=["all cores", "one core"])
def test_eight_readers_idle_and_then_wake_promptly_without_spinning(wire, one_core):
    def read(conn):
        conn.send("ready")
        delays = [time.monotonic() - sent for sent in conn]
        assert statistics.median(delays) < 0.025  # lost wake-ups would make it about 50 ms

    def load(action):
        before, start = [cpu_seconds(child.pid) for child in children], time.monotonic()
        action()
        used = max(
            cpu_seconds(child.pid) - then for child, then in zip(children, before, strict=True)
        )
        return used / (time.monotonic() - start)

    def trickle():
        for _ in range(70):
            time.sleep(0.01)
            for conn in conns:
                conn.send(time.monotonic())

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)] if one_core else cores)
    try:
        conns, children = zip(*[wire.spawn(read) for _ in range(8)], strict=True)
        assert [conn.recv() for conn in conns] == ["ready"] * 8
        assert load(lambda: time.sleep(1.5)) < 0.01
        assert load(trickle) < 0.05
    finally:
        os.sched_setaffinity(0, cores)
    for conn, child in zip(conns, children, strict=True):
        conn.close()
        child.finish()


@pytest.mark.parametrize("form", ["name", "file"])
def test_killing_everyone_at_random_leaves_nothing_and_the_name_works_again(wire, tmp_path, form):
    address = unique_address() if form == "name" else f"shm://{tmp_path}/door"
    echoes = shared(1, np.int64)

    def serve():
        with pinwire.listen(address) as listener, listener.accept() as conn:
            for message in conn:
                conn.send(message)

    def visit():
        with pinwire.connect(address) as conn:
            while True:
                conn.send(source)
                assert same(conn.recv(), source)
                echoes[0] += 1

    def restart_and_kill():
        namespaces.private_dev_shm(64_000_000)
        dice = random.Random(0)
        for round in range(50):
            before, children = echoes[0], [Child(serve), Child(visit)]
            if round % 5 == 4:
                assert eventually(lambda before=before: echoes[0] > before)
            time.sleep(dice.random() * 0.02)
            for child in children:
                child.stop()  # so that neither outlives the other
            for child in children:
                child.kill()
                child.finish(-signal.SIGKILL)
            assert not os.listdir("/dev/shm")
        assert address.removeprefix("shm://") not in Path("/proc/net/unix").read_text()
        pinwire.listen(address).close()

    source = pattern(300_000)
    wire.fork(restart_and_kill).finish()
    assert not os.listdir(tmp_path)


def test_one_of_four_producers_is_killed_partway_and_the_others_carry_on(wire):
    source = pattern(100 * MIB)

    def produce(conn):
        for _ in range(2):
            conn.send(source)

    def consume(conn):
        return [same(array.view(np.uint64), source.view(np.uint64)) for array in conn]

    def produce_for_ever(conn):
        while True:
            conn.send(source)

    doomed, victim = wire.spawn(produce_for_ever)
    others = [in_thread(consume, wire.spawn(produce)[0]) for _ in range(3)]
    target = np.zeros_like(source)
    while True:
        request = doomed.irecv_into(target)
        while not target[0]:
            time.sleep(0.0001)
        if not target[-30 * MIB]:
            break
        request.wait()
        target[:] = 0
    with within(1), pytest.raises(pinwire.PeerLostError, match=f"pid {victim.pid}"):
        victim.signal(signal.SIGKILL)
        request.wait()
        assert same(target, source)  # it can have finished just in time
        doomed.recv_into(target)
    assert [other.result(PATIENCE) for other in others] == [[True, True]] * 3
