"""Keys, versions, and visitors that never finish."""

import os
import socket
import struct
from contextlib import suppress

import pytest
from support.peers import PATIENCE, eventually, in_thread, unique_address

import pinwire
from pinwire._wireup import acceptor, handshake
from pinwire._wireup.unix_address import Address

NEWER = handshake.MAGIC + struct.pack("<I", handshake.VERSION + 1)
PRESENT = handshake.MAGIC + struct.pack("<I", handshake.VERSION)


@pytest.fixture
def visit(cleanup):
    """Connects a bare socket to a listener, and says something."""

    def visit(listener, words=b""):
        sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        Address.parse(listener.address).connect(sock)
        sock.settimeout(PATIENCE)
        sock.sendall(words)
        return sock

    return visit


@pytest.fixture
def bare_listener(cleanup):
    address = unique_address()
    sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    Address.parse(address).listen(sock, False)
    sock.settimeout(PATIENCE)
    return address, sock


def read_until_dropped(sock):
    heard = b""
    with suppress(ConnectionResetError):
        while part := sock.recv(1000):
            heard += part
    return heard


def serves_only_the_next_client(listener, **options):
    with pinwire.connect(listener.address, **options) as client, listener.accept(0) as server:
        client.send(b"hello")
        return server.recv(timeout=PATIENCE) == b"hello" and not pinwire.wait([listener], 0)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(b"\0\xff", bytearray(b"\0\xff")), ("clé", "clé".encode())]
)
def test_equal_keys_connect(wire, ours, theirs):
    assert serves_only_the_next_client(wire.listen(authkey=ours), authkey=theirs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("secret", "wrong"),
        ("secret", "Secret"),
        ("secret", "secret "),
        ("secret", "secret\0"),
        ("secret", None),
        (None, "secret"),
    ],
)
def test_another_key_or_none_is_refused_and_never_accepted(wire, ours, theirs, caplog):
    listener = wire.listen(authkey=ours)
    with pytest.raises(pinwire.AuthError, match=f"{listener.address}.*authkey"):
        pinwire.connect(listener.address, authkey=theirs)
    assert serves_only_the_next_client(listener, authkey=ours)
    assert eventually(lambda: "authkey" in caplog.text)
    assert "secret" not in caplog.text


def test_a_socket_file_is_open_to_other_users_only_with_a_key(tmp_path, cleanup):
    cleanup.callback(os.umask, os.umask(0o022))
    for key, mode in ((None, 0), ("key", 0o002)):
        with pinwire.listen(f"shm://{tmp_path}/s", authkey=key):
            assert (tmp_path / "s").stat().st_mode & 0o002 == mode


def test_a_client_names_both_versions_if_they_differ(bare_listener):
    address, door = bare_listener
    connecting = in_thread(pinwire.connect, address)
    with door.accept()[0] as sock:
        sock.sendall(NEWER)
        versions = f"version {handshake.VERSION + 1} .* version {handshake.VERSION}"
        with pytest.raises(pinwire.ProtocolError, match=versions):
            connecting.result(PATIENCE)


def test_a_client_says_if_the_listener_is_not_pinwire(bare_listener):
    address, door = bare_listener
    connecting = in_thread(pinwire.connect, address)
    with door.accept()[0] as sock:
        sock.sendall(b"220 another service is ready\r\n")
        with pytest.raises(pinwire.ProtocolError, match="does not speak"):
            connecting.result(PATIENCE)


def test_a_client_times_out_on_a_listener_that_never_answers(bare_listener):
    with pytest.raises(TimeoutError, match="does not answer"):
        pinwire.connect(bare_listener[0], timeout=0.05)


def test_a_client_tries_again_if_the_listener_goes_away_halfway(wire, bare_listener):
    address, door = bare_listener
    connecting = in_thread(pinwire.connect, address)
    with door.accept()[0] as sock:
        sock.sendall(PRESENT)
        door.close()
    with pinwire.listen(address) as listener:
        wire.own(connecting.result(PATIENCE)).send(b"again")
        assert wire.own(listener.accept(0)).recv() == b"again"


@pytest.mark.parametrize("words", [NEWER, b"GET / HTTP/1.1\r\n\r\n"])
def test_a_failed_handshake_never_reaches_accept(wire, visit, words):
    listener = wire.listen()
    # It hears the listener's version first, so that it can say what is wrong.
    assert read_until_dropped(visit(listener, words)).startswith(PRESENT)
    assert serves_only_the_next_client(listener)


@pytest.mark.parametrize("hang_up", [False, True])
def test_handshakes_that_stop_at_any_point_stall_nobody(wire, visit, hang_up):
    listener = wire.listen()
    greeting = PRESENT + handshake._TERMS.pack(False, False, False, 0, b"")
    for length in (0, 3, len(PRESENT), len(greeting) - 1, len(greeting)):
        sock = visit(listener, greeting[:length])
        if hang_up:
            sock.close()
        assert serves_only_the_next_client(listener)


def test_a_silent_visitor_is_dropped_in_the_end(wire, visit, monkeypatch):
    monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 0.01)
    assert read_until_dropped(visit(wire.listen())).startswith(PRESENT)


def test_too_many_silent_visitors_push_out_the_oldest(wire, visit, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_PENDING", 4)
    monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 10 * PATIENCE)
    listener = wire.listen()
    oldest, *_ = [visit(listener) for _ in range(5)]
    assert read_until_dropped(oldest).startswith(PRESENT)
    assert serves_only_the_next_client(listener)
