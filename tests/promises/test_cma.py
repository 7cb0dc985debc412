"""Cross-memory attach when the kernel refuses it, and when the peer stops at the worst moment."""

import errno
import itertools
import logging.handlers
import os
import signal

import numpy as np
import pytest
from support import seccomp
from support.peers import PATIENCE, in_thread
from support.stage import MIB, linger, pattern, same, within

import pinwire
from pinwire._api import reports

CALLS = {"get": "process_vm_readv", "put": "process_vm_writev"}


def paths(conn, direction):
    return {name: tally["messages"] for name, tally in conn.stats()[direction]["paths"].items()}


def record_warnings():
    reports._warned.clear()  # this child's parent may have warned already
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("pinwire").addHandler(handler)
    return handler.buffer


@pytest.mark.parametrize(("code", "words"), [(errno.EPERM, "permitted"), (errno.ENOSYS, "absent")])
def test_refused_cma_costs_one_log_line_and_no_data(wire, code, words):
    source = pattern(64 * MIB)

    def receive(conn):
        seccomp.deny(code, *CALLS.values())
        warnings = record_warnings()
        for number in range(100):
            array = conn.recv()
            assert array[0] == array[-1] == number
            assert number % 25 or same(array[1:-1], source[1:-1])
        assert paths(conn, "received") == {"stream": 100}
        assert [words in record.getMessage() for record in warnings] == [True]

    conn, child = wire.spawn(receive)
    for number in range(100):
        source[0] = source[-1] = number
        conn.send(source)
    child.finish()


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("kin", ["parent and child", "siblings"])
@pytest.mark.parametrize("denied", [0, 1])
def test_each_direction_is_probed_for_real(wire, way, kin, denied):
    def exchange(side):
        if side == denied:
            seccomp.deny(errno.EPERM, *CALLS.values())
        with ends[side] as conn:
            # The receiver makes the call for a get, and the sender for a put.
            for caller, path in [(1 - denied, f"cma-{way}"), (denied, "stream")]:
                if (side == caller) == (way == "put"):
                    conn.send(source)
                else:
                    status = conn.recv_into(np.zeros_like(source))
                    assert status.path == path and same(status.value, source)

    def parent():
        child = wire.fork(exchange, 1)
        exchange(0)
        child.finish()

    ends, source = pinwire.pair(cma=way), pattern(3 * MIB)
    if kin == "siblings":
        children = [wire.fork(exchange, side) for side in (0, 1)]
    else:
        children = [wire.fork(parent)]
    for end in ends:
        end.close()
    for child in children:
        child.finish()


@pytest.mark.parametrize("way", CALLS)
def test_a_refusal_halfway_finishes_by_streaming_and_spares_other_peers(wire, way):
    source = pattern(9 * MIB)

    def copier(conn):
        calls = itertools.count(1)
        seccomp.before_each(
            CALLS[way], lambda: next(calls) == 3 and seccomp.deny(errno.EPERM, CALLS[way])
        )
        honest(conn)

    def honest(conn):
        for _ in range(2):
            assert conn.send(source) is None if way == "put" else same(conn.recv(), source)

    for function, path in [(copier, "stream"), (honest, f"cma-{way}")]:
        conn, child = wire.spawn(function, cma=way)
        for _ in range(2):
            assert conn.send(source) is None if way == "get" else same(conn.recv(), source)
        assert paths(conn, "sent" if way == "get" else "received") == {path: 2}
        child.finish()


def stop_before(syscall_name, number):
    """This process stops as it enters its `number`th such call, and makes it on resuming."""
    calls = itertools.count(1)
    seccomp.before_each(
        syscall_name, lambda: next(calls) == number and signal.raise_signal(signal.SIGSTOP)
    )


def await_stop(child):
    assert os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED).si_code == os.CLD_STOPPED


@pytest.mark.parametrize("call", [2, 3], ids=["first step", "last step"])
def test_a_sender_that_gives_up_during_a_pull_delivers_no_torn_bytes(wire, call):
    def receive(conn):
        stop_before("process_vm_readv", call)  # the first call is the probe
        assert same(conn.recv(), pattern(4 * MIB, 2))
        assert conn.stats()["fallbacks"] == {}

    conn, child = wire.spawn(receive, cma="get")
    source = pattern(4 * MIB, 1)
    request = conn.isend(source)
    await_stop(child)
    assert request.cancel()
    source[:] = 0
    child.resume()
    conn.send(pattern(4 * MIB, 2))
    child.finish()


def test_a_sender_that_dies_during_a_pull_delivers_nothing(wire):
    def receive():
        conn, sender = wire.spawn(lambda conn: conn.send(pattern(4 * MIB)), cma="get")
        calls = itertools.count(1)
        seccomp.before_each("process_vm_readv", lambda: next(calls) == 3 and sender.kill())
        with pytest.raises(pinwire.PeerLostError):
            conn.recv()

    wire.fork(receive).finish()


@pytest.mark.parametrize("call", [1, 2], ids=["first step", "halfway"])
@pytest.mark.parametrize("ending", ["timeout", "cancel", "close", "another receive"])
def test_a_put_that_resumes_after_the_receive_ended_writes_nothing(wire, call, ending):
    source = pattern(5 * MIB)

    def send(conn):
        stop_before("process_vm_writev", call)
        if ending == "close":
            with pytest.raises(pinwire.PeerClosedError):
                conn.send(source)
        else:
            conn.send(source)

    conn, child = wire.spawn(send, cma="put")
    target = np.zeros_like(source)
    request = conn.irecv_into(target)
    await_stop(child)
    assert target.any() == (call == 2)
    if ending == "close":
        conn.close()
    else:
        assert request.cancel()
    if ending == "timeout":
        with pytest.raises(TimeoutError):
            conn.recv_into(target, timeout=0.02)
    again = conn.irecv() if ending == "another receive" else None
    target[:] = 0
    if again is not None:
        with pytest.raises(TimeoutError):
            again.wait(0.02)
    child.resume()
    if ending != "close":
        assert same(conn.recv() if again is None else again.wait(), source)
    child.finish()
    assert not target.any()


def test_a_peer_killed_as_it_enters_a_put_is_lost_at_once(wire):
    def send(conn):
        stop_before("process_vm_writev", 2)
        conn.send(pattern(5 * MIB))
        linger()

    conn, child = wire.spawn(send, cma="put")
    receiving = in_thread(conn.recv)
    await_stop(child)
    with within(1):
        child.signal(signal.SIGKILL)
        assert isinstance(receiving.exception(PATIENCE), pinwire.PeerLostError)
