"""Loading libfabric, and choosing a provider."""

import os
import re
import subprocess
import sys

import pytest
from support import fabric
from support.payloads import LARGE, noise, same
from support.peers import ANY_PORT, KEY, PATIENCE, Wire

import pinwire
from pinwire._transport.fabric import providers
from pinwire._wireup import over_fabric
from pinwire.cli.info import fabric as info

SIGNALS = """
import ctypes, os, signal, sys

def handlers():
    actions = [ctypes.create_string_buffer(256) for _ in range(64)]
    for number, action in enumerate(actions, 1):
        ctypes.CDLL(None).sigaction(number, None, action)
    return [action.raw[:8] for action in actions[:31]], signal.pthread_sigmask(signal.SIG_BLOCK, [])

def loaded():
    return "/libfabric.so" in open("/proc/self/maps").read()

caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append("before"))
before, variables = handlers(), dict(os.environ)
import pinwire
assert not loaded() and handlers() == before
options = dict(transport="fabric", authkey="key")
with pinwire.listen("tcp://127.0.0.1:0", **options) as listener:
    with pinwire.connect(listener.address, **options) as near, listener.accept() as far:
        assert loaded() and handlers() == before
        assert "FI_MR_CACHE" not in os.popen("env").read()
        signal.signal(signal.SIGINT, lambda *_: caught.append("after"))
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGINT)
        near.send(sorted(caught))
        print(far.recv())
"""


def run(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | variables,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_the_applications_signal_handlers_survive():
    assert run(SIGNALS) == "['after', 'before']"


def test_handlers_that_a_library_sets_as_it_loads_are_undone(tmp_path):
    """It also lacks libfabric's calls, which is an error that says so."""
    source = """
        #include <signal.h>
        #include <unistd.h>
        static void leave(int number) { _exit(number); }
        __attribute__((constructor)) static void start(void) { signal(SIGTERM, leave); }
    """
    library = tmp_path / "libfabric.so.1"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True, timeout=PATIENCE)
    code = """if True:
        import os, signal, pinwire
        signal.signal(signal.SIGTERM, lambda *_: print("ours"))
        try:
            pinwire.listen("tcp://127.0.0.1:0", transport="fabric", authkey="key")
        except pinwire.UnavailableError as error:
            print(error)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert run(code, LD_LIBRARY_PATH=str(tmp_path)).splitlines() == [
        "libfabric has no fi_version. Other transports present: shm, socket",
        "ours",
    ]


def test_a_forced_fabric_takes_the_best_provider(cleanup):
    near, far = Wire(cleanup, "fabric").pair(far={"transport": "auto"})
    assert near.transport == far.transport == "fabric"
    assert far.stats()["fabric"]["provider"] == providers.present("127.0.0.1")[0].name


def test_auto_takes_only_an_rdma_provider(cleanup, monkeypatch):
    fabric.leave_out_shm(monkeypatch)
    monkeypatch.setattr(providers, "has_adapter", lambda: True)
    monkeypatch.setattr(providers, "RDMA", ())
    wire = Wire(cleanup, "auto")
    assert wire.pair()[0].transport == "socket"
    assert wire.pair(far={"provider": fabric.RXM})[0].stats()["fabric"]["provider"] == fabric.RXM
    monkeypatch.setattr(providers, "RDMA", (fabric.RXM,))
    assert wire.pair()[0].stats()["fabric"]["provider"] == fabric.RXM


def test_auto_warns_once_when_it_passes_over_a_card(cleanup, monkeypatch, caplog):
    fabric.leave_out_shm(monkeypatch)
    monkeypatch.setattr(over_fabric, "_has_warned", False)
    monkeypatch.setattr(providers, "RDMA", ("efa",))
    monkeypatch.setattr(providers, "adapters", list)
    wire = Wire(cleanup, "auto")
    assert wire.pair()[0].transport == "socket" and not caplog.messages
    monkeypatch.setattr(providers, "adapters", lambda: ["mlx5_0"])
    assert wire.pair(transport="socket") and not caplog.messages
    assert [wire.pair()[0].transport for _ in range(2)] == ["socket"] * 2
    (warning,) = caplog.messages
    assert re.search("card mlx5_0: libfabric offers none .* ibverbs-providers.* info", warning)


@pytest.mark.parametrize("call", [pinwire.listen, pinwire.connect])
def test_a_missing_provider_lists_those_present(call):
    with pytest.raises(pinwire.UnavailableError, match=r"'nothing'; those present: .*tcp;ofi_rxm"):
        call("tcp://127.0.0.1:9", transport="fabric", provider="nothing", authkey=KEY)


def test_sides_that_name_different_providers_are_told_and_the_listener_goes_on(native):
    listener = native.listen()
    expected = re.escape(f"(here: {fabric.RXM}; at the peer: {fabric.native()})")
    with pytest.raises(pinwire.UnavailableError, match=expected):
        pinwire.connect(listener.address, **native.options | {"provider": fabric.RXM})
    assert native.own(pinwire.connect(listener.address, **native.options)).transport == "fabric"


def test_ports_listen_only_on_the_control_sockets_address(wire):
    near, far = wire.pair()
    request = near.isend(noise(LARGE))
    far.recv(timeout=PATIENCE)
    request.wait(PATIENCE)
    assert [host for host, _ in fabric.listening()] == ["127.0.0.1"] * 4


def test_ipv6(wire):
    with pinwire.listen(ANY_PORT.replace("127.0.0.1", "[::1]"), **wire.options) as listener:
        near = wire.own(pinwire.connect(listener.address, **wire.options))
        far = wire.own(listener.accept(PATIENCE))
    request = near.isend(noise(LARGE))
    assert same(far.recv(timeout=PATIENCE), noise(LARGE))
    request.wait(PATIENCE)
    assert far.stats()["fabric"]["bytes_read"] == LARGE


def test_a_forked_child_leaves_its_parents_connection_alone(wire):
    near, far = wire.pair()
    source = noise(LARGE)

    def exchange(near, far):
        request = near.isend(source)
        assert same(far.recv(timeout=PATIENCE), source)
        request.wait(PATIENCE)

    def child():
        with pytest.raises(pinwire.ClosedError):
            near.send(1)
        near.close()
        far.close()
        exchange(*wire.pair())

    exchange(near, far)
    wire.fork(child).finish()
    exchange(near, far)
    assert far.stats()["fabric"]["bytes_read"] == 2 * LARGE


def test_info_says_why_a_port_does_not_open(monkeypatch):
    def refuse(*_):
        raise pinwire.UnavailableError("no memory")

    assert set(info.check().facts["ports"].values()) == {None}
    monkeypatch.setattr(over_fabric, "open_packets", refuse)
    finding = info.check()
    assert finding.state == "limited" and "no memory" in finding.why


def test_info_lists_the_providers_or_says_what_is_missing(monkeypatch):
    assert {fabric.native(), fabric.RXM} <= set(info.check().facts["providers"])
    monkeypatch.setattr(providers, "_is_compiled", lambda: False)
    finding = info.check()
    assert finding.state == "absent" and "without libfabric's headers" in finding.why
