"""A real connection for a hand-written peer to talk to."""

import functools
from contextlib import contextmanager

from support.peers import unique_address
from support.rogue import Rogue

import pinwire


@functools.cache
def listener():
    # Without CMA, as the addresses that the peer makes up would be this process's own.
    limits = {"max_message_bytes": "16M", "max_queued_bytes": "4M"}
    return pinwire.listen(unique_address(), cma="off", spin=0, **limits)


@contextmanager
def rogue():
    with Rogue(listener()) as peer:
        yield peer


def outcome(function, *args, **keywords):
    """The name of the error, if it is one that a peer's bytes may cause."""
    try:
        function(*args, **keywords)
    except (pinwire.PinwireError, TimeoutError) as error:
        return type(error).__name__
    return "accepted"
