"""Active messages: `on`, `call` and `notify`."""

import enum
import multiprocessing
import sys
import threading
import time

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, eventually, in_thread

import pinwire


@pytest.fixture
def ends(wire):
    client, server = wire.pair()
    server.on("echo", lambda value: value)
    return client, server


@pytest.fixture
def gate(ends):
    """The handler "hold" sets `entered`, and returns its argument once the gate is set."""
    gate = threading.Event()
    gate.entered = threading.Event()

    def hold(value):
        gate.entered.set()
        gate.wait(PATIENCE)
        return value

    ends[1].on("hold", hold)
    yield gate
    gate.set()


def test_handlers_run_in_order_on_one_library_thread(ends):
    client, server = ends
    seen, threads = [], set()
    server.on("add", lambda n: (seen.append(n), threads.add(threading.current_thread().name)))
    server.on("count", lambda _: len(seen))
    for number in range(3000):
        client.notify("add", number)
    assert client.call("count") == 3000
    assert (seen, threads) == (list(range(3000)), {"pinwire-handlers"})


def test_calls_and_tagged_messages_do_not_meet(ends):
    client, server = ends
    pending = client.irecv()
    client.send("plain")
    assert client.call("echo", ("", 1)) == ("", 1)
    assert (server.recv(), server.poll(), pending.done()) == ("plain", False, False)


def test_each_of_many_threads_gets_its_own_reply(ends):
    def work(number):
        return all(ends[0].call("echo", [number, turn]) == [number, turn] for turn in range(100))

    futures = [in_thread(work, number) for number in range(6)]
    assert all(future.result(PATIENCE) for future in futures)


def test_a_failure_carries_its_type_text_and_traceback(ends):
    def look_up(key):
        return {}[key]

    ends[1].on("look", look_up)
    with pytest.raises(pinwire.RemoteError, match="KeyError: 'clé'") as caught:
        ends[0].call("look", "clé")
    assert "in look_up\n    return {}[key]" in str(caught.value)


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    "error",
    [SystemExit(3), KeyboardInterrupt(), pinwire.PeerLostError("elsewhere"), UnprintableError()],
    ids=lambda error: type(error).__name__,
)
def test_any_exception_harms_only_its_own_call(ends, error, caplog):
    def fail(_):
        raise error

    ends[1].on("fail", fail)
    with pytest.raises(pinwire.RemoteError, match=type(error).__name__):
        ends[0].call("fail", timeout=PATIENCE)
    ends[0].notify("fail")
    assert ends[0].call("echo", 1, timeout=PATIENCE) == 1
    assert "the notification 'fail' failed" in caplog.messages[-1]


def test_a_value_that_cannot_travel_harms_only_its_own_call(ends):
    ends[1].on("bad", lambda _: [object()])
    with pytest.raises(pinwire.RemoteError, match=r"TypeError: cannot send obj\[0\]"):
        ends[0].call("bad")
    with pytest.raises(TypeError, match=r"cannot send obj\[0\]"):
        ends[0].call("echo", [object()])
    assert ends[0].call("echo") is None


@pytest.mark.parametrize("size", [20_000, 200_000])
def test_an_argument_or_result_above_the_limit_harms_only_its_own_call(wire, size):
    client, server = wire.pair(max_message_bytes=10_000)
    server.on("zeros", lambda count: np.zeros(count, np.uint8))
    with pytest.raises(pinwire.RemoteError, match="LimitError"):
        client.call("zeros", bytes(size), timeout=PATIENCE)
    with pytest.raises(pinwire.LimitError, match="max_message_bytes"):
        client.call("zeros", size, timeout=PATIENCE)
    assert client.call("zeros", 2, timeout=PATIENCE).tolist() == [0, 0]


def test_early_calls_wait_for_the_first_on_and_then_unknown_names_fail(wire):
    client, server = wire.pair()
    early = in_thread(client.call, "second", 2)
    assert eventually(lambda: client.stats()["sent"]["messages"])
    assert not early.done()
    server.on("first", str)
    server.on("second", float)
    assert early.result(PATIENCE) == 2.0
    with pytest.raises(pinwire.RemoteError, match=r"no handler is named 'third'.*'first'"):
        client.call("third")


def test_on_replaces_a_handler(ends):
    ends[1].on("echo", lambda _: "new")
    assert ends[0].call("echo") == "new"


def test_a_handler_may_send_and_notify_but_not_call_back(ends):
    client, server = ends
    notes = []
    client.on("note", notes.append)
    server.on("talk", lambda value: (server.send(value), server.notify("note", value)))
    server.on("back", lambda _: server.call("note"))
    client.call("talk", 5)
    assert (client.recv(), eventually(lambda: notes)) == (5, [5])
    with pytest.raises(pinwire.RemoteError, match="cannot call on its own connection"):
        client.call("back")


def test_a_handler_may_call_another_process(wire, ends):
    def backend(conn):
        conn.on("double", lambda value: 2 * value)
        conn.recv()

    far, child = wire.spawn(backend)
    ends[1].on("forward", lambda value: far.call("double", value))
    assert ends[0].call("forward", 4, timeout=PATIENCE) == 8
    far.send(None)
    child.finish()


@pytest.mark.parametrize("size", [1, 200_000])
def test_a_late_reply_goes_to_nobody(ends, gate, size):
    client, _ = ends
    with pytest.raises(TimeoutError, match="'hold' got no reply"):
        client.call("hold", bytes(size), timeout=0.3)
    gate.set()
    assert client.call("echo", "fresh", timeout=PATIENCE) == "fresh"
    assert client.stats()["queued"] == 0


def test_a_large_call_that_times_out_in_the_queue_never_runs(ends, gate):
    client, server = ends
    seen = []
    server.on("note", seen.append)
    client.notify("hold")
    with pytest.raises(TimeoutError, match="'note' got no reply"):
        client.call("note", bytes(200_000), timeout=0.02)
    gate.set()
    client.call("echo", timeout=PATIENCE)
    assert seen == []


def test_closing_here_ends_a_call(ends, gate):
    calling = in_thread(ends[0].call, "hold")
    assert gate.entered.wait(PATIENCE)
    ends[0].close()
    assert type(calling.exception(PATIENCE)) is pinwire.ClosedError


def test_a_peer_that_dies_in_a_handler_is_lost(wire):
    def server(conn):
        conn.on("hang", lambda _: (conn.send("in"), time.sleep(PATIENCE)))
        conn.recv()

    conn, child = wire.spawn(server)
    calling = in_thread(conn.call, "hang")
    assert conn.recv() == "in"
    child.kill()
    assert type(calling.exception(PATIENCE)) is pinwire.PeerLostError


def test_the_handler_that_prompts_a_close_still_replies(wire):
    def server(conn):
        stop = threading.Event()
        conn.on("stop", lambda _: (stop.set(), time.sleep(0.05), "bye")[2])
        stop.wait(PATIENCE)

    conn, child = wire.spawn(server)
    assert conn.call("stop") == "bye"
    child.finish()


def test_a_close_lets_the_notifications_that_have_arrived_run(wire):
    sys.setswitchinterval(1e-5)  # so that the close can fall between two handlers
    try:
        for _ in range(30):
            client, server = wire.pair()
            seen = []
            for number in range(100):
                client.notify("note", number)
            client.close()
            server.on("note", seen.append)
            server.close()
            assert seen == list(range(100))
    finally:
        sys.setswitchinterval(0.005)


def test_a_stopped_caller_does_not_hold_up_others_and_gets_the_result_as_it_was(wire, ends):
    state, stopped = np.zeros(1_000_000), threading.Event()

    def caller(conn):
        assert not conn.call("get").any()

    conn, child = wire.spawn(caller)
    conn.on("get", lambda _: (child.stop(), stopped.set(), state)[2])
    ends[1].on("change", lambda _: state.fill(1))
    assert stopped.wait(PATIENCE)
    ends[0].call("change", timeout=PATIENCE)
    child.resume()
    child.finish()


def test_bad_arguments(ends):
    async def coroutine(_):
        pass

    client, server = ends
    for attempt, words in [
        (lambda: server.on(1, str), "name.* str"),
        (lambda: client.call(b"echo"), "name.* str"),
        (lambda: client.notify(None), "name.* str"),
        (lambda: server.on("a", None), "callable"),
        (lambda: server.on("a", coroutine), "pinwire.aio"),
    ]:
        with pytest.raises(TypeError, match=words):
            attempt()
    server.close()
    with pytest.raises(pinwire.ClosedError):
        server.on("a", str)
    with pytest.raises(pinwire.PeerClosedError):
        client.call("echo")


def test_a_name_may_be_a_member_of_an_enum(ends):
    name, notes = enum.StrEnum("Name", "NOTE").NOTE, []
    ends[1].on(name, notes.append)
    ends[0].notify(name, 1)
    ends[0].call(name, 2)
    ends[0].call("note", 3)
    assert notes == [1, 2, 3]


@pytest.mark.parametrize("how", ["pair", "listener"])
def test_a_handler_that_calls_a_peer_in_its_own_process_is_refused(wire, ends, how):
    near, far = map(wire.own, pinwire.pair()) if how == "pair" else wire.pair()
    far.on("inner", str)
    ends[1].on("outer", lambda _: near.call("inner", timeout=5))
    with pytest.raises(pinwire.RemoteError, match="in its own process"):
        ends[0].call("outer")


@pytest.mark.parametrize("transport", ["shm", "socket"])
def test_a_call_is_answered_after_a_long_run_of_messages(cleanup, transport):
    def serve(conn):
        conn.on("echo", lambda value: value)
        for _ in range(5):
            for _ in range(600):
                conn.send(conn.recv())
            answered.wait(PATIENCE)  # no caller reads the connection meanwhile
            answered.clear()
            conn.send("next")

    answered = multiprocessing.get_context("fork").Event()
    conn, child = Wire(cleanup, transport).spawn(serve)
    for number in range(5):
        for _ in range(600):
            conn.send(b"ping")
            assert conn.recv(timeout=PATIENCE) == b"ping"
        assert conn.call("echo", number, timeout=PATIENCE / 3) == number
        answered.set()
        assert conn.recv(timeout=PATIENCE) == "next"
    child.finish()
