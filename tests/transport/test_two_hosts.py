"""What only a network between two kernels' stacks can show."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.hosts import FAR, NEAR, retransmitted, with_hosts
from support.peers import PATIENCE, in_thread
from support.stage import MIB, Flag, linger, pattern, same, within

import pinwire

TIMEOUT = 2  # the least peer_timeout
SETTINGS = {
    "socket": {"transport": "socket"},
    "encrypted": {"encrypt": True},
    "fabric": {"transport": "fabric"},
}


@pytest.fixture(params=SETTINGS)
def hosts(request):
    return SETTINGS[request.param]


def echo(conn):
    for message in conn:
        conn.send(message)


def echoes(conn, size=MIB):
    conn.send(pattern(size), timeout=PATIENCE)
    return same(conn.recv(timeout=PATIENCE), pattern(size))


def fill_the_window(conn):
    """Returns how many messages a peer that reads nothing was sent."""
    count = 0
    with suppress(TimeoutError):
        while True:
            conn.send(pattern(60_000, count), timeout=0.1)
            count += 1
    return count


@pytest.mark.parametrize("hosts", [{}], ids=["auto"])
@with_hosts
def test_one_kernel_is_not_enough_for_shared_memory(hosts):
    conn, _ = hosts.spawn(echo)
    assert conn.transport == "socket" and echoes(conn)

    def insist():
        with pytest.raises(pinwire.UnavailableError, match=r"another host.*present: .*socket"):
            pinwire.connect(listener.address, transport="shm", **hosts.options)

    with pinwire.listen(f"tcp://{NEAR}:0", **hosts.options) as listener:
        hosts.fork(insist).finish()


@with_hosts
def test_a_partition_is_found_in_time_whatever_the_connection_was_doing(hosts):
    (idle, _), (sending, _), (closing, _), (unheard, _), (full, stopped) = [
        hosts.spawn(echo, peer_timeout=TIMEOUT) for _ in range(5)
    ]
    patient, _ = hosts.spawn(echo)
    stopped.stop()
    fill_the_window(full)
    hosts.cut()
    with within(TIMEOUT + 0.7):
        for conn in closing, unheard:
            conn.send("never arrives")
        lost = [in_thread(idle.recv), in_thread(sending.send, pattern(MIB)), in_thread(full.recv)]
        with pytest.raises(TimeoutError, match="acknowledged"):
            closing.close()
        for wait in lost:
            with pytest.raises(pinwire.PeerLostError, match="silent"):
                wait.result(PATIENCE)
        assert unheard.poll(PATIENCE)
    with pytest.raises(TimeoutError, match="acknowledged"):
        unheard.close()
    sending.close()  # it has raised already
    hosts.mend()
    assert echoes(patient)


@with_hosts
def test_a_stopped_peer_outlasts_peer_timeout_even_with_its_window_full(hosts):
    def count(conn):
        received = list(iter(lambda: bytes(conn.recv()), b"end"))
        assert all(got == pattern(60_000, n).tobytes() for n, got in enumerate(received))
        conn.send(len(received))

    (idle, first), (full, second) = [hosts.spawn(f, peer_timeout=TIMEOUT) for f in (echo, count)]
    first.stop()
    second.stop()
    sent = fill_the_window(full)
    assert pinwire.wait([idle, full], 2 * TIMEOUT) == []
    first.resume()
    second.resume()
    full.send(b"end")
    assert full.recv(timeout=PATIENCE) == sent and echoes(idle)


@with_hosts
def test_lost_packets_lose_nothing_up_to_the_close(hosts):
    sizes = [8, 60_000, 300_000] * 3

    def produce(conn):
        for seed, size in enumerate(sizes):
            assert same(conn.recv(), pattern(size, seed))
        for seed, size in enumerate(sizes):
            conn.send(pattern(size, seed))
        conn.close()
        signal.raise_signal(signal.SIGKILL)

    hosts.lose_packets()
    conn, _ = hosts.spawn(produce)
    for seed, size in enumerate(sizes):
        conn.send(pattern(size, seed), timeout=PATIENCE)
    got = list(conn)
    assert [same(array, pattern(sizes[n], n)) for n, array in enumerate(got)] == [True] * len(sizes)
    assert retransmitted() > 0


@with_hosts
def test_a_killed_listener_is_lost_at_once_and_restarts_on_its_port(hosts):
    address = f"tcp://{FAR}:7000"

    def serve():
        with pinwire.listen(address, **hosts.options) as listener:
            echo(listener.accept(PATIENCE))

    for _ in range(2):
        child = hosts.fork(serve)
        conn = hosts.wire.own(pinwire.connect(address, **hosts.options))
        assert echoes(conn)
        with within(1), pytest.raises(pinwire.PeerLostError):
            child.signal(signal.SIGKILL)
            conn.recv(timeout=PATIENCE)
        child.finish(-signal.SIGKILL)


@pytest.mark.parametrize("hosts", [{}], ids=["auto"])
@with_hosts
def test_connect_waits_for_a_silent_host_and_times_out(hosts):
    address, up = f"tcp://{FAR}:7000", Flag()

    def serve():
        with pinwire.listen("tcp://0.0.0.0:7000", **hosts.options):
            up.set()
            linger()

    hosts.fork(serve)
    up.wait()
    hosts.cut()
    with within(1), pytest.raises(TimeoutError, match="does not answer"):
        pinwire.connect(address, timeout=0.1, **hosts.options)
    connecting = in_thread(pinwire.connect, address, **hosts.options)
    time.sleep(0.05)
    hosts.mend()
    assert not hosts.wire.own(connecting.result(PATIENCE)).closed


def congestion_controls():
    """Those of this host's connected TCP sockets."""
    listing = subprocess.run(["ss", "-tiH"], capture_output=True, text=True, check=True).stdout
    return {line.split()[0] for line in listing.splitlines() if line[0].isspace()}


@pytest.mark.parametrize("hosts", [{"transport": "socket"}], ids=["socket"])
@with_hosts
def test_the_systems_congestion_control_is_replaced_only_within_one_host(hosts):
    default = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    conn, _ = hosts.spawn(echo)
    assert echoes(conn) and congestion_controls() == {default}
    with pinwire.listen("tcp://127.0.0.1:0", **hosts.options) as listener:
        hosts.wire.own(pinwire.connect(listener.address, **hosts.options))
        assert congestion_controls() == {default, "reno"}
