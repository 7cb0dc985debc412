"""Errors name the connection, the peer and the tag, and a connection says what it waits for."""

import asyncio
import os
import time
from datetime import timedelta

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, eventually
from support.rogue import Rogue
from support.stage import linger

import pinwire
from pinwire import aio

LARGE = np.ones(100_000)
BRIEF = timedelta(milliseconds=10)


def test_every_timeout_names_the_connection_the_peer_and_the_tag(wire):
    near, far = wire.pair(name="trainer")
    far.send(1, 5), far.send(1, 6)
    awaited = aio.Connection(near)
    queued = "receiving tag 7; the queued messages have the tags 5, 6"
    for call, words in [
        (lambda: near.recv(7, timeout=BRIEF), queued),
        (lambda: asyncio.run(awaited.recv(7, timeout=BRIEF)), queued),
        (lambda: near.irecv(7).wait(BRIEF), queued),
        (lambda: near.recv_into([LARGE.copy()], 7, timeout=BRIEF), "the target is untouched"),
        (lambda: near.send(LARGE, 8, timeout=BRIEF), "sending tag 8"),
        (lambda: asyncio.run(awaited.send(LARGE, 8, timeout=BRIEF)), "sending tag 8"),
        (lambda: near.call("step", timeout=BRIEF), "'step'"),
    ]:
        with pytest.raises(
            TimeoutError, match=rf"trainer \(peer pid {os.getpid()}\).*0\.01 s"
        ) as caught:
            call()
        assert words in str(caught.value)


def test_a_loss_names_them_too(wire):
    conn, child = wire.spawn(linger, name="worker\n3")
    assert (conn.name, conn.peer.pid) == ("worker\n3", child.pid)
    child.kill()
    with pytest.raises(
        pinwire.PeerLostError, match=rf"'worker\\n3' \(peer pid {child.pid}\).*tag 4"
    ):
        conn.recv(4, timeout=PATIENCE)


def test_a_peer_over_a_socket_has_an_address(cleanup):
    server, client = Wire(cleanup, "socket").pair()
    assert server.peer.pid is None and server.peer.address.startswith("tcp://127.0.0.1:")
    assert client.peer.address == client.name == server.name != server.peer.address


def test_pending_lists_requests_and_queued_messages_oldest_first(wire):
    near, far = wire.pair()
    sending = near.isend(LARGE, 1)
    time.sleep(0.05)
    receiving = near.irecv(2)
    time.sleep(0.05)
    far.send(b"abc", 3)
    assert eventually(lambda: len(near.pending()) == 3)
    rows = [(one.kind, one.tag, one.nbytes) for one in near.pending()]
    assert rows == [("send", 1, LARGE.nbytes), ("recv", 2, None), ("message", 3, 3)]
    assert near.pending()[0].age > 0.08
    sending.cancel(), receiving.cancel(), near.recv()
    assert near.pending() == []


def test_a_remote_error_has_the_name_of_its_type(wire):
    near, far = wire.pair()
    far.on("divide", lambda value: 1 / value)
    with pytest.raises(pinwire.RemoteError) as caught:
        near.call("divide", 0)
    assert caught.value.type_name == "ZeroDivisionError"


def test_the_pid_is_known_before_the_peer_has_made_its_link(wire):
    with Rogue(wire.listen()) as peer:
        assert peer.victim.peer.pid == os.getpid()
