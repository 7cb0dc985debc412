"""Both cores copying a large shared window: one from its mapping, and the other by a put."""

import errno
import itertools
import signal
import time

import numpy as np
import pytest
from support import rogue as r
from support import seccomp
from support.peers import PATIENCE, eventually
from support.rogue import CONTROL, Rogue, note
from support.stage import MIB, Flag, linger, pattern, same
from support.windows import in_memory

import pinwire

MAPPED_SPLIT = 8
SHAPE = (32, MIB)


def spawn(wire, action, **options):
    """`action(number)` runs at the door of each of the owner's process_vm_writev."""

    def own(conn):
        calls = itertools.count(1)
        seccomp.before_each("process_vm_writev", lambda: action(next(calls)))
        conn.send(conn.expose(in_memory(rows(), "shared")).key)
        idle.set()  # a call that waited for the lock, with the GIL, would hold up the action
        linger()

    idle = Flag()
    conn, child = wire.spawn(own, **options)
    idle.wait()
    return conn, conn.open_window(conn.recv(timeout=PATIENCE)), child


def rows():
    return pattern(32 * MIB).reshape(SHAPE)


def read_all(remote):
    target = np.zeros(SHAPE, np.uint8)
    return remote.read(target, timeout=PATIENCE).path == "mapped" and same(target, rows())


def read_until(remote, flag):
    """The reader takes back a share that the owner has not had the time to start."""
    deadline = time.monotonic() + PATIENCE
    while not flag.is_set():
        assert read_all(remote) and time.monotonic() < deadline


def test_the_owner_writes_some_of_the_rows(wire):
    wrote = Flag()
    _, remote, _ = spawn(wire, lambda _: wrote.set())
    read_until(remote, wrote)


@pytest.mark.parametrize("call", [1, 2], ids=["at once", "later"])
def test_the_reader_copies_what_the_owner_may_not_write(wire, call):
    def deny(number):
        if number == call:
            seccomp.deny(errno.EPERM, "process_vm_writev")
            denied.set()

    denied = Flag()
    conn, remote, _ = spawn(wire, deny)
    read_until(remote, denied)
    assert read_all(remote) and read_all(remote)
    assert conn.stats()["fallbacks"] == {}


@pytest.mark.parametrize("end", ["owner", "reader"])
def test_an_end_without_cma_is_never_asked_to_put(wire, end):
    wrote = Flag()
    owner, reader = ("off", "auto") if end == "owner" else ("auto", "off")
    _, remote, _ = spawn(wire, lambda _: wrote.set(), cma=reader, far={"cma": owner})
    assert all(read_all(remote) for _ in range(4)) and not wrote.is_set()


@pytest.mark.parametrize("ending", ["resumes", "dies"])
def test_an_owner_stopped_inside_its_share(wire, ending):
    def stop(number):
        if number == 1:
            stopped.set()
            signal.raise_signal(signal.SIGSTOP)

    stopped, target = Flag(), np.zeros(SHAPE, np.uint8)
    _, remote, child = spawn(wire, stop)
    while not stopped.is_set():
        request = remote.iread(target)
        assert eventually(lambda: stopped.is_set() or request.done())  # noqa: B023
    child.stop()
    if ending == "dies":
        child.kill()
        with pytest.raises(pinwire.PeerLostError):
            request.wait(PATIENCE)
        return
    assert request.cancel()
    target[...] = 0
    child.resume()
    assert read_all(remote) and not target.any()


@pytest.mark.parametrize(
    "share",
    [{"value": 0}, {"value": -1}, {"value": MIB + 1}, {"offset": 1, "value": MIB}],
    ids=["empty", "negative", "too long", "past the end"],
)
def test_a_share_outside_the_message_is_a_protocol_error(wire, share):
    with Rogue(wire.listen()) as peer:
        request = peer.victim.isend(pattern(MIB))
        peer.write(CONTROL, note(r.CTS, method=MAPPED_SPLIT, **share))
        with pytest.raises(pinwire.ProtocolError, match="past the end"):
            request.wait(PATIENCE)
