"""Addresses, keys and encryption: who can reach a Dask listener, and what the others are told."""

import asyncio
import errno
import socket
from types import SimpleNamespace

import dask
import pytest
from distributed.comm import CommClosedError, connect, get_address_host_port, listen
from distributed.comm.core import FatalCommClosedError
from distributed.security import Security
from support import fabric, namespaces
from support.dask_comms import ANY_PORT, KEY, KEY_SETTING, awaited, comm_pair
from support.proxy import Proxy

import pinwire
from pinwire.dask import _settings


def keyed(key):
    return dask.config.set({KEY_SETTING: key})


@pytest.fixture(params=[None, KEY], ids=["no-key", "key"])
def key(request):
    with keyed(request.param):
        yield request.param


def refuse(comm):
    raise AssertionError("a comm was accepted")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]", "127.0.0.1:0"])
@awaited
async def test_a_host_is_written_in_any_of_its_forms(key, host):
    accepted = asyncio.Queue()
    async with listen(f"pinwire://{host}", accepted.put) as listener:
        ip, port = get_address_host_port(listener.listen_address)
        assert ip == ("::1" if "[" in host else "127.0.0.1") and port > 0
        comm = await connect(f"pinwire://{host.removesuffix(':0')}:{port}")
        await comm.close()
        await (await accepted.get()).close()


@awaited
async def test_a_port_has_one_listener_and_is_free_once_that_stops(key):
    async with comm_pair() as (near, _):
        address = near.peer_address
    async with listen(address, refuse):
        for other in None, KEY:
            with keyed(other), pytest.raises(OSError, match="cannot listen at") as caught:
                await listen(address, refuse)
            assert caught.value.errno == errno.EADDRINUSE  # on which Dask tries its next port


@awaited
async def test_connect_waits_for_a_late_listener_until_dasks_timeout(key):
    async with listen(ANY_PORT, refuse) as listener:
        address = listener.contact_address
    with pytest.raises(OSError, match="Timed out trying to connect"):
        await connect(address, timeout=0.1)
    connecting, accepted = asyncio.create_task(connect(address)), asyncio.Queue()
    await asyncio.sleep(0.05)
    async with listen(address, accepted.put):
        for comm in await connecting, await accepted.get():
            comm.abort()


@awaited
async def test_a_listener_outlives_a_client_that_leaves_before_dasks_handshake():
    accepted = asyncio.Queue()
    async with listen(ANY_PORT, accepted.put) as listener:
        where = _settings.shm_address(*get_address_host_port(listener.contact_address))
        await (await pinwire.aio.connect(where)).close()
        comm = await connect(listener.contact_address)
        await comm.write("second")
        far = await accepted.get()
        assert await far.read() == "second" and accepted.empty()
        comm.abort()
        far.abort()


@awaited
async def test_a_listener_that_stops_leaves_no_client_waiting(key):
    listener = await listen(ANY_PORT, refuse)
    address = get_address_host_port(listener.contact_address)
    where = (_settings.tcp_address if key else _settings.shm_address)(*address)
    with pinwire.connect(where, authkey=key) as client:  # which blocks the listener's loop
        await asyncio.sleep(0)  # it is accepted, but not yet served
        listener.stop()
        with pytest.raises(EOFError):
            await client.irecv()


@awaited
async def test_without_a_key_nothing_listens_on_tcp():
    before = fabric.listening()
    async with listen("pinwire://", refuse) as listener:
        assert listener.listen_address == listener.contact_address
        assert get_address_host_port(listener.listen_address)[0] == "127.0.0.1"
        assert fabric.listening() == before


@awaited
async def test_without_a_key_another_user_is_refused(wire):
    async def visit():
        namespaces.become_stranger()
        with pytest.raises(FatalCommClosedError, match="user"):
            await connect(listener.contact_address)

    async with comm_pair():  # imports everything, since a stranger may not be able to
        pass
    async with listen(ANY_PORT, refuse) as listener:
        wire.fork(lambda: asyncio.run(visit())).finish()


def test_beyond_loopback_a_key_is_needed(wire):
    async def attempt():
        for host in "0.0.0.0", "[::]", "192.0.2.1":
            with pytest.raises(pinwire.AuthError, match="needs a key: set PINWIRE_AUTHKEY"):
                await listen(f"pinwire://{host}:8786", refuse)
        with pytest.raises(FatalCommClosedError, match="needs a key: set PINWIRE_AUTHKEY"):
            await connect("pinwire://192.0.2.1:8786")

    wire.fork(lambda: (namespaces.unshare(namespaces.NETWORK), asyncio.run(attempt()))).finish()


@pytest.mark.parametrize(
    ("listeners", "ours", "reason"),
    [
        (KEY, "another", "the peer has another authkey"),
        (KEY, None, "it has a key and this process has none: set PINWIRE_AUTHKEY"),
        (None, KEY, "this process has a key and the listener has none"),
    ],
)
@awaited
async def test_keys_that_differ_are_a_fatal_error_that_says_how(listeners, ours, reason):
    with keyed(listeners):
        listener = await listen(ANY_PORT, refuse)
    expected = f"^cannot connect to {listener.contact_address}: {reason}"
    with keyed(ours), pytest.raises(FatalCommClosedError, match=expected):
        await connect(listener.contact_address, timeout=10)
    listener.stop()


@awaited
async def test_a_late_listener_with_a_key_is_a_fatal_error_too(monkeypatch):
    monkeypatch.setenv("PINWIRE_PROVIDER", "missing")  # which is no matter without a key
    async with listen(ANY_PORT, refuse) as listener:
        address = listener.contact_address
    connecting = asyncio.create_task(connect(address, timeout=1000))
    await asyncio.sleep(0.1)
    monkeypatch.delenv("PINWIRE_PROVIDER")
    with keyed(KEY):
        listener = await listen(address, refuse)
    with pytest.raises(FatalCommClosedError, match="it has a key"):
        await connecting
    listener.stop()


@awaited
async def test_dasks_setting_wins_over_the_variable_unless_it_is_blank(monkeypatch):
    monkeypatch.setenv("PINWIRE_AUTHKEY", "from the variable")
    for setting, used in (KEY, KEY), ("", "from the variable"), (b"\xff", b"\xff"):
        with keyed(setting):
            async with listen(ANY_PORT, refuse) as listener:
                address = get_address_host_port(listener.contact_address)
                await (await pinwire.aio.connect(address, authkey=used)).close()


@pytest.mark.parametrize("typed", ["123456", "12e345", "true"])
@awaited
async def test_a_key_that_dask_did_not_read_as_text_is_refused(typed):
    variable = "DASK_DISTRIBUTED__COMM__PINWIRE__AUTHKEY"
    read = dask.config.get(KEY_SETTING, config=dask.config.collect_env({variable: typed}))
    with keyed(read), pytest.raises(TypeError, match=r"must be text.*put it in quotes"):
        await listen(ANY_PORT, refuse)


@awaited
async def test_a_transport_that_needs_tcp_says_that_it_needs_a_key(monkeypatch):
    monkeypatch.setenv("PINWIRE_TRANSPORT", "socket")
    with pytest.raises(pinwire.AuthError, match="PINWIRE_TRANSPORT=socket needs a key"):
        await listen(ANY_PORT, refuse)


@awaited
async def test_another_protocol_at_the_address_is_a_fatal_error(key):
    def greet(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n")
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(greet, "127.0.0.1", family=socket.AF_INET) as server:
        with pytest.raises(CommClosedError, match="does not speak pinwire's protocol"):
            await connect(f"{ANY_PORT}:{server.sockets[0].getsockname()[1]}", timeout=10)
        for writer in writers:
            writer.close()


@pytest.mark.parametrize("demanded_by", ["listener", "connector", "nobody"])
@awaited
async def test_either_end_can_require_encryption(cleanup, monkeypatch, demanded_by):
    monkeypatch.setenv("PINWIRE_AUTHKEY", KEY)
    monkeypatch.setenv("PINWIRE_TRANSPORT", "socket")
    monkeypatch.setenv("PINWIRE_ENCRYPT", "no")  # which must not overrule Dask
    listening = Security(demanded_by == "listener").get_listen_args("worker")
    connecting = Security(demanded_by == "connector").get_connection_args("worker")
    accepted, secret = asyncio.Queue(), b"for the cluster only"
    async with listen(ANY_PORT, accepted.put, **listening) as listener:
        where = listener.contact_address.replace("pinwire", "tcp")
        proxy = Proxy(cleanup, SimpleNamespace(address=where))
        ends = (
            await connect(proxy.address.replace("tcp", "pinwire"), **connecting),
            await accepted.get(),
        )
    for sender, receiver in ends, ends[::-1]:
        await sender.write(secret)
        assert await receiver.read() == secret
        assert sender.extra_info["encrypted"] == (demanded_by != "nobody")
    assert [secret in seen for seen in proxy.seen.values()] == [demanded_by == "nobody"] * 2
    for end in ends:
        end.abort()


@awaited
async def test_required_encryption_leaves_one_host_on_shared_memory(key):
    required = {"require_encryption": True}
    async with comm_pair(listening=required, connecting=required) as (near, _):
        assert near.extra_info["transport"] == "shm"


@awaited
async def test_required_encryption_refuses_libfabric(monkeypatch):
    monkeypatch.setenv("PINWIRE_AUTHKEY", KEY)
    monkeypatch.setenv("PINWIRE_TRANSPORT", "fabric")
    with pytest.raises(pinwire.UnavailableError, match="encrypt"):
        await listen(ANY_PORT, refuse, require_encryption=True)
    async with listen(ANY_PORT, refuse) as listener:
        with pytest.raises(FatalCommClosedError, match="encrypt"):
            await connect(listener.contact_address, require_encryption=True)
