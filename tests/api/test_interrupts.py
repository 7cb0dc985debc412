"""A signal handler may raise anything, or call pinwire, at any line."""

import dataclasses
import gc
import itertools
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.peers import PATIENCE
from support.values import carry

import pinwire
from pinwire import aio

PACKAGE = str(Path(pinwire.__file__).parent)
ERRORS = pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError, TypeError])


@pinwire.register(name="test_interrupts.Step")
@dataclasses.dataclass
class Step:
    number: int


def strike(line, error, call):
    """Raises at that line of the call. Returns its result in a list, or else an empty list.

    Like a signal handler, a trace function is given the frame that it interrupts.
    """
    lines, raised = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and next(lines) == line:
            raised.append(True)
            raise error("from the handler")
        return trace

    gc.disable()  # Python itself swallows what is raised in a finaliser
    sys.settrace(trace)
    try:
        result = [call()]
    except error as caught:
        assert caught.args == ("from the handler",)
        return []
    finally:
        sys.settrace(None)
        gc.enable()
    assert not raised, "the exception was swallowed"
    return result


def each_line(error, attempt):
    """`attempt(struck)` wraps its call in `struck`, and then checks that nothing is lost."""
    results = []
    for line in itertools.count():
        attempt(lambda call, line=line: results.extend(strike(line, error, call)) or results)
        if results:
            assert line, "the call ran no line of Python"
            return


def message():
    return {
        "tensor": torch.ones(2),
        "records": np.ones(1, "u1,U3"),
        "step": Step(1),
        "set": {1},
        "large": np.ones(20_000),
    }


def pickled():
    return message() | {"object": SimpleNamespace(a=torch.ones(4)[1:], b=np.ones(2))}


def awaited(conn):
    coroutine = aio.Connection(conn).recv()
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value


RECEIVES = {
    "recv": lambda conn: conn.recv(),
    "recv_into": lambda conn: conn.recv_into(message()).value,
    "for": next,
    "aio": awaited,
}


@ERRORS
@pytest.mark.parametrize("make", [message, pickled])
@pytest.mark.parametrize("name", RECEIVES)
def test_a_receive_loses_no_message(wire, error, make, name):
    near, far = wire.pair(allow_pickle=make is pickled, eager_limit="1M")
    expected = repr(carry((near, far), make()))

    def attempt(struck):
        near.send(make())
        got = struck(lambda: RECEIVES[name](far)) or [far.recv(timeout=0)]
        assert repr(got[0]) == expected and not far.poll()

    each_line(error, attempt)


@ERRORS
def test_a_request_gives_its_message_at_the_next_wait(wire, error):
    near, far = wire.pair(eager_limit="1M")

    def attempt(struck):
        near.send(message())
        request = far.irecv()
        struck(request.wait)
        assert request.wait(0)["step"] == Step(1)

    each_line(error, attempt)


@ERRORS
@pytest.mark.parametrize("make", [message, pickled])
def test_a_send_is_whole_or_absent(wire, error, make):
    near, far = wire.pair(allow_pickle=make is pickled, eager_limit="1M")
    expected = repr(carry((near, far), make()))

    def attempt(struck):
        value = make()
        sent = struck(lambda: near.send(value))
        near.send("next")
        got = list(iter(lambda: repr(far.recv(timeout=0)), "'next'"))
        assert got == [expected] or not (got or sent)

    each_line(error, attempt)


@ERRORS
def test_the_first_use_of_a_pair_leaves_it_usable(error):
    def attempt(struck):
        near, far = pinwire.pair()
        with near, far:
            near.send("first")
            assert (struck(far.recv) or [far.recv(timeout=0)]) == ["first"]

    each_line(error, attempt)


@ERRORS
def test_accept_loses_no_connection(wire, error):
    listener = wire.listen()

    def attempt(struck):
        with pinwire.connect(listener.address) as client:
            client.send("hello")
            with (struck(listener.accept) or [listener.accept(0)])[0] as server:
                assert server.recv(timeout=0) == "hello"

    each_line(error, attempt)


@ERRORS
@pytest.mark.parametrize("name", ["call", "notify", "window", "poll", "wait"])
def test_other_calls_leave_the_connection_working(wire, error, name):
    near, far = wire.pair()
    far.on("echo", lambda value: value)
    key = far.expose(np.ones(4), writable=True).key
    calls = {
        "call": lambda: near.call("echo", np.ones(20_000)),
        "notify": lambda: near.notify("echo", 1),
        "window": lambda: near.open_window(key).write(np.ones(4)),
        "poll": lambda: near.poll(0.03),
        "wait": lambda: pinwire.wait([near, far], 0.03),
    }

    def attempt(struck):
        struck(calls[name])
        assert near.call("echo", 5, timeout=PATIENCE) == 5
        assert carry((far, near), "next") == "next"

    each_line(error, attempt)


@ERRORS
def test_after_an_interrupted_close_the_next_one_closes(wire, error):
    def attempt(struck):
        near, far = wire.pair()
        near.send("last")
        struck(near.close)
        near.close()
        assert list(far) == ["last"]
        far.close()

    each_line(error, attempt)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_connect_raises_the_handlers_own_exception(wire, error):
    listener = wire.listen()

    def attempt(struck):
        struck(lambda: wire.own(pinwire.connect(listener.address)))

    attempt(lambda call: call())
    each_line(error, attempt)


@pytest.mark.parametrize("method", ["done", "cancel", "wait"])
def test_a_handler_may_use_the_request_that_it_interrupts(wire, method):
    near, far = wire.pair()
    seen = []

    def handle(*_):
        try:
            seen.append(getattr(request, method)())
        except pinwire.PinwireError as error:
            seen.append("cannot wait" not in str(error))

    class Ring:
        pass

    pinwire.register(Ring, lambda _: 0, lambda _: signal.raise_signal(signal.SIGUSR1) or "made")
    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        near.send(Ring())
        request = far.irecv()
        assert request.wait() == "made" and seen == [False]
    finally:
        signal.signal(signal.SIGUSR1, previous)
