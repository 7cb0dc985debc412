"""Promise 10: whatever a peer writes, the worst that follows is the end of its connection."""

import os
import pickle
import random
import resource
import socket
import struct
import sys
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from support import rogue as r
from support.peers import PATIENCE, eventually, in_thread, unique_address
from support.rogue import BULK, CONTROL, MESSAGES, Rogue, form, note, start, whole
from support.stage import MIB, pattern, same, status_bytes

import pinwire
from pinwire._wireup.unix_address import Address

VALUE, ARRAY, LIST, TUPLE, DICT, ORDERED, COMPLEX, LONG_INT, RAW_STR, STRINGS, PICKLE = range(11)
GOOD = whole(form(3), b"abc")


def structure(values, steps, entries=b"", payload=b"", count=0):
    skeleton = msgspec.msgpack.encode([*values, bytes(steps)])
    return whole(r.contents(count, len(skeleton)) + entries, skeleton + payload)


def assert_only_it_is_broken(peer, bystanders):
    assert peer.victim.closed
    with pytest.raises((pinwire.ProtocolError, pinwire.ClosedError)):
        peer.victim.send(1)
    bystanders[0].send("unharmed")
    assert bystanders[1].recv() == "unharmed"


def test_the_rogue_is_understood_when_it_is_honest(wire):
    with Rogue(wire.listen(cma="off")) as peer:
        peer.write(MESSAGES, GOOD)
        peer.write(MESSAGES, start(form(3, code=0, text=b'"|u1"'), 3, b"d"))
        peer.write(MESSAGES, r.more(b"ef"))
        peer.write(
            MESSAGES, structure([2, 7, 0], [LIST, VALUE, ARRAY], r.entry() + form(1), b"g", 1)
        )
        assert [bytes(peer.victim.recv()) for _ in range(2)] == [b"abc", b"def"]
        assert peer.victim.recv() == [7, ord("g")]
        request = peer.victim.irecv()
        peer.send_rts(3)
        peer.call()
        assert eventually(peer.has_answer)
        peer.write(BULK, r.data(b"hij"))
        assert bytes(request.wait(PATIENCE)) == b"hij"


BAD_MESSAGES = {
    "unknown kind": [r.label(99) + form(0)],
    "shorter than a label": [GOOD[:12]],
    "a control frame": [note(r.CREDIT, value=1)],
    "more without a start": [r.more(b"x")],
    "a start within a message": [start(form(9), 9, b"x"), GOOD],
    "a short more": [start(form(9), 9, b"x"), r.label(r.MORE)],
    "a short head": [start(form(9), 9)[:40]],
    "table beyond the frame": [r.label(r.WHOLE, 200) + form(0)],
    "unknown space": [whole(form(0), space=200)],
    "no table": [whole(b"", b"abc")],
    "huge table": [start(form(1), 1, flags=r.RTS, header_size=1 << 40)],
    "size that wraps": [start(form(1), 2**64 - 16)],
    "eager beyond the credit": [start(form(1 << 30), 1 << 30)],
    "slot out of range": [start(form(9), 9, flags=r.RTS, slot=32768)],
    "too many runs": [start(form(MIB), MIB, flags=r.RTS, runs=1 << 40)],
    "longer than it said": [start(form(2), 2, b"abc")],
    "more than it said": [start(form(2), 2, b"a"), r.more(b"bc")],
    "shape above the payload": [whole(form(4000), b"abc")],
    "shape below the payload": [whole(form(2), b"abc")],
    "negative shape": [whole(form(-1, -3), b"abc")],
    "shape that overflows": [whole(form(1 << 32, 1 << 32))],
    "empty shape that overflows": [whole(form(0, 1 << 62, 1 << 62))],
    "too many axes": [whole(form(*[1] * 200), b"a")],
    "shape beyond the table": [whole(form(1, 1)[:16], b"a")],
    "bytes after the table": [whole(form(1) + bytes(8), b"a")],
    "unknown array kind": [whole(form(1, kind=77), b"a")],
    "unknown dtype code": [whole(form(0, code=222))],
    "nonsense dtype": [whole(form(1, code=0, text=b"\xff("), b"a")],
    "object dtype": [whole(form(1, code=0, text=b'"|O"', itemsize=8), b"pointer!")],
    "object field": [whole(form(1, code=0, text=b'"u4,O"', itemsize=12), b"1234pointer!")],
    "dtype above its item size": [whole(form(3, code=0, text=b'"<f8"'), b"abc")],
    "negative item size": [whole(form(0, code=0, text=b'"|u1"', itemsize=-1))],
    "more entries than fit": [whole(r.contents(1 << 31, 0))],
    "skeleton beyond the payload": [whole(r.contents(0, 1 << 20), b"abc")],
    "entry from a later one": [structure([0], [ARRAY], r.entry(1) + form(0), count=1)],
    "unknown role": [structure([0], [ARRAY], r.entry(0, 9) + form(0), count=1)],
    "skeleton of noise": [whole(r.contents(0, 3), b"\xc1\xc1\xc1")],
    "unknown step": [structure([], [99])],
    "too few values": [structure([], [VALUE])],
    "too many values": [structure([1, 2], [VALUE])],
    "no such array": [structure([5], [ARRAY])],
    "list longer than its steps": [structure([1 << 40], [LIST])],
    "unhashable key": [structure([1, 0, 1], [DICT, LIST, VALUE])],
    "nested too deep": [structure([1] * 1000 + [0], [LIST] * 1001)],
    "a pickle that is not allowed": [structure([pickle.dumps(1)], [PICKLE])],
    "strings of nothing": [structure([None], [STRINGS, VALUE])],
}


@pytest.mark.parametrize("posted", [True, False], ids=["posted", "queued"])
@pytest.mark.parametrize("name", BAD_MESSAGES)
def test_a_bad_message_is_a_protocol_error_after_the_good_ones(wire, name, posted):
    bystanders = wire.pair()
    with Rogue(wire.listen(), pickles=True) as peer:
        requests = [peer.victim.irecv() for _ in range(2 * posted)]
        for frame in [GOOD, *BAD_MESSAGES[name]]:
            peer.write(MESSAGES, frame)
        if not posted:
            peer.victim.poll()
        receive = (lambda timeout: requests.pop(0).wait(timeout)) if posted else peer.victim.recv
        assert bytes(receive(timeout=5)) == b"abc"
        with pytest.raises(pinwire.ProtocolError):
            receive(timeout=5)
        assert_only_it_is_broken(peer, bystanders)


def offered(peer):
    """The victim has made an offer, with id 1 in slot 0."""
    return peer.victim.isend(pattern(MIB))


def accepted(peer):
    """The victim has asked for the payload of our offer."""
    peer.guarded = np.zeros(3 * 4096, np.uint8)
    request = peer.victim.irecv_into(peer.guarded[4096:8192])
    peer.send_rts(4096, runs=1)
    peer.call()
    assert eventually(peer.has_answer)
    return request


def waiting(peer):
    return peer.victim.irecv()


BAD_FRAMES = {
    "unknown note": (waiting, CONTROL, note(99)),
    "short note": (waiting, CONTROL, note(r.CREDIT, value=1)[:24]),
    "negative credit": (waiting, CONTROL, note(r.CREDIT, value=-1)),
    "unknown method": (offered, CONTROL, note(r.CTS, method=255)),
    "unknown fallback": (offered, CONTROL, note(r.CTS, fallback=99)),
    "clear past the end": (offered, CONTROL, note(r.CTS, offset=MIB + 1)),
    "put past the end": (offered, CONTROL, note(r.CTS, method=r.PUT, offset=1, value=MIB)),
    "negative put": (offered, CONTROL, note(r.CTS, method=r.PUT, value=-1)),
    "done without a verdict": (offered, CONTROL, note(r.FIN)),
    "not data": (waiting, BULK, r.data(b"x", kind=r.CTS)),
    "short data": (waiting, BULK, note(r.DATA)),
    "data past the target": (accepted, BULK, r.data(b"x" * 4097)),
    "data out of order": (accepted, BULK, r.data(b"x", offset=4096)),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_control_or_data_frame_is_a_protocol_error(wire, name):
    prepare, lane, frame = BAD_FRAMES[name]
    bystanders = wire.pair()
    with Rogue(wire.listen(cma="off")) as peer:
        request = prepare(peer)
        peer.write(lane, frame)
        with pytest.raises(pinwire.ProtocolError):
            request.wait(5)
        assert not np.any(getattr(peer, "guarded", 0))
        assert_only_it_is_broken(peer, bystanders)


def test_a_put_of_more_than_was_granted_is_a_protocol_error(wire):
    with Rogue(wire.listen(cma="put")) as peer:
        peer.show_life()
        request = accepted(peer)
        peer.write(CONTROL, note(r.PUSHED, value=4097))
        with pytest.raises(pinwire.ProtocolError, match="granted"):
            request.wait(5)


@pytest.mark.parametrize("lane", [MESSAGES, CONTROL, BULK])
@pytest.mark.parametrize("word", [1, 7, "capacity", "nearly", 2**31, 2**32 - 1])
def test_a_bad_ring_word_is_a_protocol_error(wire, lane, word):
    size = {"capacity": r.CAPACITIES[lane], "nearly": r.CAPACITIES[lane] - 4}.get(word, word)
    with Rogue(wire.listen()) as peer:
        peer.write(lane, b"", size)
        with pytest.raises(pinwire.ProtocolError):
            peer.victim.recv(timeout=5)


def test_an_unknown_peer_state_is_a_protocol_error(wire):
    with Rogue(wire.listen()) as peer:
        peer.poke(r.PEER_STATE, 99)
        with pytest.raises(pinwire.ProtocolError):
            peer.victim.recv(timeout=5)


@pytest.mark.parametrize("lie", ["unmapped", "unmapped list", "long runs", "short runs"])
def test_an_offer_that_lies_about_its_memory_is_streamed_instead(wire, lie):
    source = pattern(8192)
    length = 8192 if lie == "long runs" else 100
    runs = np.array([source.ctypes.data, length] * 2, np.uint64)
    address = 8 if "unmapped" in lie else runs.ctypes.data
    with Rogue(wire.listen(cma="get")) as peer:
        peer.show_life()
        peer.send_rts(8192, address=address, runs=1 if lie == "unmapped" else 2)
        request = peer.victim.irecv()
        assert eventually(lambda: peer.victim.stats()["fallbacks"]) == {"a CMA call failed": 1}
        peer.write(BULK, r.data(source.tobytes(), attempt=2 if lie == "unmapped" else 1))
        assert same(request.wait(5), source)


def test_an_offer_of_an_absurd_size_allocates_nothing(wire):
    with Rogue(wire.listen()) as peer:
        peer.send_rts(1 << 60)
        with pytest.raises(pinwire.LimitError, match=str(1 << 60)):
            peer.victim.recv(timeout=5)


def test_descriptors_that_a_peer_pushes_are_not_kept(wire):
    """The leak check of every test counts them."""
    with Rogue(wire.listen()) as peer, open(os.devnull) as null:
        for count in (1, 2, 3, 200):
            socket.send_fds(peer.socket, [b"\0"], [null.fileno()] * count)
        peer.socket.shutdown(socket.SHUT_WR)
        with pytest.raises(pinwire.PeerLostError):
            peer.victim.recv(timeout=5)


def test_bad_handshakes_never_reach_accept(wire):
    listener, dice = wire.listen(), random.Random(0)
    good = r.greeting()
    greetings = [b"", good[:20], good, r.greeting(version=1), r.greeting(has_key=True)]
    for greeting in greetings + [dice.randbytes(size) for size in (1, 12, 56, 5000)]:
        with r.dial(listener) as sock, suppress(ConnectionError):
            sock.sendall(greeting)
            sock.shutdown(socket.SHUT_WR)
            r.read(sock, 1000)
    with r.dial(listener), pinwire.connect(listener.address) as client:
        client.send("honest")
        assert wire.own(listener.accept(PATIENCE)).recv() == "honest"
    assert pinwire.wait([listener], 0) == []


BAD_LISTENERS = {
    "another protocol": (b"HTTP/1.1 400 Bad Request\r\n\r\n", lambda: []),
    "another version": (r.greeting(version=1), lambda: []),
    "no descriptors": (r.greeting(), lambda: []),
    "too few descriptors": (r.greeting(), lambda: [r.sealed_memory(2 * r.SIDE)]),
    "too many descriptors": (r.greeting(), lambda: [os.eventfd(0) for _ in range(9)]),
    "no memory": (r.greeting(), lambda: [os.eventfd(0), *bells()]),
    "short memory": (r.greeting(), lambda: [r.sealed_memory(4096), *bells()]),
    "memory that can shrink": (r.greeting(), lambda: [r.sealed_memory(2 * r.SIDE, 0), *bells()]),
}


def bells():
    return os.eventfd(0), os.eventfd(0)


@pytest.mark.parametrize("name", BAD_LISTENERS)
def test_a_bad_listener_is_a_protocol_error(cleanup, name):
    greeting, make_descriptors = BAD_LISTENERS[name]
    address, fds = unique_address(), make_descriptors()
    for fd in fds:
        cleanup.callback(os.close, fd)
    door = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    Address.parse(address).listen(door, False)
    attempt = in_thread(pinwire.connect, address)
    sock = cleanup.enter_context(door.accept()[0])
    sock.sendall(greeting)
    with suppress(ConnectionError):
        socket.send_fds(sock, [b"y"], fds)
    assert isinstance(attempt.exception(PATIENCE), pinwire.ProtocolError)


def honest_frames(wire):
    """The bytes of the message lane after a real sender has written many kinds of message."""
    shared_twice = np.arange(5.0)
    messages = [
        np.arange(12).reshape(3, 4),
        b"bytes",
        np.float16(2),
        np.zeros(2, [("a", "<i4", (2,)), ("b", "S3")]),
        np.zeros(2, "datetime64[ms]"),
        {"a": [shared_twice, shared_twice], (1, 2): (None, 1j, 2**70, "\ud800", bytearray(2))},
        np.array(["text", ""], np.dtypes.StringDType()),
        pattern(9000),
    ]
    with Rogue(wire.listen()) as peer:
        for message in messages:
            peer.victim.send(message)
        frames, at = [], r.RINGS[MESSAGES]
        while size := struct.unpack_from("I", peer.memory, at)[0]:
            frames.append(peer.memory[at + 8 : at + 8 + size])
            at += (size + 8 + 63) // 64 * 64
    return frames


def damage(dice, frame):
    frame = bytearray(frame)
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randrange(min(len(frame), 400))
        frame[at] = dice.choice([0, 1, 127, 255, dice.randrange(256), frame[at] ^ 1 << at % 8])
    return frame[: dice.randrange(8, len(frame))] if dice.random() < 0.05 else frame


def suffer_damage(listener, frames, seed):
    """Returns how the connection ended."""
    dice = random.Random(seed)
    with Rogue(listener) as peer:
        victim, guarded = peer.victim, np.zeros((3, 9000), np.uint8)
        requests = [victim.isend(pattern(70_000))]
        requests += [victim.irecv_into(guarded[1]) for _ in range(dice.choice([0, 0, 3, 9]))]
        peer.poke(r.SLOTS, 1 << 3)
        script = [(MESSAGES, frame) for frame in frames]
        script += [(MESSAGES, start(form(9000), 9000, flags=r.RTS))]
        script += [(CONTROL, note(r.CTS)), (CONTROL, note(r.STOP)), (BULK, r.data(bytes(9000)))]
        spoiled = dice.randrange(len(script))
        for index, (lane, frame) in enumerate(script):
            peer.write(lane, damage(dice, frame) if index == spoiled else frame)
            if dice.random() < 0.3:
                with suppress(pinwire.ProtocolError):
                    victim.poll()
        for _ in range(dice.choice([0, 0, 0, 4])):  # the words that the two sides share
            at = dice.choice([0, r.SIDE]) + dice.choice([0, 4, 128, 256, 384, 388, 512, 640, 768])
            peer.memory[at : at + 4] = dice.randbytes(4)
        peer.socket.shutdown(socket.SHUT_WR)
        for request in requests:
            with suppress(pinwire.PinwireError):
                request.wait(5)
        assert not guarded[0].any() and not guarded[2].any()
        while True:
            try:
                victim.recv(timeout=5)
            except (pinwire.ProtocolError, pinwire.PeerLostError, pinwire.ClosedError) as error:
                return type(error)
            except pinwire.UnavailableError:
                pass
            except pinwire.LimitError:
                with suppress(pinwire.PinwireError):
                    victim.probe(claim=True).discard()


def test_random_damage_never_crashes_or_hangs(wire):
    def fuzz():
        sys.modules.update(torch=None, jax=None)  # a damaged kind can name either
        resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + (4 << 30), -1))
        bystanders = wire.pair()
        listener, frames = wire.listen(max_message_bytes="16 MiB"), honest_frames(wire)
        endings = set()
        for seed in range(1000):
            try:
                endings.add(suffer_damage(listener, frames, seed))
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
        assert endings >= {pinwire.ProtocolError, pinwire.PeerLostError}
        bystanders[0].send("unharmed")
        assert bystanders[1].recv() == "unharmed"

    wire.fork(fuzz).finish()
