"""What people really type works, or gets a warning or an error that names the true cause."""

import os
import warnings
from datetime import timedelta

import pytest
from support.peers import KEY

import pinwire
from pinwire._options import resolve
from pinwire.cli import parameters


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("30s", 30), ("500 ms", 0.5), ("2min", 120), (" 1E1 ", 10), (timedelta(seconds=3), 3)],
)
def test_a_time_may_have_a_unit(given, seconds):
    options = resolve({"peer_timeout": given, "spin": given})
    assert options.peer_timeout == options.spin == seconds


@pytest.mark.parametrize("given", ["5m", "s", "-1s", "1,5s", timedelta(-1)])
def test_a_time_that_is_unclear_is_refused(given):
    with pytest.raises(ValueError, match="30s or 500ms"):
        resolve({"peer_timeout": given})


def test_a_number_with_two_readings_gets_a_warning_with_both(monkeypatch):
    monkeypatch.setenv("PINWIRE_EAGER_LIMIT", "1.000")
    with pytest.warns(UserWarning, match="read as 1 and not as 1000") as said:
        assert resolve({}).eager_limit == 1
    assert said[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        resolve({"eager_limit": "1.5k", "spin": "0.001", "peer_timeout": 2.125})


@pytest.mark.parametrize("key", ["\r", " ", '""', "''\n"])
def test_a_blank_key_gets_a_warning(monkeypatch, key):
    monkeypatch.setenv("PINWIRE_AUTHKEY", key)
    with pytest.warns(UserWarning, match="PINWIRE_AUTHKEY holds only"):
        assert resolve({}).authkey == key.encode()


def test_a_key_that_differs_by_its_line_end_is_pointed_out(wire):
    listener = wire.listen(authkey="secret")
    with pytest.raises(pinwire.AuthError, match="line end"):
        pinwire.connect(listener.address, authkey="secret\r")
    with pytest.raises(pinwire.AuthError, match=r"another authkey$"):
        pinwire.connect(listener.address, authkey="other")


@pytest.mark.parametrize("start", ["./", "../", "~/", "tmp/", "$HOME/"])
def test_a_name_that_looks_like_a_path_works_with_a_warning(start):
    with pytest.warns(UserWarning, match="not a file.*shm:///"):
        pinwire.listen(f"shm://{start}{os.getpid()}").close()
    with warnings.catch_warnings(action="error"):
        pinwire.listen(f"shm://job-{os.getpid()}/rank0").close()


def test_a_path_and_a_host_with_a_port_are_addresses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = type(tmp_path)("socket")
    with pinwire.listen(path) as listener, pinwire.connect(tmp_path / "socket"):
        assert listener.address == f"shm://{tmp_path}/socket"
    with pinwire.listen(("127.0.0.1", 0), authkey=KEY) as listener:
        port = int(listener.address.rpartition(":")[2])
        for address in ("127.0.0.1", port), listener.address + "/":
            with pinwire.connect(address, authkey=KEY), listener.accept(timedelta(seconds=30)):
                pass


@pytest.mark.parametrize(
    ("typed", "hint"), [("eager", "eager_limit"), ("auth_key", "authkey"), ("duplex", None)]
)
def test_only_a_close_name_is_suggested(typed, hint):
    with pytest.raises(TypeError, match=f"did you mean {hint}" if hint else "lists them all"):
        pinwire.pair(**{typed: 1})


def test_every_wait_takes_a_timedelta(wire):
    conn, _ = wire.pair()
    brief, request, pool = timedelta(milliseconds=2), conn.irecv(1), pinwire.Pool(8, "u1", 1)
    taken = pool.get(brief)
    assert taken.size == 8 and not conn.poll(brief) and not pinwire.wait([conn], brief)
    for wait in (
        lambda: conn.recv(timeout=brief),
        lambda: conn.call("nobody", timeout=brief),
        lambda: request.wait(brief),
        lambda: pinwire.wait_all([request], brief),
        lambda: pool.get(brief),
        lambda: wire.listen().accept(brief),
    ):
        with pytest.raises(TimeoutError, match=r"0\.002 s"):
            wait()


@pytest.mark.parametrize(("typed", "other"), [("65,536", "65536"), ("1,5MB", r"1\.5MB")])
def test_a_list_of_sizes_that_could_be_one_size_gets_a_warning(typed, other):
    with pytest.warns(UserWarning, match=f"and not as {other}"):
        assert len(parameters.sizes(None, None, (typed,))) == 2
