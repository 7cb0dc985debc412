"""Dropping a lease can run Python code, and so can meet Ctrl-C."""

import signal
import time

import pytest

from pinwire.memory import RegistrationCache, Span


def test_ctrl_c_while_a_dropped_lease_is_deregistered_is_not_lost(cleanup):
    cleanup.callback(
        signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
    )

    def deregister(handle):
        signal.raise_signal(signal.SIGINT)

    with RegistrationCache(id, deregister, max_entries=0, monitor="none") as cache:
        lease = cache.acquire(Span(4096, 4096))
        with pytest.raises(KeyboardInterrupt):
            del lease
            time.sleep(0.01)
