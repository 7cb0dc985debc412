"""An error at each driver call in turn: right bytes or an exception, and nothing lost or leaked."""

import gc
import itertools
import re

import numpy as np
import pytest
from support import gear
from support.gear import LARGE, SMALL, double, holds, on_doubles, tensor, user_of
from support.leaks import descriptors
from support.peers import PATIENCE, eventually, unique_address
from support.producers import Interface, Producer
from support.stage import MIB, pattern

import pinwire

pytestmark = on_doubles
STATUS = {"cuda": 999, "rocm": 0x1000, "neuron": 1}
# Nothing can give back what the driver refuses to take.
RELEASES = re.compile("Free|Destroy|Release|Close|Unmap|_free|_destroy|_detach|_unlock")
# The source's kind of memory, the target's device, and the size.
ROUTES = [
    *[(one, one, size) for one in gear.DEVICES[1:] for size in (SMALL, LARGE)],
    *[(one, "cpu", 2 * MIB + 1) for one in gear.DEVICES[1:]],
    *[("cpu", one, 2 * MIB + 1) for one in gear.DEVICES[1:]],
    *[("shared", one, LARGE) for one in gear.DEVICES[1:]],
    ("vmm", "cuda:0", LARGE),
    ("staged", "cuda:0", LARGE),
]


def source_of(origin, data):
    """And a function that frees it. Allocations are new, so that each is exported again."""
    if origin == "shared":
        array = pinwire.empty(data.shape, data.dtype)
        array[:] = data
        return array, lambda: None
    if origin in ("cpu", "neuron:0"):
        return tensor(data, origin), lambda: None
    user = user_of("cuda:0" if origin in ("vmm", "staged") else origin)
    if origin in ("vmm", "staged"):
        address = user.allocate_vmm(4 * MIB, 2 * MIB, origin == "vmm")
        user.write(address + 2 * MIB - 9, data)
        return Interface(address + 2 * MIB - 9, data.size, stream=1), lambda: user.free_vmm(address)
    address = user.allocate(data.size)
    user.write(address, data)
    return Producer(origin, address, data.size), lambda: user.free(address)


def at_each_call(device, address, one_round):
    """`one_round(conn, attempt)` gives `attempt` its operation. Each round has a new connection."""
    driver, failed = double(device), []

    def attempt(operation):
        driver.fail(None, STATUS[gear.kind_of(device)], nth)
        try:
            return operation()
        except pinwire.PinwireError as error:
            # A signal reports the failure of its copy.
            assert re.sub(
                "(amd_)?signal_(wait|store).*", "amd_memory_async", driver.failed()
            ) in str(error)
        finally:
            failed.append(driver.failed())
            driver.fail(None, 0, 0)
        return operation()

    def holdings():
        counts = gear.holdings(device)
        del counts["streams"]  # the user's own
        return counts, descriptors().total()

    gc.freeze()  # or each collection would look at all that the test runner has loaded
    nth, before = 10**9, None
    for turn in itertools.count():
        with pinwire.connect(address) as conn:
            one_round(conn, attempt)
            conn.send("more" if not turn or failed[-1] else "enough")
        if before is None or RELEASES.search(failed[-1] or ""):
            before = holdings()
        assert eventually(lambda: holdings() == before, 2), (failed[-1], holdings(), before)  # noqa: B023
        if turn and not failed[-1]:
            break
        nth = turn + 1
    assert len(set(failed)) > 1


def serve(address, one_round):
    with pinwire.listen(address) as listener:
        while True:
            with listener.accept(PATIENCE) as conn:
                one_round(conn)
                if {"more": False, "enough": True}[conn.recv(timeout=PATIENCE)]:
                    return


@pytest.mark.parametrize(
    ("origin", "goal", "size"), [one for one in ROUTES if one[0] not in ("cpu", "shared")]
)
def test_in_the_sender(start, origin, goal, size):
    address, data = unique_address(), pattern(size)
    device = origin if ":" in origin else "cuda:0"

    def send(conn, attempt):
        source, free = source_of(origin, data)
        attempt(lambda: conn.send(source, timeout=PATIENCE))
        conn.recv(timeout=PATIENCE)
        free()

    def receive(conn):
        assert holds(conn.recv(device=goal, timeout=PATIENCE), data)
        conn.send(None)

    for child in [start(serve, address, receive), start(at_each_call, device, address, send)][::-1]:
        child.finish()


@pytest.mark.parametrize(
    ("origin", "goal", "size", "into"),
    [(*one, True) for one in ROUTES if one[1] != "cpu"]
    + [(*one, False) for one in ROUTES if one[0] == one[1]],
)
def test_in_the_receiver(start, origin, goal, size, into):
    address, data = unique_address(), pattern(size)

    def send(conn):
        source, free = source_of(origin, data)
        conn.send(source, timeout=PATIENCE)
        conn.recv(timeout=PATIENCE)
        free()

    def receive(conn, attempt):
        got = tensor(np.zeros(size, np.uint8), goal)
        if into:
            attempt(lambda: conn.recv_into(got, timeout=PATIENCE))
        else:
            got = attempt(lambda: conn.recv(device=goal, timeout=PATIENCE))
        assert holds(got, data)
        conn.send(None)

    for child in [start(serve, address, send), start(at_each_call, goal, address, receive)][::-1]:
        child.finish()


def test_an_error_has_the_call_and_the_vendors_text_and_host_transfers_go_on(duet):
    def sender(conn):
        source = tensor(pattern(LARGE), "cuda:0")
        double("cuda").fail("cuCtxRecordEvent", 700)
        with pytest.raises(pinwire.PinwireError, match=r"cuCtxRecordEvent.*ILLEGAL_ADDRESS"):
            conn.send(source)
        conn.send(pattern(LARGE, 1))

    def receiver(conn):
        assert holds(conn.recv(), pattern(LARGE, 1))

    duet(sender, receiver)
