"""`connect` and `accept`, in either order."""

import errno
import fcntl
import os
import stat
import threading
import time

import pytest
from support.peers import PATIENCE, eventually, in_thread, unique_address
from support.seccomp import deny

import pinwire
from pinwire._wireup import handshake


@pytest.mark.parametrize("in_folder", [False, True])
def test_connect_retries_until_the_listener_is_up(wire, tmp_path, in_folder):
    address = f"shm://{tmp_path}/later/s" if in_folder else unique_address()
    connecting = in_thread(pinwire.connect, address, timeout=None)
    time.sleep(0.05)
    assert not connecting.done()
    (tmp_path / "later").mkdir()
    with pinwire.listen(address) as listener:
        wire.own(connecting.result(PATIENCE)).send(b"at last")
        assert wire.own(listener.accept(0)).recv() == b"at last"


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_connect_and_accept_time_out_and_name_the_address(wire, timeout):
    nowhere, listener = unique_address(), wire.listen()
    began = time.monotonic()
    with pytest.raises(TimeoutError, match=f"{nowhere}.*nothing listens"):
        pinwire.connect(nowhere, timeout=timeout)
    with pytest.raises(TimeoutError, match=listener.address):
        listener.accept(timeout)
    assert time.monotonic() - began >= 2 * timeout


def test_clients_send_and_close_before_they_are_accepted_in_order(wire):
    listener = wire.listen()
    for number in range(20):
        with pinwire.connect(listener.address) as client:
            client.send(bytes([number]))
    for number in range(20):
        assert list(wire.own(listener.accept(0))) == [bytes([number])]


def test_threads_that_accept_at_once_each_get_another_client(wire):
    def visit(number):
        with pinwire.connect(listener.address) as client:
            client.send(bytes([number]))

    listener = wire.listen()
    accepting = [in_thread(listener.accept) for _ in range(8)]
    for visiting in [in_thread(visit, number) for number in range(8)]:
        visiting.result(PATIENCE)
    got = {wire.own(call.result(PATIENCE)).recv() for call in accepting}
    assert got == {bytes([number]) for number in range(8)}


def test_closing_a_listener_loses_only_the_connections_not_accepted(wire):
    listener = wire.listen()
    first, second = (wire.own(pinwire.connect(listener.address)) for _ in range(2))
    accepted = wire.own(listener.accept())
    listener.close()
    listener.close()
    with pytest.raises(pinwire.PeerLostError):
        second.recv(timeout=PATIENCE)
    with pytest.raises(pinwire.ClosedError):
        listener.accept()
    first.send(b"still here")
    assert accepted.recv() == b"still here"


def test_closing_a_listener_wakes_every_accept(wire):
    listener = wire.listen()
    accepting = [in_thread(listener.accept) for _ in range(3)]
    time.sleep(0.02)
    listener.close()
    assert all(isinstance(call.exception(PATIENCE), pinwire.ClosedError) for call in accepting)


def test_a_dropped_listener_frees_its_address():
    address = pinwire.listen(unique_address()).address
    with pytest.raises(TimeoutError, match="nothing listens"):
        pinwire.connect(address, timeout=0)


def test_a_forked_child_cannot_use_or_close_its_parents_listener(wire, tmp_path):
    def meddle():
        with listener, pytest.raises(pinwire.ClosedError, match="parent"):
            listener.accept(0)

    with pinwire.listen(f"shm://{tmp_path}/s") as listener:
        waiting = wire.own(pinwire.connect(listener.address))
        wire.fork(meddle).finish()
        wire.own(pinwire.connect(listener.address, timeout=PATIENCE))
        waiting.send(b"unharmed")
        assert wire.own(listener.accept(0)).recv() == b"unharmed"


def test_a_system_call_that_is_denied_here_is_no_auth_error(wire):
    def connect_without_memfd():
        deny(errno.EPERM, "memfd_create")
        with pytest.raises(PermissionError, match=f"{listener.address}.*not permitted"):
            pinwire.connect(listener.address)

    listener = wire.listen()
    wire.fork(connect_without_memfd).finish()


@pytest.mark.parametrize("step", ["greet", "welcome"])
def test_a_listener_that_is_collected_inside_a_handshake_leaves_nothing(wire, monkeypatch, step):
    """The collector runs in any thread, and so may close a listener in the midst of its work."""
    listener, original, used = wire.listen(), getattr(handshake, step), []

    def close_first(first, *args):
        if threading.current_thread() is not threading.main_thread():
            used.append(getattr(first, "socket", first).fileno())
            listener.close()
        return original(first, *args)

    def child():
        assert stat.S_ISCHR(os.fstat(file).st_mode)

    monkeypatch.setattr(handshake, step, close_first)
    with pytest.raises((TimeoutError, pinwire.PeerLostError), match=r"could not connect|gave up"):
        wire.own(pinwire.connect(listener.address, timeout=0.2)).recv(timeout=5)
    # A number that pinwire still took for its own would be replaced in a child.
    assert eventually(lambda: used and not os.path.exists(f"/proc/self/fd/{used[0]}"))
    with open(os.devnull) as null:
        file = fcntl.fcntl(null, fcntl.F_DUPFD, used[0])
    try:
        wire.fork(child).finish()
    finally:
        os.close(file)
