import os

import pytest
from support import gear
from support.doubles import checked
from support.peers import PATIENCE

import pinwire


@pytest.fixture(scope="package", autouse=True)
def some_device():
    if not gear.ON_HARDWARE:
        return
    gear.switch_on()  # which starts no driver there, and spares each child PyTorch's import
    if not any(map(gear.is_present, gear.DEVICES[1:])):
        pytest.exit("this machine has no accelerator; `pinwire info` says why", 1)


@pytest.fixture
def start(wire):
    """Runs `function(*args)` in a child that has devices. Keywords are the doubles' switches."""

    def start(function, *args, **switches):
        @checked
        def run():
            gear.switch_on(**switches)
            function(*args)

        return wire.fork(run)

    return start


@pytest.fixture
def solo(start):
    return lambda function, **switches: start(function, **switches).finish()


@pytest.fixture
def duet(start):
    """Runs two functions at the ends of a connection, each in a process with its own switches."""

    def duet(first, second, switches=({}, {}), exits=(0, 0), **options):
        ends = pinwire.pair(**options)

        def run(function, own):
            ends[1 - own].close()
            if gear.ON_HARDWARE:  # libnrt takes every core unless it is told otherwise
                os.environ.setdefault("NEURON_RT_VISIBLE_CORES", str(own))
            with ends[own] as conn:
                function(conn)

        children = [
            start(run, one, own, **switches[own]) for own, one in enumerate((first, second))
        ]
        for end in ends:
            end.close()
        for child, code in zip(children, exits, strict=True):
            child.finish(code)

    return duet


@pytest.fixture
def looped(solo):
    """Runs `test(carry)` in a child. `carry(obj, into=None, **keywords)` sends and receives."""

    def looped(test):
        def carry(obj, into=None, **keywords):
            request = far.irecv(**keywords) if into is None else far.irecv_into(into)
            try:
                near.send(obj, timeout=PATIENCE)
            except BaseException:
                assert request.cancel()
                raise
            return request.wait(PATIENCE)

        def run():
            nonlocal near, far
            near, far = pinwire.pair()
            with near, far:
                test(carry)

        near = far = None
        solo(run)

    return looped
