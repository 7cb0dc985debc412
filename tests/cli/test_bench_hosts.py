"""`pinwire bench` with `--listen` and `--connect`."""

import os
import select
import subprocess
import sys

import pytest
from support.peers import ANY_PORT, PATIENCE, in_thread

import pinwire
from pinwire.cli.bench import measure, remote

QUICK = ("bench", "--seconds=0.05", "--sizes=8,300k")
KEY = {"PINWIRE_AUTHKEY": "key"}


def test_a_run_between_two_commands_after_one_with_a_wrong_key(cli, cleanup):
    command = [sys.executable, "-m", "pinwire", "bench", "--listen", ANY_PORT]
    server = subprocess.Popen(command, env=os.environ | KEY, stdout=subprocess.PIPE, text=True)
    cleanup.enter_context(server)
    cleanup.callback(server.kill)
    assert select.select([server.stdout], [], [], PATIENCE)[0]
    address = server.stdout.readline().split()[-1]
    assert "authkey" in cli(*QUICK, "--connect", address, PINWIRE_AUTHKEY="wrong").error(1)
    outcome = cli(*QUICK, "--json", "--connect", address, PINWIRE_TRANSPORT="socket", **KEY)
    assert (outcome.status, outcome.err, server.wait(PATIENCE)) == (0, "", 0)
    assert (outcome.json["address"], outcome.json["transport"]) == (address, "socket")
    rows = outcome.json["sizes"]
    assert [(row["bytes"], row["path"]) for row in rows] == [(8, "socket"), (307_200, "socket")]
    assert all(row["pipe"]["latency_us"] > 0 for row in rows)


@pytest.fixture
def served(monkeypatch):
    """The address of a far end that runs in a thread, and the future of its end."""
    monkeypatch.setenv("PINWIRE_AUTHKEY", "key")
    near, far = pinwire.pair()
    with near, far:
        ending = in_thread(remote.serve, remote.HostAddress("127.0.0.1", 0), far.send)
        return near.recv(timeout=PATIENCE), ending


def test_the_table_names_the_far_end_and_the_transport(cli, served):
    address, ending = served
    assert f"with {address} by shm" in cli(*QUICK, "--connect", address).out
    ending.result(PATIENCE)


def test_the_table_says_when_it_was_encrypted(cli, served):
    address, ending = served
    outcome = cli(*QUICK, "--connect", address, PINWIRE_TRANSPORT="socket", PINWIRE_ENCRYPT="yes")
    assert f"with {address} by an encrypted socket" in outcome.out
    ending.result(PATIENCE)


def test_the_far_ends_lack_of_memory_is_told(cli, served, monkeypatch):
    address, ending = served
    monkeypatch.setattr(measure, "headroom", lambda: (1 << 20, ""))

    def have_plenty():
        measure.headroom = lambda: None

    line = cli(*QUICK, "--connect", address, prepare=have_plenty).error(1)
    assert address in line and "smaller --sizes" in line
    assert isinstance(ending.exception(PATIENCE), measure.BenchError)


def test_a_client_that_is_no_benchmark_is_refused(served):
    address, ending = served
    with pinwire.connect(address) as conn:
        conn.send("hello")
        assert "not pinwire bench" in str(ending.exception(PATIENCE))


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--listen", ANY_PORT], {}, "PINWIRE_AUTHKEY"),
        (["--listen", "shm://name"], KEY, "tcp://host:port"),
        (["--listen", "tcp://127.0.0.1"], KEY, "needs a port"),
        (["--connect", ANY_PORT], KEY, "not 0"),
        (["--listen", ANY_PORT, "--sizes=8"], KEY, "--sizes is for the other host"),
        (["--listen", ANY_PORT, "--connect", "tcp://127.0.0.1:1"], KEY, "--connect is for"),
    ],
)
def test_bad_arguments_are_one_line(cli, arguments, variables, words):
    assert words in cli("bench", *arguments, **variables).error(2)
