"""Who decides on encryption, and that nothing falls back to plain text."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys

import pytest
import trustme
from support import tcp_rogue
from support.peers import ANY_PORT, KEY, PATIENCE, Wire, eventually, in_thread
from support.proxy import Proxy
from support.rogue import read

import pinwire

ENCRYPT_FLAG = 14  # its offset in the greeting


@pytest.fixture
def wire(cleanup):
    return Wire(cleanup, "socket")


@pytest.mark.parametrize("listener", [False, True])
@pytest.mark.parametrize("client", [False, True])
def test_either_end_can_demand_it_and_both_show_it(wire, listener, client):
    wanted = {"version": "TLSv1.3", "cipher": "TLS_AES_128_GCM_SHA256", "key_updates": 0}
    for end in wire.pair(encrypt=listener, far={"encrypt": client}):
        assert end.stats().get("tls") == (wanted if listener or client else None)
        assert end.transport == "socket"


def test_the_variable_demands_it_for_asyncio_too(wire, monkeypatch):
    async def run():
        async with pinwire.aio.listen(ANY_PORT, **wire.options) as listener:
            client = await pinwire.aio.connect(listener.address, **wire.options)
            async with client, await listener.accept(PATIENCE) as server:
                await client.send("hello")
                assert await server.recv() == "hello" and "tls" in server.stats()

    monkeypatch.setenv("PINWIRE_ENCRYPT", "yes")
    asyncio.run(run())


def test_ends_on_one_host_still_get_shared_memory(cleanup, wire):
    shm = Wire(cleanup, encrypt=True)
    for near, far in wire.pair(transport="auto", encrypt=True), shm.pair():
        near.send("hello")
        assert far.recv(timeout=PATIENCE) == "hello"
        assert near.transport == "shm" and "tls" not in near.stats()


def test_it_rules_out_libfabric(wire):
    refusal = pytest.raises(pinwire.UnavailableError, match="encrypt rules out libfabric")
    with refusal:
        wire.listen(transport="fabric", encrypt=True)
    ours, theirs = {"transport": "fabric"}, {"transport": "auto", "encrypt": True}
    for first, second in (ours, theirs), (theirs, ours):
        with refusal:
            pinwire.connect(wire.listen(**first).address, authkey=KEY, **second)


def test_a_wrong_key_is_still_an_auth_error(wire):
    with pytest.raises(pinwire.AuthError, match="another authkey"):
        wire.pair(encrypt=True, far={"authkey": "wrong"})


@pytest.mark.parametrize("ways", [["up"], ["down"], ["up", "down"]])
def test_nobody_in_between_can_remove_the_demand(cleanup, wire, ways):
    listener = wire.listen(encrypt="down" in ways)
    proxy = Proxy(cleanup, listener, **dict.fromkeys(ways, ENCRYPT_FLAG))
    with pytest.raises(pinwire.AuthError):
        pinwire.connect(proxy.address, encrypt="up" in ways, **wire.options)
    assert [proxy.seen[way][ENCRYPT_FLAG] for way in ways] == [1] * len(ways)
    assert not pinwire.wait([listener], 0)


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("offset", [95, 108, 140, 240])
def test_a_changed_handshake_gives_no_connection(cleanup, wire, way, offset):
    """The first two offsets are in the step before TLS, and the others in its hellos."""
    listener = wire.listen(encrypt=True)
    proxy = Proxy(cleanup, listener, **{way: offset})
    with pytest.raises((pinwire.ProtocolError, TimeoutError)):
        pinwire.connect(proxy.address, timeout=0.3, **wire.options)
    assert not pinwire.wait([listener], 0)


def test_a_certificate_is_no_substitute_for_the_key(cleanup, wire):
    """The proofs pass between the real ends, and then another server answers in TLS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    door = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    connecting = in_thread(pinwire.connect, door.getsockname(), encrypt=True, **wire.options)
    with door.accept()[0] as near, tcp_rogue.dial(wire.listen()) as far:
        for size in len(tcp_rogue.GREETING), 32, len(tcp_rogue.remark(b'{"has_openssl":true}')):
            far.sendall(read(near, size))
            near.sendall(read(far, size))
        with pytest.raises(OSError):
            context.wrap_socket(near, server_side=True).close()
    with pytest.raises(pinwire.ProtocolError, match="certificate verify failed"):
        connecting.result(PATIENCE)


# LD_LIBRARY_PATH cannot hide the library from an interpreter that has an RPATH, as conda's has.
HIDE_OPENSSL = """
#include <string.h>
unsigned la_version(unsigned version) { return version; }
const char *la_objsearch(const char *name) { return strstr(name, "libssl.so") ? NULL : name; }
"""
WITHOUT_OPENSSL = """
import sys, pinwire
options = {"authkey": sys.argv[1], "transport": "socket"}
for attempt in (
    lambda: pinwire.listen("tcp://127.0.0.1:0", encrypt=True, **options),
    lambda: pinwire.connect(sys.argv[2], encrypt=True, **options),
    lambda: pinwire.connect(sys.argv[2], **options),
):
    try:
        attempt()
    except pinwire.UnavailableError as error:
        print(error)
with pinwire.listen("tcp://127.0.0.1:0", **options) as listener:
    print(listener.address, flush=True)
    listener.accept().close()
"""


def test_a_missing_openssl_is_an_error_on_whichever_side_lacks_it(cleanup, wire, tmp_path, caplog):
    hider = tmp_path / "hider.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", hider, "-"]
    subprocess.run(command, input=HIDE_OPENSSL, text=True, check=True)
    listener = wire.listen(encrypt=True)
    process = subprocess.Popen(
        [sys.executable, "-c", WITHOUT_OPENSSL, KEY, listener.address],
        env=os.environ | {"LD_AUDIT": str(hider)},
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    for _ in range(3):
        assert "needs OpenSSL 3 or 4, which cannot be loaded" in process.stdout.readline()
    assert eventually(lambda: "which the peer cannot load" in caplog.text)
    assert not pinwire.wait([listener], 0)
    address = process.stdout.readline().strip()
    with pytest.raises(pinwire.UnavailableError, match="which the peer cannot load"):
        pinwire.connect(address, encrypt=True, **wire.options)
    with pinwire.connect(address, **wire.options) as plain:
        assert list(plain) == []
    assert process.wait(PATIENCE) == 0


def test_a_plain_connection_loads_none_of_it():
    code = (
        "import sys, pinwire\n"
        "with pinwire.listen('tcp://127.0.0.1:0', authkey='k', transport='socket') as listener:\n"
        "    pinwire.connect(listener.address, authkey='k').close()\n"
        "assert not [name for name in sys.modules if name.startswith('pinwire._transport.tls')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
