"""The forms of `tcp://`, and the choice of transport behind it."""

import asyncio
import errno
import socket
import threading

import pytest
from support.loops import on_both_loops, started
from support.peers import ANY_PORT, KEY, PATIENCE, in_thread, unique_address
from support.stage import MIB, pattern, same, within

import pinwire


def talk(listener, address=None, **options):
    """Returns the transport."""
    client = pinwire.connect(address or listener.address, authkey=KEY, **options)
    with client, listener.accept(0) as server:
        client.isend(pattern(MIB))
        assert same(server.recv(timeout=PATIENCE), pattern(MIB))
        assert client.transport == server.transport
        return client.transport


@pytest.fixture
def resolver(monkeypatch):
    """Answers for the name "node", in place of the system's resolver."""

    def install(answer):
        def look_up(host, port, *, type, flags):
            if host != "node" or flags:
                return real(host, port, type=type, flags=socket.AI_NUMERICHOST)
            return [place for number in answer() for place in real(number, port, type=type)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)

    real = socket.getaddrinfo
    return install


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_port_0_picks_one_and_a_live_listener_keeps_it(host):
    with pinwire.listen(f" TCP://{host}:0 ", authkey=KEY) as listener:
        assert listener.address.startswith(f"tcp://{host}:")
        with pytest.raises(OSError, match="another listener") as caught:
            pinwire.listen(listener.address, authkey=KEY)
        assert caught.value.errno == errno.EADDRINUSE
        assert talk(listener, transport="socket") == "socket"
    with pinwire.listen(listener.address, authkey=KEY) as again:
        assert talk(again) == "shm"


def test_a_listener_is_not_on_other_interfaces():
    with pinwire.listen(ANY_PORT, authkey=KEY) as listener:  # noqa: SIM117
        with pytest.raises(TimeoutError, match="nothing listens"):
            pinwire.connect(listener.address.replace(".0.1", ".0.2"), authkey=KEY, timeout=0)


@pytest.mark.parametrize("call", [pinwire.listen, pinwire.connect])
@pytest.mark.parametrize(
    ("rest", "words"),
    [
        *((rest, "port") for rest in ("", "node", "node:", "node:-1", "node:65536", "node:1/a")),
        *((rest, "every interface") for rest in (":1", "*:1", "[]:1")),
        *((rest, "brackets") for rest in ("::1:1", "[127.0.0.1]:1")),
        *((rest, "no host name") for rest in ("a b:1", "a..b:1", "a\0:1", "me@a:1", "[:::]:1")),
    ],
)
def test_a_bad_address_is_refused_at_once(call, rest, words):
    with pytest.raises(ValueError, match=words):
        call(f"tcp://{rest}", authkey=KEY)


def test_connect_needs_a_real_port():
    with pytest.raises(ValueError, match="listener's address"):
        pinwire.connect(ANY_PORT, authkey=KEY)


@pytest.mark.parametrize("call", [pinwire.listen, pinwire.connect])
def test_a_key_is_required(call):
    with pytest.raises(pinwire.AuthError, match="needs an authkey"):
        call(ANY_PORT)


def test_each_address_of_a_name_is_tried(resolver):
    resolver(lambda: ["127.0.0.2", "127.0.0.1", "127.0.0.3"])
    with pinwire.listen(ANY_PORT, authkey=KEY) as listener:
        assert talk(listener, listener.address.replace("127.0.0.1", "node")) == "shm"


@pytest.mark.parametrize(
    ("code", "error"), [(socket.EAI_NONAME, socket.gaierror), (socket.EAI_AGAIN, TimeoutError)]
)
def test_a_failed_look_up_is_named_and_only_a_passing_one_is_retried(resolver, code, error):
    def fail():
        raise socket.gaierror(code, "no luck")

    resolver(fail)
    with pytest.raises(error, match="node:1"):
        pinwire.connect("tcp://node:1", authkey=KEY, timeout=0.2)
    with pytest.raises(socket.gaierror, match=r"node:1.*no luck"):
        pinwire.listen("tcp://node:1", authkey=KEY)


def test_a_look_up_that_hangs_does_not_outlast_the_timeout(resolver, cleanup):
    release = threading.Event()
    cleanup.callback(release.set)
    resolver(lambda: release.wait(PATIENCE) and ["127.0.0.1"])
    with within(2), pytest.raises(TimeoutError, match="look-up"):
        pinwire.connect("tcp://node:1", authkey=KEY, timeout=0.05)


@on_both_loops
async def test_the_loop_runs_during_a_look_up(resolver):
    release = threading.Event()
    resolver(lambda: ["127.0.0.1"] if release.wait(5) else [])
    with pinwire.aio.listen(ANY_PORT, authkey=KEY, transport="socket") as listener:
        address = listener.address.replace("127.0.0.1", "node")
        connecting = await started(pinwire.aio.connect(address, authkey=KEY))
        await asyncio.sleep(0.01)
        release.set()
        async with await connecting as client, await listener.accept(0) as server:
            server.on("double", lambda value: 2 * value)
            assert await client.call("double", 21) == 42
            _, got = await asyncio.gather(client.send(pattern(5 * MIB)), server.recv())
            assert same(got, pattern(5 * MIB))
            await client.send("last")
            await client.close()
            assert [message async for message in server] == ["last"]


def test_connect_retries_until_the_listener_is_up(wire):
    with pinwire.listen(ANY_PORT, authkey=KEY) as gone:
        pass
    connecting = in_thread(pinwire.connect, gone.address, authkey=KEY)
    with pytest.raises(TimeoutError):
        connecting.result(0.03)
    with pinwire.listen(gone.address, authkey=KEY):
        wire.own(connecting.result(PATIENCE))


@pytest.mark.parametrize(
    ("ours", "theirs", "chosen"),
    [
        ("auto", "auto", "shm"),
        ("auto", "shm", "shm"),
        ("socket", "auto", "socket"),
        ("auto", "socket", "socket"),
    ],
)
def test_either_end_may_force_a_transport(ours, theirs, chosen):
    with pinwire.listen(ANY_PORT, authkey=KEY, transport=ours) as listener:
        assert talk(listener, transport=theirs) == chosen


def test_ends_that_force_different_transports_are_told_so():
    with pinwire.listen(ANY_PORT, authkey=KEY, transport="socket") as listener:
        with pytest.raises(pinwire.UnavailableError, match=r"forces socket.*present: shm"):
            talk(listener, transport="shm")
        assert talk(listener) == "socket"


def test_the_socket_needs_a_tcp_address():
    for call, *address in (
        [pinwire.pair],
        [pinwire.listen, unique_address()],
        [pinwire.connect, unique_address()],
    ):
        with pytest.raises(pinwire.UnavailableError, match=r"tcp://.*present: shm"):
            call(*address, transport="socket")
