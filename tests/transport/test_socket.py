"""What is the socket's own: closing, work without a caller, and its cost."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import gear
from support.doubles import checked
from support.peers import ANY_PORT, PATIENCE, Wire, eventually
from support.rogue import BULK, MESSAGES, RTS, data, form, start, whole
from support.stage import MIB, Flag, hold_gil, linger, pattern, same, shared, within
from support.tcp_rogue import TcpRogue, framed

import pinwire

SIZE = 20_000


@pytest.fixture
def wire(cleanup, request):
    return Wire(cleanup, "socket", **getattr(request, "param", {}))


# A full socket leaves an encrypted sender in the middle of a record.
also_encrypted = pytest.mark.parametrize(
    "wire", [{}, {"encrypt": True}], ids=["plain", "encrypted"], indirect=True
)


def send_until_full(conn):
    count = 0
    with suppress(TimeoutError):
        while True:
            conn.send(pattern(60_000, count), timeout=0.05)
            count += 1
    return count


def pause_once(conn, received, go):
    """Sends much that its peer never reads, and receives only when told to."""
    for _ in range(3):
        conn.send(bytes(60_000))
    go.wait()
    for number, array in enumerate(conn):
        assert same(array, pattern(60_000, number))
        received[0] += 1


@also_encrypted
@pytest.mark.parametrize("ending", ["close", "drop", "exit"])
def test_bytes_that_the_kernel_would_not_take_go_out_before_the_end(wire, ending):
    sent, received, port = (shared(1, np.int64) for _ in range(3))
    connected, stopped, full = Flag(), Flag(), Flag()

    def produce():
        with pinwire.listen(ANY_PORT, **wire.options) as listener:
            port[0] = listener.address.rpartition(":")[2]
            kept.append(listener.accept(PATIENCE))
        assert kept[0].poll(PATIENCE)
        connected.set()
        stopped.wait()
        sent[0] = send_until_full(kept[0])
        if ending == "drop":
            kept.clear()
        full.set()
        if ending == "close":
            kept[0].close()
            os._exit(0)

    def consume():
        with pinwire.connect(f"tcp://127.0.0.1:{port[0]}", **wire.options) as conn:
            pause_once(conn, received, full)

    kept = []
    producer = wire.fork(produce)
    assert eventually(port.any)
    consumer = wire.fork(consume)
    connected.wait()
    consumer.stop()
    stopped.set()
    full.wait()
    time.sleep(0.05)  # long enough for a close that does not wait
    consumer.resume()
    consumer.finish()
    producer.finish()
    assert received[0] == sent[0] > 5


@also_encrypted
def test_close_times_out_if_a_stopped_peer_cannot_have_everything(wire):
    conn, child = wire.spawn(linger)
    child.stop()
    send_until_full(conn)
    with within(1), pytest.raises(TimeoutError, match="acknowledged"):
        conn.close(0.05)
    assert conn.closed


@also_encrypted
def test_close_does_not_wait_for_a_stopped_peer_whose_kernel_has_everything(wire):
    go = Flag()

    def receive(conn):
        go.wait()
        with suppress(BrokenPipeError):
            conn.send("which is answered by a reset")
        assert list(conn) == ["kept"]

    conn, child = wire.spawn(receive)
    child.stop()
    conn.send("kept")
    conn.close(5)
    go.set()
    child.resume()
    child.finish()


@also_encrypted
def test_a_window_is_served_at_once_while_its_owner_holds_the_gil(wire, cleanup):
    gate = os.pipe()
    for fd in gate:
        cleanup.callback(os.close, fd)

    def own(conn):
        conn.send(conn.expose(pattern(MIB)).key)
        while conn.recv():  # a caller's wait takes the socket from the progress thread
            hold_gil(gate[0])

    conn, child = wire.spawn(own)
    remote, local, times = conn.open_window(conn.recv()), np.zeros(MIB, np.uint8), []
    for _ in range(9):
        conn.send(True, sync=True)
        began = time.monotonic()
        remote.read(local, timeout=PATIENCE)
        times.append(time.monotonic() - began)
        os.write(gate[1], b"x")
    assert same(local, pattern(MIB)) and np.median(times) < 0.1  # half a tick
    conn.send(False)
    child.finish()


def wakings_of_progress_thread():
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError):
            if (task / "comm").read_text().strip() == "pinwire-io":
                return int(
                    (task / "status").read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0]
                )


@pytest.mark.parametrize("size", [8, MIB])
def test_a_receiver_that_waits_does_not_wake_the_progress_thread(wire, size):
    def echo(conn):
        for message in conn:
            conn.send(message)

    conn, _ = wire.spawn(echo)
    before, began = wakings_of_progress_thread(), time.monotonic()
    for _ in range(300):
        conn.send(bytes(size))
        conn.recv(timeout=PATIENCE)
    assert wakings_of_progress_thread() - before < 30 + 30 * (time.monotonic() - began)


@pytest.mark.parametrize("transport", ["socket", "fabric"])
@pytest.mark.parametrize("device", gear.DEVICES[1:])
def test_device_memory_goes_between_hosts(cleanup, device, transport):
    wire = Wire(cleanup, transport)

    @checked
    def run():
        gear.switch_on()
        near, far = wire.pair()
        for size in gear.SMALL, 5 * MIB:
            source, target = pattern(size), gear.tensor(np.zeros(size, np.uint8), device)
            near.isend(source)
            assert far.recv_into(target, timeout=PATIENCE).path == transport
            far.isend(target)
            assert same(near.recv(device=device, timeout=PATIENCE).numpy(), source)
            remote = near.open_window(far.expose(target, writable=True).key)
            remote.write(gear.tensor(pattern(size, 1), device), timeout=PATIENCE)
            assert same(target.numpy(), pattern(size, 1))

    gear.need(device)
    wire.fork(run).finish()


def test_a_withdrawn_receive_on_a_device_loses_nothing(wire):
    @checked
    def run():
        gear.switch_on()
        source = pattern(SIZE)
        first, second = (gear.tensor(np.zeros(SIZE, np.uint8), "cuda:0") for _ in range(2))
        with TcpRogue(wire.listen()) as peer:
            request = peer.victim.irecv_into(first)
            peer.write(framed(MESSAGES, start(form(SIZE), SIZE, flags=RTS)))
            peer.next_frame()
            peer.write(
                framed(BULK, data(bytes(source[:9000]))), framed(MESSAGES, whole(form(0), tag=1))
            )
            peer.victim.recv(1, timeout=PATIENCE)
            assert request.cancel()
            request = peer.victim.irecv_into(second)
            peer.write(framed(BULK, data(bytes(source[9000:]), offset=9000)))
            request.wait(PATIENCE)
            assert same(second.numpy(), source)

    gear.need("cuda:0")
    wire.fork(run).finish()


def test_a_handler_cannot_call_a_peer_in_its_own_process(wire):
    (near, far), (other, _peer) = wire.pair(), wire.pair()
    far.on("relay", lambda _: other.call("anything", timeout=5))
    with pytest.raises(pinwire.RemoteError, match="PinwireError"):
        near.call("relay", timeout=PATIENCE)
