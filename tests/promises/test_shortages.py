"""Running out of descriptors or memory raises with the sizes, and nothing is lost."""

import errno
import logging
import os
import resource
import signal
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support import leaks, seccomp
from support.peers import PATIENCE, eventually, unique_address
from support.stage import MIB, Flag, linger, pattern, same, status_bytes

import pinwire

LIMIT = 200


@contextmanager
def limited(kind, soft):
    old = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, old)


@contextmanager
def descriptors_left(count):
    taken = []
    with limited(resource.RLIMIT_NOFILE, LIMIT):
        with suppress(OSError):
            while True:
                taken.append(os.dup(0))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for fd in taken:
                os.close(fd)


def memory_left(size):
    return limited(resource.RLIMIT_DATA, status_bytes("VmData") + size)


def use_a_pair(_):
    near, far = pinwire.pair()
    with near, far:
        near.send("works")
        assert far.poll(PATIENCE) and far.recv() == "works"
        assert not far.poll(0.002)


def listen(_):
    with pinwire.listen(unique_address()) as listener, pytest.raises(TimeoutError):
        listener.accept(0.002)


def connect(address):
    with pinwire.connect(address) as conn:
        conn.send("works")


@pytest.mark.parametrize("action", [use_a_pair, listen, connect])
def test_each_shortage_of_descriptors_names_the_limit_and_leaks_nothing(wire, action):
    """Each count runs in a new process, so that the library's own start is short of them too."""
    address, worked = wire.listen().address, Flag()

    def attempt(count):
        with descriptors_left(count):
            try:
                action(address)
                worked.set()
            except OSError as error:
                assert error.errno == errno.EMFILE and str(LIMIT) in str(error), repr(error)
        action(address)
        held = leaks.descriptors()
        with descriptors_left(min(count, 4)), suppress(OSError):
            action(address)
        assert leaks.descriptors() == held

    for count in range(20):
        wire.fork(attempt, count).finish()
        if worked.is_set():
            break
    assert count > 0 and worked.is_set()


@pytest.mark.parametrize("count", range(4))
def test_a_listener_that_was_short_of_descriptors_recovers(wire, count):
    address, short, tried, freed = unique_address(), Flag(), Flag(), Flag()

    def serve():
        with pinwire.listen(address) as listener:
            with descriptors_left(count):
                short.set()
                tried.wait()
            freed.set()
            while True:
                with suppress(pinwire.PeerLostError), listener.accept() as conn:
                    if list(conn) == ["works"]:
                        return

    child = wire.fork(serve)
    short.wait()
    with pytest.raises(OSError, match=r"does not answer|run out of descriptors"):
        pinwire.connect(address, timeout=0.1)
    tried.set()
    freed.wait()
    connect(address)
    child.finish()


def test_open_connections_work_with_no_descriptor_left(wire):
    def transfer():
        near, far = wire.pair(cma="put")
        source = pattern(5 * MIB)
        with descriptors_left(0):
            near.isend(source)
            assert same(far.recv(timeout=PATIENCE), source)

    wire.fork(transfer).finish()


def test_a_peer_that_first_speaks_while_no_descriptor_is_left_is_seen_to_die(wire):
    def speak(conn):
        short.wait()
        conn.send("hello")
        linger()

    def listen():
        near, far = pinwire.pair()
        child = wire.fork(speak, far)
        far.close()
        near.poll()
        with descriptors_left(0):
            short.set()
            try:
                assert near.recv(timeout=PATIENCE) == "hello"
            finally:
                child.signal(signal.SIGKILL)
            with pytest.raises(pinwire.PeerLostError):
                near.recv(timeout=2)

    short = Flag()
    wire.fork(listen).finish()


@pytest.mark.parametrize(
    "kind", [np.array, bytes, lambda a: {"a": a}], ids=["array", "bytes", "dict"]
)
def test_a_message_that_does_not_fit_in_memory_stays_queued(wire, kind):
    source = pattern(80 * MIB)

    def receive(conn):
        with (
            memory_left(16 * MIB),
            pytest.raises(MemoryError, match=r"\b838860\d\d bytes|\b838861"),
        ):
            conn.recv()
        message = conn.recv()
        array = message["a"] if isinstance(message, dict) else np.frombuffer(message, np.uint8)
        assert same(array, source)

    conn, child = wire.spawn(receive)
    conn.send(kind(source))
    child.finish()


def test_an_eager_message_that_cannot_be_queued_waits_in_the_ring(wire):
    source = pattern(200 * MIB)

    def receive(conn):
        with memory_left(16 * MIB), pytest.raises(MemoryError, match=r"\d{9} bytes"):
            conn.recv(2)
        assert conn.recv(2) == "behind it"
        assert same(conn.recv(1), source)

    conn, child = wire.spawn(receive, eager_limit="1 GiB")
    conn.send(source, 1)
    conn.send("behind it", 2)
    child.finish()


def test_handlers_rest_while_a_message_is_stuck_and_go_on_afterwards(wire):
    def serve(conn):
        warnings = []
        logging.getLogger("pinwire").addFilter(lambda record: warnings.append(record.getMessage()))
        conn.on("echo", lambda value: value)
        with memory_left(16 * MIB):
            conn.send("ready")
            assert eventually(lambda: warnings)
            before = time.process_time()
            time.sleep(0.5)
            assert time.process_time() - before < 0.25
        assert len(warnings) == 1 and "handlers are held up" in warnings[0]
        conn.recv(2)

    conn, child = wire.spawn(serve, eager_limit="1 GiB")
    conn.recv()
    conn.send(pattern(200 * MIB), 1)
    assert conn.call("echo", 7, timeout=PATIENCE) == 7
    conn.send("done", 2)
    child.finish()


def test_a_wait_that_the_kernel_cannot_watch_for_raises(wire):
    def wait(conn):
        seccomp.deny(errno.ENOSPC, "epoll_ctl")
        with pytest.raises(OSError, match="max_user_watches"):
            pinwire.wait([conn], PATIENCE)

    _, child = wire.spawn(wait)
    child.finish()


def test_no_address_space_for_a_connection_gives_the_size(wire):
    def open_pair():
        use_a_pair(None)
        with (
            limited(resource.RLIMIT_AS, status_bytes("VmSize") + MIB),
            pytest.raises(MemoryError, match=r"\d{7} bytes"),
        ):
            pinwire.pair()
        use_a_pair(None)

    wire.fork(open_pair).finish()


def test_a_sandbox_without_memfd_says_so(wire):
    def open_pair():
        seccomp.deny(errno.ENOSYS, "memfd_create")
        with pytest.raises((OSError, pinwire.UnavailableError), match="memfd"):
            pinwire.pair()

    wire.fork(open_pair).finish()
