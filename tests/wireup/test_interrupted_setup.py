"""Ctrl-C at any point of `listen` or `connect` leaves nothing behind."""

import gc
import itertools
import sys
from functools import partial

import pytest
from support import leaks
from support.peers import ANY_PORT, KEY, PATIENCE, eventually, unique_address

import pinwire

SETUP = "pinwire._api", "pinwire._wireup", "pinwire._linux.poller", "pinwire._util.deadline"
PLACES = {
    "shm": (unique_address, {}),
    "tcp": (lambda: ANY_PORT, {"authkey": KEY}),
    "socket": (lambda: ANY_PORT, {"authkey": KEY, "transport": "socket"}),
    "encrypted": (lambda: ANY_PORT, {"authkey": KEY, "transport": "socket", "encrypt": True}),
}


def interrupt_at(point, call):
    """Python runs signal handlers where a function starts or a built-in one returns."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith(SETUP)
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        made = call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    made.close()
    return False


def sweep(call):
    call().close()
    gc.freeze()
    before = leaks.descriptors()
    for point in itertools.count():
        interrupted = interrupt_at(point, call)
        gc.collect()
        assert eventually(lambda: not leaks.descriptors() - before, 2), f"at point {point}"
        if not interrupted:
            assert point > 10
            return


@pytest.mark.parametrize("place", ["shm", "tcp"])
def test_an_interrupted_listen(wire, place):
    address, options = PLACES[place]
    wire.fork(sweep, partial(pinwire.listen, address(), **options)).finish()


@pytest.mark.parametrize("place", PLACES)
def test_an_interrupted_connect(wire, place):
    address, options = PLACES[place]
    with pinwire.listen(address(), **options) as listener:
        connect = partial(pinwire.connect, listener.address, timeout=PATIENCE, **options)
        wire.fork(sweep, connect).finish()
