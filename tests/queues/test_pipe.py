"""`Pipe` and `wait` have the habits of the standard ones."""

import asyncio
import multiprocessing.connection
import os
import pickle
import select
import socket
import time

import pytest
from support import queue_users
from support.peers import PATIENCE, eventually, in_thread
from support.stage import MIB, linger, pattern, same

import pinwire
import pinwire.multiprocessing as mp


def is_readable(end, seconds=0):
    return bool(select.select([end], [], [], seconds)[0])


def test_processes_use_an_end_in_turn(context):
    near, far = context.Pipe()
    far.send("used before")
    assert near.recv() == "used before"
    for number in range(2):
        child = context.Process(target=queue_users.echo, args=[far])
        child.start()
        near.send(pattern(MIB, number))
        assert same(near.recv(), pattern(MIB, number))
        near.send(None)
        child.join(PATIENCE)
    assert isinstance(near, multiprocessing.connection.Connection)
    assert not isinstance(near, pinwire.Connection)


def test_an_end_travels_through_a_pipe_with_its_unread_messages(wire):
    carrier, other = mp.Pipe()
    child = wire.fork(lambda: queue_users.echo(other.recv()))
    near, far = mp.Pipe()
    near.send("early")
    carrier.send(far)
    far.close()
    assert near.recv() == "early"
    near.send(None)
    child.finish()
    with pytest.raises(EOFError):
        near.recv()


def test_eof_comes_after_the_last_message_and_the_last_copy(wire):
    near, far = mp.Pipe()
    holder = wire.fork(linger)
    far.send("last")
    far.close()
    assert near.recv() == "last"
    assert not near.poll(0.02) and not is_readable(near)
    waiting = in_thread(near.recv)
    holder.kill()
    with pytest.raises(EOFError):
        waiting.result(PATIENCE)
    assert near.poll() and is_readable(near) and mp.connection.wait([near]) == [near]
    with pytest.raises(BrokenPipeError):
        near.send(1)


def test_send_waits_only_when_much_is_unread():
    reader, writer = mp.Pipe(duplex=False)
    for _ in range(255):
        writer.send_bytes(bytes(1024))
    writer.send(pattern(8 * MIB))
    waiting = in_thread(writer.send, "next")
    time.sleep(0.05)
    assert not waiting.done()
    reader.close()
    with pytest.raises(BrokenPipeError):
        waiting.result(PATIENCE)


def test_bytes_and_objects_mix_as_in_a_standard_pipe():
    near, far = mp.Pipe()
    near.send_bytes(pickle.dumps([1]))
    near.send({"array": pattern(100_000)})
    for data in b"", b"0123456789", b"too long":
        near.send_bytes(data)
    near.send_bytes(b"0123456789", 2, 3)
    assert far.recv() == [1]
    assert same(pickle.loads(far.recv_bytes())["array"], pattern(100_000))
    assert far.recv_bytes() == b""
    with pytest.raises(mp.BufferTooShort, match="0123456789"):
        far.recv_bytes_into(bytearray(4))
    with pytest.raises(OSError, match="bad message length"):
        far.recv_bytes(4)
    assert (far.readable, far.writable, far.closed) == (False, True, False)


def test_an_end_refuses_what_it_cannot_do():
    reader, writer = mp.Pipe(duplex=False)
    with pytest.raises(OSError, match="read-only"):
        reader.send(1)
    with pytest.raises(OSError, match="write-only"):
        writer.poll()
    with reader:
        pass
    for call in reader.recv, reader.fileno, lambda: mp.connection.wait([reader]):
        with pytest.raises(OSError, match="handle is closed"):
            call()
    with pytest.raises(ValueError, match="cannot wait for 'text'"):
        mp.connection.wait([writer, "text"])


def test_fileno_is_readable_exactly_while_a_receive_would_not_wait(wire):
    def send():
        for number in range(2, 3000):
            near.send(number)
            if number % 3 == 0:
                near.recv()

    near, far = mp.Pipe()
    near.send(0)
    near.send(1)
    sender = wire.fork(send)
    for number in range(3000):
        assert is_readable(far, PATIENCE) and far.poll() and far.recv() == number
        if number and number % 3 == 0:
            assert not is_readable(far)
            far.send(None)
    sender.finish()


def test_asyncio_can_watch_an_end():
    async def receive():
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue()
        loop.add_reader(far.fileno(), lambda: arrived.put_nowait(far.recv()))
        loop.call_soon(near.send, "message")
        return await arrived.get()

    near, far = mp.Pipe()
    assert asyncio.run(receive()) == "message"


def test_wait_takes_sentinels_sockets_and_standard_connections():
    (near, far), (old, other), (left, right) = (
        mp.Pipe(),
        multiprocessing.Pipe(),
        socket.socketpair(),
    )
    child = mp.Process(target=linger)
    child.start()
    everything = [near, old, left, child.sentinel]
    with left, right:
        assert mp.connection.wait(everything, 0.01) == mp.connection.wait(everything, -1) == []
        waiting = in_thread(mp.connection.wait, everything)
        far.send(1)
        assert waiting.result(PATIENCE) == [near]
        other.send(1)
        right.send(b"1")
        child.kill()
        assert eventually(lambda: mp.connection.wait(everything) == everything)


def test_the_class_still_wraps_a_descriptor():
    reading, writing = os.pipe()
    with mp.connection.Connection(reading) as reader, mp.connection.Connection(writing) as writer:
        writer.send("standard")
        assert reader.recv() == "standard"
