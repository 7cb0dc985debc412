"""Encrypted connections: what the network sees, damaged records, and bytes held inside TLS."""

import threading

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, eventually, in_thread
from support.proxy import Proxy, flipped
from support.stage import MIB, pattern, private_bytes, same

import pinwire
from pinwire._wireup import encryption

SECRET = b"for the peer's eyes only"


@pytest.fixture
def wire(cleanup):
    return Wire(cleanup, "socket", encrypt=True)


@pytest.fixture
def proxied(cleanup, wire):
    """Makes a client, the listener's end, and the proxy between them."""

    def connect(**options):
        listener = wire.listen(**options)
        proxy = Proxy(cleanup, listener)
        client = wire.own(pinwire.connect(proxy.address, **wire.options | options))
        return client, wire.own(listener.accept(PATIENCE)), proxy

    return connect


@pytest.mark.parametrize("encrypt", [True, False])
def test_messages_calls_and_windows_show_on_the_network_only_without_it(proxied, encrypt):
    client, server, proxy = proxied(encrypt=encrypt)
    texts = [b"%d: %s" % (number, SECRET) for number in range(6)]
    small, large, asked, answer, read, written = texts
    for message in small, large * 50_000:
        client.isend(message)
        assert server.recv(timeout=PATIENCE) == message
    server.on("ask", lambda value: value == asked and answer)
    assert client.call("ask", asked, timeout=PATIENCE) == answer
    exposed, local = (np.frombuffer(bytearray(text * 9), np.uint8) for text in (read, small))
    remote = client.open_window(server.expose(exposed, writable=True).key)
    remote.read(local, timeout=PATIENCE)
    remote.write(np.frombuffer(written * 9, np.uint8), timeout=PATIENCE)
    assert (bytes(local), bytes(exposed)) == (read * 9, written * 9)
    seen = proxy.seen["up"] + proxy.seen["down"]
    assert [text in seen for text in [*texts, b'"present"']] == [not encrypt] * 7


# Each takes the records that follow the first message.
DAMAGE = {
    "a changed byte": lambda first, rest: [flipped(rest[0], 9), *rest[1:]],
    "a changed tag": lambda first, rest: [flipped(rest[0], -1), *rest[1:]],
    "a changed type": lambda first, rest: [flipped(rest[0], 0, 2), *rest[1:]],
    "a changed version": lambda first, rest: [flipped(rest[0], 2), *rest[1:]],
    "a changed length": lambda first, rest: [flipped(rest[0], 4), *rest[1:]],
    "a replay": lambda first, rest: [first, *rest],
    "a lost record": lambda first, rest: rest[1:],
    "another order": lambda first, rest: rest[::-1],
    "a shortened record": lambda first, rest: [rest[0][:-3], *rest[1:]],
    "an alert in the clear": lambda first, rest: [b"\x15\x03\x03\x00\x02\x01\x00", *rest],
    "plain text": lambda first, rest: [SECRET, *rest],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_ends_the_connection_after_the_messages_before_it(proxied, damage):
    client, server, proxy = proxied()
    proxy.hold()
    for number in range(3):
        client.send(pattern(1000, number))
    first, *rest = proxy.held(3000)
    proxy.deliver(first, *DAMAGE[damage](first, rest))
    assert same(server.recv(timeout=PATIENCE), pattern(1000, 0))
    target = np.zeros(1000, np.uint8)
    with pytest.raises(pinwire.ProtocolError, match="an encrypted record was changed"):
        server.recv_into(target, timeout=PATIENCE)
    assert not target.any() and server.closed
    server.close()
    with pytest.raises(pinwire.PeerLostError):
        client.recv(timeout=PATIENCE)


@pytest.mark.parametrize("ending", ["changed", "cut inside a record", "cut between records"])
def test_no_wrong_byte_of_a_large_message_lands(proxied, ending):
    client, server, proxy = proxied()
    source, target = pattern(MIB), np.zeros(MIB, np.uint8)
    proxy.hold()
    client.isend(source)
    proxy.deliver(*proxy.held(1))
    request = server.irecv_into(target)
    records = proxy.held(MIB)[1:]
    if ending == "changed":
        proxy.deliver(*records[:20], flipped(records[20], 5000), *records[21:])
    else:
        proxy.deliver(*records[:20], records[20][: 5000 * ("inside" in ending)])
        proxy.cut()
    with pytest.raises(pinwire.ProtocolError if ending == "changed" else pinwire.PeerLostError):
        request.wait(PATIENCE)
    landed = np.count_nonzero(target)
    assert 0 < landed <= 20 << 14 and same(target[:landed], source[:landed])


def test_a_cut_before_the_close_does_not_look_like_the_end_of_the_data(proxied):
    client, server, proxy = proxied()
    proxy.hold()
    client.send(1)
    client.send(2)
    client.close()
    proxy.deliver(proxy.held(1)[0])
    proxy.cut()
    assert server.recv(timeout=PATIENCE) == 1
    with pytest.raises(pinwire.PeerLostError):
        list(server)


@pytest.mark.parametrize("mirrored", [False, True], ids=["another connection", "the other way"])
def test_a_record_is_good_for_one_connection_and_one_direction(proxied, mirrored):
    (client, server, proxy), (stranger, _, other) = proxied(), proxied()
    proxy.hold()
    if mirrored:
        before = len(proxy.seen["down"])
        server.send(1)
        client.recv(timeout=PATIENCE)
        proxy.deliver(proxy.seen["down"][before:])
    else:
        other.hold()
        stranger.send(1)
        proxy.deliver(*other.held(1))
    with pytest.raises(pinwire.ProtocolError):
        server.recv(timeout=PATIENCE)


def test_a_receive_that_times_out_inside_a_record_loses_nothing(proxied):
    client, server, proxy = proxied()
    proxy.hold()
    client.send(SECRET)
    (record,) = proxy.held(1)
    for index in range(len(record)):
        with pytest.raises(TimeoutError):
            server.recv(timeout=0.0005)
        proxy.deliver(record[index : index + 1])
    assert server.recv(timeout=PATIENCE) == SECRET


WAITS = {
    "by nobody": lambda request, target: eventually(lambda: target[-1]),
    "by wait": lambda request, target: pinwire.wait([request], PATIENCE),
}


@pytest.mark.parametrize("wait", WAITS)
def test_bytes_that_tls_has_taken_from_the_socket_are_not_left_there(wire, wait):
    """A pass ends with the first MiB, and by then the rest has often left the socket."""
    near, far = wire.pair()
    for size in [MIB + 9_000, MIB + 40_000] * 10:
        source, target = pattern(size), np.zeros(size, np.uint8)
        request = far.irecv_into(target)
        near.send(source)
        assert WAITS[wait](request, target) and same(target, source)
        request.wait(PATIENCE)


def test_keys_are_changed_in_the_middle_of_messages(wire, monkeypatch):
    monkeypatch.setattr(encryption, "RECORDS_PER_KEY", 3)
    near, far = wire.pair()
    for size in 8, 20_000, 3 * MIB:
        for sender, receiver in (near, far), (far, near):
            sender.isend(pattern(size))
            assert same(receiver.recv(timeout=PATIENCE), pattern(size))
    assert min(end.stats()["tls"]["key_updates"] for end in (near, far)) >= 3 * MIB // (3 << 14)


def test_children_forked_amid_traffic_encrypt_too_and_disturb_nothing(wire, monkeypatch):
    monkeypatch.setattr(encryption, "RECORDS_PER_KEY", 1)  # which takes OpenSSL's global locks
    (near, far), stop, source = wire.pair(), threading.Event(), pattern(MIB)

    def keep_busy():
        while not stop.is_set():
            near.isend(source)
            assert same(far.recv(timeout=PATIENCE), source)

    def child():
        with pytest.raises(pinwire.ClosedError):
            near.send(1)
        near.close()
        first, second = wire.pair()
        first.send(SECRET)
        assert second.recv(timeout=PATIENCE) == SECRET

    traffic = in_thread(keep_busy)
    try:
        for _ in range(10):
            wire.fork(child).finish()
    finally:
        stop.set()
    traffic.result(PATIENCE)


def test_a_closed_connection_keeps_none_of_its_buffers(wire):
    def connect():
        near, far = wire.pair()  # the wire keeps both
        near.isend(bytes(300_000))
        far.recv_into(target, timeout=PATIENCE)
        near._abort()
        far._abort()

    target = bytearray(300_000)
    for _ in range(10):
        connect()
    before = private_bytes()
    for _ in range(30):
        connect()
    assert private_bytes() - before < 3 * MIB
