"""`fileno` is readable for exactly as long as `poll` or `accept` would not wait."""

import select

import pytest
from support.payloads import LARGE, every_size, noise, same
from support.peers import PATIENCE, eventually, in_thread

import pinwire


def readable(item, seconds=0):
    poller = select.poll()
    poller.register(item, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


@every_size
def test_it_follows_the_queue(wire, size):
    a, b = wire.pair()
    a.isend(noise(size))
    for _ in range(2):  # the first message was sent before there was a descriptor
        assert readable(b, PATIENCE) and readable(b) and b.poll()
        claimed = b.probe(claim=True)
        assert not readable(b)
        del claimed
        assert readable(b) and same(b.recv(), noise(size))
        assert not readable(b)
        a.isend(noise(size))


def test_no_message_of_a_stream_is_missed_or_announced_twice(wire):
    def send(conn):
        for number in range(300):
            conn.send(b"%d" % number)
            if number % 3 == 0:
                conn.recv()
        conn.recv()

    conn, child = wire.spawn(send)
    for number in range(300):
        assert readable(conn, PATIENCE)
        assert conn.recv(timeout=0) == b"%d" % number
        if number % 3 == 0:
            conn.send(None, sync=number % 2)
    assert not readable(conn)
    conn.send(None)
    assert readable(conn, PATIENCE) and list(conn) == [] and readable(conn)
    child.finish()


def test_calls_matched_messages_and_withdrawn_ones_do_not_count(wire):
    a, b = wire.pair()
    b.fileno()
    b.on("echo", lambda value: value)
    posted = b.irecv(1)
    a.send("taken", 1)
    assert a.call("echo", 5, timeout=PATIENCE) == 5 and posted.wait(PATIENCE) == "taken"
    assert not readable(b)
    send = a.isend(noise(LARGE))
    assert readable(b, PATIENCE) and send.cancel()
    assert eventually(lambda: not readable(b))


def test_it_wakes_while_another_thread_receives(wire):
    a, b = wire.pair()
    b.fileno()
    for _ in range(5):
        other = in_thread(b.recv, 1)
        a.send("theirs", 1)
        a.send("ours", 2)
        assert other.result(PATIENCE) == "theirs" and readable(b, PATIENCE)
        assert b.recv(2) == "ours"


def test_a_death_makes_it_readable_and_a_close_ends_it(wire):
    conn, child = wire.spawn(lambda conn: conn.recv())
    assert not readable(conn) and conn.fileno() == conn.fileno()
    child.kill()
    assert readable(conn, PATIENCE) and conn.poll()
    conn.close()
    with pytest.raises(pinwire.ClosedError):
        conn.fileno()


def test_that_of_a_listener_follows_its_backlog(wire):
    listener = wire.listen()
    assert not readable(listener)
    for count in 1, 2:
        for _ in range(count):
            wire.own(pinwire.connect(listener.address, **wire.options))
        for _ in range(count):
            assert readable(listener, PATIENCE)
            wire.own(listener.accept(0))
        assert not readable(listener)
    listener.close()
    with pytest.raises(pinwire.ClosedError):
        listener.fileno()
