"""Promise 10 over the socket, and the bytes of its framing."""

import random
import socket
from contextlib import suppress

import numpy as np
import pytest
from support import rogue as r
from support.peers import PATIENCE, Wire
from support.rogue import BULK, CONTROL, MESSAGES, form, note, start, whole
from support.stage import MIB, pattern, same
from support.tcp_rogue import PEER_STATE, TcpRogue, framed

import pinwire

GOOD = framed(MESSAGES, whole(form(3), b"abc"))
CLOSED = framed(PEER_STATE + 2, b"")
SIZE = 100_000


@pytest.fixture
def listener(cleanup):
    return Wire(cleanup, "socket").listen()


def rts(size):
    return framed(MESSAGES, start(form(size), size, flags=r.RTS))


def poured(body, **fields):
    return framed(BULK, r.data(b"", **{"value": len(body)} | fields), bytes(body))


def cleared(peer, size=SIZE):
    """A receive of the victim's that has asked for its payload, and its target."""
    target = np.zeros(size, np.uint8)
    request = peer.victim.irecv_into(target)
    peer.write(rts(size))
    assert peer.next_frame()[0] == r.CTS
    return request, target


def test_frames_may_be_cut_anywhere(listener):
    with TcpRogue(listener) as peer:
        request, target = cleared(peer, 12)
        stream = poured(b"12345") + GOOD + framed(BULK, r.data(b"6789012", offset=5)) + CLOSED
        for byte in stream:
            peer.write(bytes([byte]))
            pinwire.wait([peer.victim], 0, tag=9)  # which reads that byte
        request.wait(PATIENCE)
        assert bytes(target) == b"123456789012"
        assert [bytes(message) for message in peer.victim] == [b"abc"]


BAD_STREAMS = {
    "unknown lane": framed(3, bytes(8)),
    "empty frame": framed(MESSAGES, b""),
    "short label": framed(MESSAGES, bytes([r.WHOLE]) + bytes(8)),
    "unknown peer state": framed(PEER_STATE + 4, b""),
    "open again": framed(PEER_STATE, b""),
    "peer state with a body": framed(PEER_STATE + 2, bytes(8)),
    "poured message": framed(MESSAGES, bytes(56), b"x"),
    "poured without its note": framed(BULK, bytes(8), b"x"),
    "too much poured": framed(BULK, r.data(b""), poured_size=2**32 - 1),
    "bulk of another kind": framed(BULK, r.data(b"x", kind=r.CTS)),
    "short control": framed(CONTROL, note(r.CREDIT, value=1)[:24]),
    "eager beyond the credit": framed(MESSAGES, start(form(1 << 30), 1 << 30)),
    "a chart": framed(MESSAGES, start(form(9) + bytes(8), 9, flags=r.RTS | 128, address=8)),
    **{f"local message {kind}": framed(MESSAGES, note(kind)) for kind in range(12, 16)},
    **{f"local note {kind}": framed(CONTROL, note(kind)) for kind in range(16, 19)},
}


@pytest.mark.parametrize("name", BAD_STREAMS)
def test_a_bad_frame_ends_the_connection_after_the_good_ones(listener, name):
    with TcpRogue(listener) as peer:
        peer.write(GOOD, BAD_STREAMS[name], GOOD)
        assert bytes(peer.victim.recv(timeout=PATIENCE)) == b"abc"
        with pytest.raises(pinwire.ProtocolError):
            peer.victim.recv(timeout=PATIENCE)
        assert peer.victim.closed


@pytest.mark.parametrize(
    "frame",
    [
        poured(bytes(11)),
        poured(bytes(5), offset=5),
        poured(bytes(5), value=-1),
        framed(BULK, r.data(bytes(11))),
    ],
    ids=["too long", "out of place", "another size", "too long a chunk"],
)
def test_no_payload_lands_out_of_place(listener, frame):
    with TcpRogue(listener) as peer:
        room = np.ones(20, np.uint8)
        request = peer.victim.irecv_into(room[:10])
        peer.write(rts(10))
        peer.next_frame()
        peer.write(frame)
        with pytest.raises(pinwire.ProtocolError):
            request.wait(PATIENCE)
        assert room.all()


@pytest.mark.parametrize(
    "answer",
    [
        *(note(r.CTS, method=method, value=8) for method in (*range(1, 10), 200)),
        note(r.CTS, offset=MIB + 1),
        note(r.CTS, value=2 * MIB),
        note(r.FIN),
    ],
    ids=range(13),
)
def test_a_bad_answer_to_an_offer_gets_no_bytes(listener, answer):
    with TcpRogue(listener) as peer:
        send = peer.victim.isend(pattern(MIB))
        head = peer.next_frame()
        assert head[40:56] == bytes(16), "an offer shows another host our addresses"
        peer.write(framed(CONTROL, answer))
        with pytest.raises(pinwire.ProtocolError):
            send.wait(PATIENCE)
        assert len(r.read(peer.socket, 1000)) < 100


@pytest.mark.parametrize("cut", [3, 30, 64, 5000])
def test_a_stream_that_ends_within_a_frame_is_a_lost_peer(listener, cut):
    with TcpRogue(listener) as peer:
        request, _ = cleared(peer)
        peer.write(GOOD, poured(pattern(SIZE))[:cut])
        peer.socket.shutdown(socket.SHUT_WR)
        with pytest.raises(pinwire.MismatchError):  # it has taken the whole message instead
            request.wait(PATIENCE)
        with pytest.raises(pinwire.PeerLostError):
            peer.victim.recv(timeout=PATIENCE)


@pytest.mark.parametrize("ending", ["finished", "withdrawn", "discarded"])
def test_a_withdrawn_receive_leaves_its_message_to_go_on(listener, ending):
    source = pattern(SIZE)
    with TcpRogue(listener) as peer:
        request, target = cleared(peer)
        peer.write(poured(source[:60_000])[:-999])
        while not target[59_000]:
            assert not pinwire.wait([request], 0.001)
        assert request.cancel()
        target[:] = 0
        if ending == "discarded":
            peer.victim.probe(claim=True).discard()
        second = peer.victim.irecv()
        assert not peer.victim.irecv(7).done()
        peer.write(bytes(source[59_001:60_000]))
        if ending == "withdrawn":
            peer.write(framed(CONTROL, note(r.CANCEL)), GOOD)
        else:
            peer.write(poured(source[60_000:], offset=60_000), GOOD)
        got = second.wait(PATIENCE)
        assert same(got, source) if ending == "finished" else bytes(got) == b"abc"
        assert not target.any()


def test_damaged_streams_end_in_a_message_or_an_error(listener):
    dice = random.Random(7)
    sound = GOOD + rts(40) + poured(bytes(40)) + framed(CONTROL, note(r.CREDIT, value=1)) + CLOSED
    endings = set()
    for _ in range(150):
        stream = bytearray(sound)
        for _ in range(dice.randint(1, 3)):
            stream[dice.randrange(len(stream))] = dice.choice([0, 1, 255, dice.randrange(256)])
        with TcpRogue(listener) as peer:
            peer.write(stream)
            peer.socket.shutdown(socket.SHUT_WR)
            with pytest.raises(pinwire.PinwireError) as caught:
                for _ in range(3):
                    with suppress(MemoryError):
                        peer.victim.recv(timeout=PATIENCE)
            endings.add(caught.type)
    assert {pinwire.ProtocolError, pinwire.PeerLostError, pinwire.PeerClosedError} <= endings
