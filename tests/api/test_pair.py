"""`pair()` is used like `multiprocessing.Pipe()`."""

import os
import pickle
import signal
import subprocess
import sys

import pytest
from support.payloads import LARGE, TINY, noise, same
from support.peers import PATIENCE, in_thread

import pinwire

# In an interpreter of its own, as two of the start methods leave a helper process behind.
PROGRAM = """
import multiprocessing, sys
import numpy as np, pinwire

def double(conn):
    for _ in range(2):
        conn.send(2 * conn.recv())

def fail(conn):
    conn.send(b"last")
    sys.exit(3)

def ignore(conn):
    pass

def start(function):
    ours, theirs = pinwire.pair(cma="put")
    process = multiprocessing.Process(target=function, args=(theirs,))
    process.start()
    theirs.close()
    return ours, process

def outcome(conn):
    try:
        return conn.recv(timeout=30)
    except pinwire.PinwireError as error:
        return type(error).__name__

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    started = [start(double), start(fail), start(ignore)]
    conn = started[0][0]
    for count in (3, 100_000):
        conn.send(np.arange(count))
        assert np.array_equal(conn.recv(), 2 * np.arange(count))
    print(*conn.stats()["received"]["paths"])
    for conn, _ in started:
        print(outcome(conn), outcome(conn))
    for _, process in started:
        process.join()
        print(process.exitcode, end="")
"""


@pytest.fixture
def ends(wire):
    return [wire.own(end) for end in pinwire.pair()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_end_goes_to_a_process(tmp_path, method):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        "inline cma-put",
        "PeerClosedError PeerClosedError",
        "b'last' PeerLostError",
        "PeerClosedError PeerClosedError",
        "030",
    ]


def test_an_end_goes_to_a_thread(ends):
    a, b = ends
    echoing = in_thread(lambda: [b.send(message) for message in b])
    for size in (TINY, LARGE):
        a.send(noise(size))
        assert same(a.recv(), noise(size))
    a.close()
    assert len(echoing.result(PATIENCE)) == 2


def test_threads_may_race_for_the_first_use(ends):
    a, b = ends
    for sending in [in_thread(a.send, bytes([number])) for number in range(8)]:
        sending.result(PATIENCE)
    assert {b.recv()[0] for _ in range(8)} == set(range(8))


def test_messages_wait_for_an_end_that_is_not_yet_in_use(wire, ends):
    a, b = ends
    a.send(b"early")
    send = a.isend(noise(LARGE))

    def receive():
        assert b.recv() == b"early"
        assert same(b.recv(), noise(LARGE))

    wire.fork(receive).finish()
    send.wait(PATIENCE)


def test_both_ends_go_to_children(wire, ends):
    a, b = ends

    def receive():
        assert [same(array, noise(LARGE)) for array in b] == [True]

    children = [wire.fork(receive), wire.fork(a.send, noise(LARGE))]
    for child in children:
        child.finish()


def test_an_end_belongs_to_the_first_process_that_uses_it(wire, ends):
    a, b = ends
    child = wire.fork(lambda: b.send(b.recv() * 2))
    a.send(b"x")
    assert a.recv() == b"xx"
    with pytest.raises(pinwire.ClosedError, match="first used"):
        b.send(b"mine")
    child.finish()
    assert list(a) == []  # although this process had a copy of the other end


def test_a_child_that_comes_second_gets_closed_error(wire, ends):
    a, b = ends

    def come_second(conn):
        conn.recv()
        with pytest.raises(pinwire.ClosedError, match="first used"):
            b.recv()

    conn, child = wire.spawn(come_second)
    b.send(b"first")
    conn.send(b"go")
    child.finish()
    b.send(b"second")
    assert [a.recv(), a.recv()] == [b"first", b"second"]


def test_closing_an_unused_end_drops_only_that_copy(wire, ends):
    a, b = ends
    wire.fork(lambda: (a.close(), b.close())).finish()
    assert not a.closed
    a.send(b"alive")
    assert b.recv() == b"alive"


def test_closing_the_only_copy_of_an_unused_end_ends_the_data(ends):
    a, b = ends
    b.close()
    assert b.closed
    with pytest.raises(pinwire.ClosedError):
        b.recv()
    with pytest.raises(pinwire.PeerClosedError):
        a.recv(timeout=PATIENCE)


def test_death_before_first_use_shows_once_every_copy_is_closed(wire, ends):
    a, b = ends
    wire.fork(lambda: os.kill(os.getpid(), signal.SIGKILL)).finish(-signal.SIGKILL)
    assert not a.poll()
    b.close()
    with pytest.raises(pinwire.PeerLostError):
        a.recv(timeout=PATIENCE)


def test_an_end_that_is_in_use_or_closed_cannot_be_handed_on(ends):
    a, b = ends
    a.send(b"used")
    b.close()
    with pytest.raises(TypeError, match="unused"):
        pickle.dumps(a)
    with pytest.raises(pinwire.ClosedError):
        pickle.dumps(b)
