"""Charts and the frames of device IPC are a peer's word."""

import os
import random
import socket
import struct

import numpy as np
import pytest
from support import gear
from support import rogue as r
from support.gear import GUARD, LARGE, guarded, holds, on_doubles, tensor, user_of
from support.leaks import descriptors
from support.peers import PATIENCE, eventually, unique_address
from support.producers import Interface
from support.rogue import BULK, CONTROL, MESSAGES, Rogue, form, note
from support.stage import MIB, pattern

import pinwire
from pinwire._memory.device import registry
from pinwire._memory.device.backends import backend_for

pytestmark = on_doubles
HANDLE, WANT, OPENED, RELEASED = range(15, 19)
STREAMED, PRIVATE, LOANED, MAPPABLE, STAGED = range(5)
STAGE, CHARTED, PASSING, SIZE = 6, 128, 1, 4096


def record(handle=b"", length=2 * MIB, size=None, base=1 << 40, staging=0):
    device_id = registry.register_backend(backend_for("cuda:0")).device_id
    size = len(handle) if size is None else size
    return struct.pack("24sQQQII64s", device_id, base, length, 1, size, staging, handle)


def stretch(reach=MAPPABLE, source=0, address=0, run=SIZE, nbytes=SIZE, axes=(), indexed=0):
    head = struct.pack("BBBxIQQQ", reach, len(axes), indexed, source, address, run, nbytes)
    return head + b"".join(struct.pack("qq", *axis) for axis in axes)


def chart(*stretches, records=None, index=(), counts=None):
    records = [record()] if records is None else records
    legend = struct.pack("IIQ", *(counts or (len(records), len(stretches), len(index))))
    return legend + b"".join(records) + struct.pack(f"{len(index)}q", *index) + b"".join(stretches)


def send_rts(peer, text):
    peer.poke(r.SLOTS, 1 << 3)
    peer.write(MESSAGES, r.start(form(SIZE) + text, SIZE, flags=r.RTS | CHARTED, address=len(text)))
    peer.call()


def answers(peer):
    """The kind and way of each note that the victim has written."""
    starts = range(r.RINGS[CONTROL], r.RINGS[CONTROL] + 4096, 64)
    return [tuple(peer.memory[at + 8 : at + 10]) for at in starts if any(peer.memory[at : at + 4])]


def await_answer(peer, kind, method=0):
    assert eventually(lambda: (kind, method) in answers(peer), 5), answers(peer)


def stranger(listener):
    """Its first byte comes from another process, since a peer in this one is read in place."""
    peer = Rogue(listener)
    if not (pid := os.fork()):
        peer.call()
        os._exit(0)
    os.waitpid(pid, 0)
    return peer


@pytest.fixture
def rogues(solo):
    """Runs `test(new)` in a child, where `new()` connects another rogue."""

    def rogues(test):
        def run():
            with pinwire.listen(unique_address()) as listener:
                test(lambda: stranger(listener))

        solo(run)

    return rogues


def test_a_chart_that_makes_no_sense_ends_the_connection_before_any_copy(rogues):
    @rogues
    def _(new):
        target, is_exactly = guarded(SIZE, "cuda:0")
        for name, text in {
            "no legend": bytes(8),
            "no stretch": chart(),
            "more records than fit": chart(stretch(), counts=(2**32 - 1, 1, 0)),
            "more stretches than fit": chart(stretch(), counts=(1, 2, 0)),
            "an index that wraps": chart(stretch(), counts=(1, 1, 2**61)),
            "bytes left over": chart(stretch()) + bytes(8),
            "too few bytes": chart(stretch(run=8, nbytes=8)),
            "too many bytes": chart(stretch(), stretch()),
            "an empty stretch": chart(stretch(run=0, nbytes=0), stretch()),
            "an unknown reach": chart(stretch(9)),
            "an unknown record": chart(stretch(source=1)),
            "an unknown staging buffer": chart(stretch(STAGED, 1)),
            "a loan that was not made": chart(stretch(LOANED)),
            "past the end": chart(stretch(address=2 * MIB - SIZE + 1)),
            "an offset that wraps": chart(stretch(address=2**64 - 8)),
            "before the start": chart(stretch(run=SIZE // 2, axes=[(2, -SIZE)])),
            "a stride that wraps": chart(stretch(run=SIZE // 4, axes=[(4, 2**62)])),
            "axes of another size": chart(stretch(run=8, axes=[(2, 8)])),
            "an index on no axis": chart(stretch(indexed=1), index=[0]),
            "a short index": chart(stretch(run=SIZE // 2, axes=[(2, SIZE)], indexed=1), index=[0]),
            "a negative index": chart(stretch(axes=[(1, SIZE)], indexed=1), index=[-1]),
            "an index past the end": chart(stretch(axes=[(1, SIZE)], indexed=1), index=[512]),
        }.items():
            with new() as peer:
                send_rts(peer, text)
                with pytest.raises(pinwire.ProtocolError, match="source map"):
                    peer.victim.recv_into(target, timeout=5)
                assert is_exactly(np.full(SIZE, GUARD, np.uint8)), name


def test_memory_that_cannot_be_mapped_is_asked_for_as_a_stream(rogues):
    @rogues
    def _(new):
        junk = bytes(range(64))
        for fields, descriptor in [
            ({"handle": junk}, None),
            ({"handle": junk[:9]}, None),
            ({"size": 65}, None),
            ({"handle": junk, "base": 2**64 - 1}, None),
            ({}, False),
            ({}, True),
        ]:
            target, is_exactly = guarded(SIZE, "cuda:0")
            before = descriptors().total()
            with new() as peer:
                request = peer.victim.irecv_into(target)
                send_rts(peer, chart(stretch(), records=[record(**fields)]))
                if descriptor is not None:
                    await_answer(peer, WANT)
                    if descriptor:
                        pass_descriptor(peer)
                    peer.write(MESSAGES, note(HANDLE, attempt=2, value=descriptor))
                    peer.call()
                await_answer(peer, r.CTS, r.STREAM)
                peer.write(
                    BULK, r.data(pattern(SIZE).tobytes(), attempt=2 + (descriptor is not None))
                )
                assert request.wait(PATIENCE).path == "bounce"
                assert is_exactly(pattern(SIZE))
            assert descriptors().total() <= before + 1  # the progress thread's first use


def chunks(count, gap=0):
    """Records of the chunks of one segment."""
    segment = struct.pack("QQ", 1 << 40, 1 << 30)
    bases = [(1 << 40) + number * (2 * MIB + gap) for number in range(count)]
    return [record(segment, size=0, base=base) for base in bases]


def test_descriptors_are_asked_for_without_waiting_for_each(rogues):
    @rogues
    def _(new):
        target = tensor(np.zeros(SIZE, np.uint8), "cuda:0")
        rows = stretch(run=SIZE // 64, axes=[(64, 2 * MIB)])
        with new() as peer:
            request = peer.victim.irecv_into(target)
            send_rts(peer, chart(rows, records=chunks(64)))
            assert eventually(lambda: answers(peer).count((WANT, 0)) == 32)
            peer.write(MESSAGES, note(HANDLE, attempt=2))
            peer.call()
            assert eventually(lambda: answers(peer).count((WANT, 0)) == 33)
            peer.write(MESSAGES, note(HANDLE, attempt=2, offset=5))
            with pytest.raises(pinwire.ProtocolError, match="a handle out of order"):
                request.wait(PATIENCE)
        for records in chunks(63), chunks(64, gap=2 * MIB), [*chunks(64)[:-1], record(bytes(64))]:
            with new() as peer:
                send_rts(peer, chart(rows, records=records))
                with pytest.raises(pinwire.ProtocolError, match="source map"):
                    peer.victim.recv_into(target, timeout=5)


def pass_descriptor(peer):
    fd = r.sealed_memory(SIZE)
    socket.send_fds(peer.socket, [bytes([PASSING])], [fd])
    os.close(fd)


def test_a_handle_out_of_turn_is_dropped_and_a_malformed_one_is_an_error(rogues):
    @rogues
    def _(new):
        with new() as peer:
            before = descriptors()
            pass_descriptor(peer)
            peer.write(MESSAGES, note(HANDLE, value=1))
            peer.write(CONTROL, note(RELEASED, offset=1 << 40))
            peer.write(CONTROL, note(WANT))
            peer.write(MESSAGES, r.whole(form(3), b"abc"))
            assert bytes(peer.victim.recv(timeout=5)) == b"abc"
            assert descriptors() == before
        for lane, frame in [
            (MESSAGES, note(HANDLE, value=1)),
            (MESSAGES, note(HANDLE)[:24]),
            (MESSAGES, note(WANT)),
            (CONTROL, note(HANDLE)),
            (CONTROL, note(OPENED, slot=1)),
            (CONTROL, note(OPENED, slot=2**32 - 1)),
        ]:
            with new() as peer, pytest.raises(pinwire.ProtocolError):
                peer.write(lane, frame)
                peer.victim.recv(timeout=5)


def test_a_receiver_that_asks_for_what_was_not_offered(rogues):
    @rogues
    def _(new):
        plain, user = tensor(pattern(LARGE), "cuda:0"), user_of("cuda:0")
        staged = Interface(user.allocate_managed(40 * MIB), 40 * MIB)
        for source, frame in [
            (plain, note(WANT)),  # it has a handle
            (plain, note(WANT, offset=1)),
            (plain, note(WANT, offset=2**64 - 1)),
            (pattern(LARGE), note(WANT)),
            (plain, note(OPENED, slot=2)),
            (plain, note(r.CTS, method=r.PUT, value=8)),
            (plain, note(r.CTS, method=STAGE, value=8)),  # it has no staging buffer
            (pattern(LARGE), note(r.CTS, method=STAGE, value=8)),
            (staged, note(r.CTS, method=STAGE, value=33 * MIB)),
            (staged, note(r.CTS, method=STAGE, offset=40 * MIB - 1, value=2)),
        ]:
            with new() as peer, pytest.raises(pinwire.ProtocolError):
                request = peer.victim.isend(source)
                peer.write(CONTROL, frame)
                request.wait(5)


def test_a_mapping_that_was_never_made_is_only_reported_as_released(rogues):
    @rogues
    def _(new):
        with new() as peer:
            request = peer.victim.isend(tensor(pattern(LARGE), "cuda:0"))
            peer.write(CONTROL, note(OPENED, slot=1, offset=2**64 - 1, value=5))
            peer.call()
            await_answer(peer, RELEASED)
            assert request.cancel()


def test_a_damaged_chart_of_real_memory_never_reaches_past_it(duet):
    def exporter(conn):
        user = user_of("cuda:0")
        address = user.allocate(2 * MIB)
        user.write(address, pattern(2 * MIB))
        conn.send(user.ipc_handle(address))
        gear.meet(conn)

    def victim(conn):
        rows = stretch(address=SIZE, run=SIZE // 8, nbytes=SIZE // 2, axes=[(4, -1024)])
        rest = stretch(address=2 * MIB - SIZE // 2, run=SIZE // 2, nbytes=SIZE // 2)
        sound, dice = chart(rows, rest, records=[record(conn.recv())]), random.Random(0)
        (target, is_exactly), endings = guarded(SIZE, "cuda:0"), set()
        with pinwire.listen(unique_address()) as listener:
            for turn in range(60):
                text = bytearray(sound)
                for _ in range(turn and dice.randint(1, 2)):
                    text[dice.randrange(len(text))] = dice.choice([0, 1, 4, 16, 128, 255])
                with stranger(listener) as peer:
                    send_rts(peer, bytes(text))
                    try:
                        endings.add(
                            peer.victim.recv_into(target, timeout=0.005 if turn else 5).path
                        )
                    except (pinwire.ProtocolError, TimeoutError) as error:
                        endings.add(type(error))
                assert is_exactly(gear.get(target))
                assert turn or holds(target[SIZE // 2 :], pattern(2 * MIB)[-SIZE // 2 :])
        assert endings == {"device-ipc", pinwire.ProtocolError, TimeoutError}
        gear.meet(conn)

    duet(exporter, victim)
