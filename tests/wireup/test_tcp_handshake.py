"""Visitors that are refused, and those that never finish. The listener serves on."""

import ctypes
import socket
import tracemalloc
from contextlib import suppress

import pytest
from support import tcp_rogue as t
from support.peers import KEY, PATIENCE, Wire, eventually, in_thread
from support.rogue import greeting, read
from support.stage import MIB, within

import pinwire
from pinwire._wireup import acceptor


@pytest.fixture
def listener(cleanup):
    listener = Wire(cleanup, "socket").listen(transport="auto")
    yield listener
    with pinwire.connect(listener.address, authkey=KEY) as client, listener.accept(0) as server:
        client.send("hello")
        assert server.recv(timeout=PATIENCE) == "hello" and not pinwire.wait([listener], 0)


@pytest.fixture
def visit(cleanup, listener):
    return lambda: cleanup.enter_context(t.dial(listener))


def test_a_wrong_key_is_refused(listener, caplog):
    with within(2), pytest.raises(pinwire.AuthError, match="another authkey"):
        pinwire.connect(listener.address, authkey=KEY + b"\0")
    assert eventually(lambda: "another authkey" in caplog.text)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (greeting(), "the peer has none"),
        (greeting(version=1, has_key=True), "version 1"),
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (b"?", "does not speak"),
    ],
    ids=["no key", "another version", "another protocol", "one byte of one"],
)
def test_a_stranger_hears_the_greeting_and_no_more(visit, caplog, words, cause):
    sock = visit()
    sock.sendall(words)
    with within(2):
        heard = t.read_until_dropped(sock)
    assert (heard[:12], len(heard)) == (t.GREETING[:12], len(t.GREETING))
    assert cause in caplog.text


@pytest.mark.parametrize("kind", ["from another connection", "the listener's own"])
def test_a_proof_is_good_for_one_connection_and_one_direction(visit, kind):
    old, sock = t.authenticate(visit()), visit()
    sock.sendall(t.GREETING)
    heard = read(sock, len(t.GREETING))
    sock.sendall(old if kind == "from another connection" else t.proof(heard, b"server"))
    assert t.read_until_dropped(sock) == b"n" * 32


@pytest.mark.parametrize(
    ("words", "error", "cause"),
    [
        (t.GREETING + bytes(32), pinwire.AuthError, "another authkey"),
        (greeting(), pinwire.AuthError, "has none"),
        (greeting(version=1), pinwire.ProtocolError, "version 1 .* version 2"),
        (b"SSH-2.0\r\n", pinwire.ProtocolError, "does not speak"),
        (b"", TimeoutError, "does not answer"),
    ],
    ids=["wrong key", "no key", "another version", "another protocol", "silent"],
)
def test_the_client_checks_the_listener_too(words, error, cause):
    with socket.create_server(("127.0.0.1", 0)) as door:
        door.settimeout(PATIENCE)
        address = f"tcp://127.0.0.1:{door.getsockname()[1]}"
        connecting = in_thread(pinwire.connect, address, authkey=KEY, timeout=5 if words else 0.2)
        with door.accept()[0] as sock:
            sock.sendall(words)
            with pytest.raises(error, match=cause):
                connecting.result(PATIENCE)


def test_visitors_that_stop_at_any_point_stall_nobody(visit):
    for length in range(0, 88, 3):
        visit().sendall((t.GREETING + bytes(32))[:length])
    t.authenticate(visit())


def test_a_slow_visitor_is_dropped_at_the_same_deadline_as_a_silent_one(visit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 0.02)
        slow, silent = visit(), visit()
        with pytest.raises(ConnectionError):
            for byte in t.GREETING:
                slow.sendall(bytes([byte]))
                pinwire.wait([], 0.02)
        assert len(t.read_until_dropped(silent)) == len(t.GREETING)


def test_a_visitor_is_not_dropped_for_the_listeners_own_delay(visit, monkeypatch):
    monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 1.0)
    monkeypatch.setattr(acceptor, "_TICK", 0.05)
    sock = visit()
    assert sock.recv(1, socket.MSG_PEEK)  # its time is running
    ctypes.PyDLL(None).usleep(1_100_000)  # which holds the GIL
    pinwire.wait([], 0.1)  # the listener looks at its deadlines
    t.authenticate(sock)


def test_strangers_cost_little_memory_however_much_they_send(visit, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_PENDING", 20)
    flood = t.GREETING + bytes(4 * MIB)
    tracemalloc.start()
    try:
        oldest, *_ = [visit() for _ in range(100)]
        with suppress(ConnectionError):
            visit().sendall(flood)
        t.read_until_dropped(oldest)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "words",
    [
        b"\xff" * 4,
        t.remark(b"\xff{"),
        t.remark(b"[" * 8000),
        t.remark([]),
        t.remark({"transport": 1, "present": []}),
        t.remark({"transport": "auto"}),
        t.remark({"transport": "auto", "present": [[], {}]}),
        t.remark({"transport": "pigeon", "present": ["pigeon"]}),
    ],
    ids=range(8),
)
def test_a_holder_of_the_key_that_talks_nonsense_is_dropped(visit, caplog, words):
    sock = visit()
    t.authenticate(sock)
    sock.sendall(words)
    with within(2):
        t.read_until_dropped(sock)
    assert "the peer" in caplog.text


def test_a_claim_to_be_on_this_host_gets_no_shared_memory(listener, visit):
    sock = visit()
    t.authenticate(sock)
    claims = {"transport": "auto", "present": ["shm", "socket"]}, {"has_called": True}, {}
    sock.sendall(b"".join(map(t.remark, claims)))
    with listener.accept(PATIENCE) as conn:
        assert conn.transport == "socket"
