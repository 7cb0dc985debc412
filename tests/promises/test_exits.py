"""A process that ends well closes its connections, and a crash never looks like that."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support.peers import PATIENCE
from support.stage import MIB, Flag

import pinwire
from pinwire import PeerClosedError, PeerLostError

PROGRAM = """
import multiprocessing, os, signal, sys, threading
import pinwire

def connect():
    conn = pinwire.connect(sys.argv[1])
    conn.send("first")
    return conn

def main():
{body}

if __name__ == "__main__":
    if sys.argv[2] == "plain":
        main()
    else:
        process = multiprocessing.get_context(sys.argv[2]).Process(target=main)
        process.start()
        process.join()
"""

ENDINGS = {
    "return": ("conn = connect()", PeerClosedError),
    "return with a global": ("global conn; conn = connect()", PeerClosedError),
    "exit 0": ("conn = connect(); sys.exit()", PeerClosedError),
    "exit 0 in with": ("with connect(): sys.exit(0)", PeerClosedError),
    "exit 1 in with": ("with connect(): sys.exit(1)", PeerLostError),
    "exit 1": ("conn = connect(); sys.exit(1)", PeerLostError),
    "exit 1 with a global": ("global conn; conn = connect(); sys.exit('failed')", PeerLostError),
    "raise": ("conn = connect(); 1 / 0", PeerLostError),
    "raise with a global": ("global conn; conn = connect(); 1 / 0", PeerLostError),
    "raise in with": ("try:\n  with connect(): 1 / 0\nexcept Exception: pass", PeerLostError),
    "raise and catch": ("conn = connect()\ntry: 1 / 0\nexcept Exception: pass", PeerClosedError),
    "raise after close": ("connect().close(); 1 / 0", PeerClosedError),
    "raise in a thread": (
        "def run(): conn = connect(); 1 / 0\nthreading.Thread(target=run).start()",
        PeerLostError,
    ),
    "return from a thread": (
        "def run(): conn = connect()\nthreading.Thread(target=run).start()",
        PeerClosedError,
    ),
    "a daemon thread still waits": (
        "threading.Thread(target=connect().recv, daemon=True).start()",
        PeerClosedError,
    ),
    "ctrl-c": ("conn = connect(); signal.default_int_handler(2, None)", PeerLostError),
    "sigterm": ("conn = connect(); signal.raise_signal(signal.SIGTERM)", PeerLostError),
    "_exit": ("conn = connect(); os._exit(0)", PeerLostError),
}
CASES = [(name, how) for name in ENDINGS for how in ("plain", "fork")]
# Python tells its exit code to multiprocessing only, so elsewhere these are normal exits.
CASES.remove(("exit 1", "plain"))
CASES.remove(("exit 1 with a global", "plain"))
CASES += [
    (name, how) for name in ("return with a global", "raise") for how in ("spawn", "forkserver")
]


@pytest.fixture
def launch(wire, cleanup, tmp_path, tmp_path_factory, monkeypatch):
    """Runs `body` as the main function of a new program. Returns its connection and process."""
    # Without cached bytecode each program would take seconds to start.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))

    def launch(body, how):
        script = tmp_path / "program.py"
        script.write_text(PROGRAM.format(body=textwrap.indent(body, "    ")))
        listener = wire.listen()
        command = [sys.executable, script, listener.address, how]
        process = cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        cleanup.callback(process.send_signal, signal.SIGKILL)
        conn = wire.own(listener.accept(PATIENCE))
        assert conn.recv() == "first"
        return conn, process

    return launch


@pytest.mark.parametrize(("name", "how"), CASES)
def test_the_peer_learns_how_a_process_ended(launch, name, how):
    body, expected = ENDINGS[name]
    conn, process = launch(body, how)
    with pytest.raises(expected):
        conn.recv(timeout=PATIENCE)
    complaints = process.communicate(timeout=PATIENCE)[1].decode()
    assert "pinwire/_" not in complaints and "Exception ignored" not in complaints
    assert process.returncode not in (-signal.SIGSEGV, -signal.SIGABRT)


@pytest.mark.parametrize("how", ["plain", "fork", "spawn"])
def test_exit_finishes_posted_sends_and_waits_for_threads(launch, how):
    conn, process = launch(
        "conn = connect()\n"
        "def later(): conn.recv(); conn.isend(bytes(1 << 20))\n"
        "threading.Thread(target=later).start()",
        how,
    )
    assert not conn.poll(0.1)
    conn.send("go on")
    assert conn.probe(timeout=PATIENCE).nbytes == MIB
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.05)
    assert list(conn) == [bytes(MIB)]
    assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(lambda: None, PeerClosedError), (lambda: 1 / 0, PeerLostError)],
    ids=["return", "raise"],
)
@pytest.mark.parametrize("used", [True, False], ids=["used", "unused"])
def test_the_other_end_of_a_pair_learns_how_a_child_ended(wire, ending, expected, used):
    def work(conn):
        if used:
            conn.send("first")
        ending()

    near, far = pinwire.pair()
    wire.fork(work, far)
    far.close()
    with near, pytest.raises(expected):
        assert not used or near.recv() == "first"
        near.recv(timeout=PATIENCE)


def test_a_child_that_inherited_both_ends_sees_its_parent_die(wire):
    noticed = Flag()

    def parent():
        near, far = pinwire.pair()
        if os.fork() == 0:
            try:
                far.send("up")
                far.recv(timeout=PATIENCE)
            except PeerLostError:
                noticed.set()
            finally:
                os._exit(0)
        near.recv()
        died.set()
        signal.raise_signal(signal.SIGKILL)

    died = Flag()
    wire.fork(parent)
    assert noticed.wait() - died.wait() < 1
