"""An unused end of a pair, sent over a connection by its descriptors."""

import os
import resource
import signal

import numpy as np
import pytest
from support import rogue as r
from support.arenas import filled
from support.loops import on_both_loops
from support.payloads import LARGE
from support.peers import PATIENCE, Wire

import pinwire
from pinwire import aio
from pinwire._api import pair_end


@pytest.fixture
def ends(wire):
    return [wire.own(end) for end in pinwire.pair(name="side", eager_limit=100)]


@pytest.mark.parametrize("faults", ["none", "ring_full=1:2:3"])
@pytest.mark.parametrize("ballast", [0, LARGE])
def test_ends_work_in_the_process_that_receives_them(wire, faults, ballast):
    def echo(conn):
        for end in conn.recv()["ends"]:
            with end:
                end.send([end.name, end.recv()])

    conn, child = wire.spawn(echo, faults=faults)
    pairs = [pinwire.pair(name=f"pair {number}") for number in range(3)]
    conn.send({"ends": [far for _, far in pairs], "ballast": filled(ballast, 1)})
    for number, (near, far) in enumerate(pairs):
        far.close()
        with near:
            near.send(number)
            assert list(near) == [[f"pair {number}", number]]
    child.finish()


def test_an_end_outlives_its_killed_sender_and_keeps_its_options(wire):
    def send(conn):
        conn.send(pinwire.pair(eager_limit=100))
        os.kill(os.getpid(), signal.SIGKILL)

    conn, child = wire.spawn(send)
    child.finish(-signal.SIGKILL)
    near, far = map(wire.own, conn.recv())
    send = near.isend(bytes(101))
    assert not send.done() and far.recv() == bytes(101)


def test_a_handler_can_return_an_end(wire, ends):
    client, server = wire.pair()
    server.on("open", lambda _: ends[1])
    with client.call("open", timeout=PATIENCE) as end:
        end.send("hello")
    assert ends[0].recv(timeout=PATIENCE) == "hello"


def test_an_end_that_is_thrown_away_on_arrival_is_lost(wire, ends):
    (a, b), (near, far) = wire.pair(), ends
    a.send(far)
    far.close()
    assert not near.poll(0.01)
    b.probe(claim=True).discard()
    with pytest.raises(pinwire.PeerLostError):
        near.recv(timeout=PATIENCE)


def test_a_send_that_fails_leaves_no_copy(wire, ends):
    (a, _), (near, far) = wire.pair(), ends
    with pytest.raises(TimeoutError):
        a.send(far, sync=True, timeout=0.01)
    with pytest.raises(TypeError):
        a.send([far, print])
    far.close()
    with pytest.raises(pinwire.PeerClosedError):
        near.recv(timeout=PATIENCE)


def test_at_the_descriptor_limit_the_message_waits(wire, ends):
    (a, b), limits = wire.pair(), resource.getrlimit(resource.RLIMIT_NOFILE)
    a.send(ends[1])
    assert b.poll(PATIENCE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            b.recv()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    wire.own(b.recv(timeout=PATIENCE)).send("still here")
    assert ends[0].recv(timeout=PATIENCE) == "still here"


def test_what_cannot_be_sent_says_why(wire, cleanup, ends):
    (a, b), (remote, _) = wire.pair(), Wire(cleanup, "socket").pair()
    trusting = [wire.own(end) for end in pinwire.pair(allow_pickle=True)]
    with pytest.raises(TypeError, match=r"obj\[0\]: .* only over shared memory"):
        remote.send([ends[0]])
    ends[0].poll()
    ends[1].close()
    for end, words in (
        (b, "in use"),
        (ends[0], "in use"),
        (ends[1], "closed"),
        (trusting[0], "pickle"),
    ):
        with pytest.raises(TypeError, match=words):
            a.send(end)
    assert not b.poll()


LIES = {
    "pickle": lambda sent: sent.state[1].update(allow_pickle=True),
    "option": lambda sent: sent.state[1].update(eager_limit=-1),
    "side": lambda sent: sent.state.__setitem__(0, 2),
    "state": lambda sent: sent.state.pop(),
    "count": lambda sent: sent.descriptors.pop(),
    "socket": lambda sent: sent.descriptors.__setitem__(0, sent.descriptors[1]),
    "memory": lambda sent: sent.descriptors.__setitem__(1, sent.descriptors[2]),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_malformed_end_is_a_protocol_error(wire, ends, lie, monkeypatch):
    def export(*arguments, export=pair_end.export):
        sent = export(*arguments)
        LIES[lie](sent)
        return sent

    monkeypatch.setattr(pair_end, "export", export)
    a, b = wire.pair()
    a.send(ends[1])
    with pytest.raises(pinwire.ProtocolError):
        b.recv(timeout=PATIENCE)


def test_a_frame_without_its_descriptor_is_a_protocol_error(wire):
    with r.Rogue(wire.listen()) as peer:
        peer.write(r.MESSAGES, r.label(r.DESCRIPTOR))
        with pytest.raises(pinwire.ProtocolError, match="did not pass"):
            peer.victim.recv(timeout=PATIENCE)


@on_both_loops
async def test_an_asyncio_end_arrives_as_one(wire):
    (a, b), (near, far) = map(aio.Connection, wire.pair()), aio.pair()
    await a.send({"end": far})
    await far.close()
    async with near, (await b.recv())["end"] as end:
        await end.send(np.arange(3))
        assert (await near.recv()).tolist() == [0, 1, 2]
