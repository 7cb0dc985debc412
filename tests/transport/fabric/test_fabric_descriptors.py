"""Connections share the eventfds that wake their sleeping threads."""

import os
import resource
import time
from contextlib import suppress

import pytest
from support import leaks
from support.peers import PATIENCE, eventually, in_thread

import pinwire


def eventfds():
    return leaks.descriptors()["anon_inode:[eventfd]"]


def test_a_further_connection_takes_one_eventfd_and_a_sleeping_thread_another(native):
    def check():
        native.pair()
        before = eventfds()
        pairs = [native.pair() for _ in range(3)]
        assert eventfds() == before + 6
        for _ in range(2):  # the second round takes the alarms that the first gave back
            waits = [in_thread(far.recv, timeout=PATIENCE) for _, far in pairs]
            assert eventually(lambda: eventfds() == before + 6 + 2)  # there was one already
            time.sleep(0.1)
            for number, (near, _) in enumerate(pairs):
                near.send(number)
            assert [wait.result(PATIENCE) for wait in waits] == [0, 1, 2]
            assert eventfds() == before + 6 + 2

    native.fork(check).finish()


@pytest.mark.parametrize("is_out_of_descriptors", [False, True])
def test_another_thread_ends_each_sleep(native, is_out_of_descriptors):
    """A cancellation sends nothing, so without an alarm a sleeper would sleep on for 0.1 s."""

    def delay(conns):
        requests = [conn.irecv() for conn in conns]
        waits = [in_thread(request.wait, PATIENCE) for request in requests]
        time.sleep(0.02)
        start = time.monotonic()
        assert all(request.cancel() for request in requests)
        assert all(isinstance(wait.exception(PATIENCE), pinwire.CancelledError) for wait in waits)
        return time.monotonic() - start

    def check():
        conns = [native.pair(spin=0)[0] for _ in range(3)]
        if is_out_of_descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            with suppress(OSError):
                while True:
                    os.dup(0)
        assert any(delay(conns) < 0.03 for _ in range(20))

    native.fork(check).finish()
