"""Which path a message takes over shared memory, and what happens when CMA fails."""

import itertools
import logging

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, noise, same
from support.peers import PATIENCE

import pinwire
from pinwire._api import reports

SETTINGS = ["auto", "get", "put", "off"]
SEVERAL_CALLS = 13 << 20  # one CMA call moves 4 MiB at most
UNTIL_TRIED = 32  # messages, after which a new process has tried every method
FIRST_FAILS = "cma_err=1:2:8"  # and the next call would succeed
SECOND_FAILS = "cma_err=1:2:0"
THIRD_FAILS = "cma_err=1:2:1"

each_way = pytest.mark.parametrize("way", ["get", "put"])


def move(sender, receiver, size=LARGE, target=None, **keywords):
    """Checks the bytes, and returns the path that both sides report."""
    sent = noise(size, size)
    target = np.zeros(size, np.uint8) if target is None else target
    send = sender.isend(sent, **keywords)
    path = receiver.recv_into(target).path
    send.wait(PATIENCE)
    assert same(target, sent)
    assert send.status.path == path
    return path


def fallbacks(conn):
    return conn.stats()["fallbacks"]


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    monkeypatch.setattr(reports, "_warned", set())
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if (record.name, record.levelno) == ("pinwire", logging.WARNING)
    ]


@pytest.mark.parametrize(
    ("cma", "large"), [("get", "cma-get"), ("put", "cma-put"), ("off", "stream")]
)
def test_size_decides_the_path(wire, cma, large):
    a, b = wire.pair(cma=cma)
    paths = {0: "inline", 2048: "inline", 2049: "eager", 65_536: "eager", 65_537: large}
    assert {size: move(a, b, size) for size in paths} == paths
    assert move(a, b, SEVERAL_CALLS) == large
    assert move(a, b, MEDIUM, sync=True) == "stream"
    assert fallbacks(a) == fallbacks(b) == {}


def test_the_senders_eager_limit_decides(wire):
    a, b = wire.pair(cma="get", eager_limit=100, far={"eager_limit": "1 MB"})
    assert [move(a, b, size) for size in (100, 101)] == ["inline", "cma-get"]
    assert [move(b, a, size) for size in (10**6, 10**6 + 1)] == ["eager", "cma-get"]


@pytest.mark.parametrize(("sender", "receiver"), list(itertools.product(SETTINGS, repeat=2)))
def test_off_wins_and_then_the_receivers_setting(wire, sender, receiver):
    def receive(conn):
        for _ in range(UNTIL_TRIED):
            assert same(conn.recv(), noise(LARGE))

    conn, child = wire.spawn(receive, cma=sender, strict=True, far={"cma": receiver})
    for _ in range(UNTIL_TRIED):
        conn.send(noise(LARGE))
    child.finish()
    way = sender if receiver == "auto" else receiver
    expected = {"stream", "cma-get"} if way == "auto" else {f"cma-{way}"}
    if "off" in (sender, receiver):
        expected = {"stream"}
    assert set(conn.stats()["sent"]["paths"]) == expected


@pytest.mark.parametrize(("size", "guessed"), [(100_000, 16), (8 << 20, 3)])
def test_auto_tries_each_way_for_each_size(wire, size, guessed):
    def check():
        a, b = wire.pair()
        for _ in range(UNTIL_TRIED):
            move(a, b)
        paths = [move(a, b, size) for _ in range(UNTIL_TRIED)]
        assert len(set(paths[:guessed])) == 1 and set(paths) == {"stream", "cma-get"}
        assert fallbacks(b) == {}

    wire.fork(check).finish()


def test_auto_keeps_trying_the_slower_way(wire):
    a, b = wire.pair()
    sent, target = noise(70_000), bytearray(70_000)
    paths = []
    for _ in range(1200):
        a.isend(sent)
        paths.append(b.recv_into(target).path)
    assert set(paths[100:]) == {"stream", "cma-get"}


@each_way
@pytest.mark.parametrize("faults", [FIRST_FAILS, SECOND_FAILS])
def test_a_cma_failure_streams_the_rest_and_turns_cma_off(wire, way, faults):
    a, b = wire.pair(cma=way, faults=faults)
    assert move(a, b, SEVERAL_CALLS) == "stream"
    assert fallbacks(a) == fallbacks(b) == {"a CMA call failed": 1}
    assert [move(a, b) for _ in range(8)] == ["stream"] * 8
    assert fallbacks(b) == {"a CMA call failed": 9}


@each_way
def test_a_strided_transfer_goes_on_from_where_cma_failed(wire, way):
    a, b = wire.pair(cma=way, faults=THIRD_FAILS)  # a get first reads the list of runs
    sent = noise(4000 * 3001).reshape(4000, 3001)[::-1, :3000]
    memory = np.zeros((4000, 3007), np.uint8)
    a.isend(sent)
    assert b.recv_into(memory[:, 7:]).path == "stream"
    assert same(memory, np.pad(sent, [(0, 0), (7, 0)]))


@each_way
def test_a_cma_failure_concerns_that_peer_alone(wire, way):
    def serve(conn):
        for message in conn:
            conn.send(message)

    # The receiver makes the calls of a get, and the sender those of a put.
    failing, _ = wire.spawn(serve, cma=way, far={"faults": SECOND_FAILS})
    healthy, _ = wire.spawn(serve, cma=way)
    for conn in [failing, healthy] * 3:
        conn.send(noise(LARGE))
        assert same(conn.recv(), noise(LARGE))
    direction = "sent" if way == "get" else "received"
    counts = [
        {path: tally["messages"] for path, tally in conn.stats()[direction]["paths"].items()}
        for conn in (failing, healthy)
    ]
    assert counts == [{f"cma-{way}": 1, "stream": 2}, {f"cma-{way}": 3}]
    assert fallbacks(healthy) == {}


@each_way
def test_a_finely_strided_array_streams_and_leaves_cma_on(wire, way):
    a, b = wire.pair(cma=way)
    assert move(a, b, target=np.zeros(2 * LARGE, np.uint8)[::2]) == "stream"
    a.isend(noise(2 * LARGE)[::2])
    assert b.recv_into(bytearray(LARGE)).path == "stream"
    assert list(fallbacks(b).values()) == [2]
    assert move(a, b) == f"cma-{way}"


@each_way
@pytest.mark.parametrize("strict_end", [0, 1])
@pytest.mark.parametrize(
    ("faults", "reason"), [("cma_notavail=1:1", "absent"), (SECOND_FAILS, "failed")]
)
def test_strict_raises_on_both_sides_instead_of_falling_back(wire, way, strict_end, faults, reason):
    a, b = wire.pair(cma=way, faults=faults, strict=strict_end == 0, far={"strict": strict_end})
    send = a.isend(noise(SEVERAL_CALLS))
    for call in (b.recv, send.wait):
        with pytest.raises(pinwire.UnavailableError, match=reason):
            call(timeout=PATIENCE)
    assert move(a, b, TINY) == "inline"
    assert move(a, b, TINY, sync=True) == "stream"


def test_strict_allows_what_auto_chooses(wire):
    a, b = wire.pair(strict=True, faults="cma_notavail=1:1")
    assert {move(a, b) for _ in range(10)} == {"stream"}


def test_each_kind_of_fallback_is_one_warning(wire, warnings_logged, capfd):
    a, b = wire.pair(cma="get")
    move(a, b)
    assert warnings_logged() == []
    for faults in ["cma_notavail=1:1", FIRST_FAILS] * 2:
        a, b = wire.pair(cma="get", faults=faults)
        for _ in range(3):
            move(a, b)
            move(b, a)
    absent, failed = warnings_logged()
    assert "absent" in absent
    assert "failed" in failed
    assert capfd.readouterr() == ("", "")


def test_auto_warns_when_cma_turns_out_to_be_absent(wire, warnings_logged):
    def check():
        a, b = wire.pair(faults="cma_notavail=1:1")
        for _ in range(UNTIL_TRIED):
            move(a, b)
        assert len(warnings_logged()) == len(fallbacks(b)) == 1

    wire.fork(check).finish()  # earlier tests may have taught this process to try CMA rarely


def test_the_debug_log_names_each_path_that_is_chosen(wire, caplog):
    a, b = wire.pair(cma="put")
    move(a, b, MEDIUM)
    assert caplog.text == ""
    caplog.set_level(logging.DEBUG, "pinwire")
    a, b = wire.pair(cma="put")
    for size in (TINY, MEDIUM, LARGE):
        caplog.clear()
        assert move(a, b, size) in caplog.text
