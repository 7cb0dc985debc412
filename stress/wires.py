"""The conformance suite's transports and settings, and addresses for them."""

import socket
import uuid
from contextlib import contextmanager

from conformance.conftest import SETTINGS
from support import fabric

EVERY = [*SETTINGS, *fabric.SETTINGS]
TRANSPORTS = ["shm", "socket", "socket-encrypted", "fabric-native"]


def options_of(name):
    if name in SETTINGS:
        return SETTINGS[name]
    provider, options = fabric.SETTINGS[name]
    return {"provider": provider or fabric.native(), **options}


@contextmanager
def reserve(name):
    """Yields an address, which any number of listeners may use in turn, and the options."""
    transport = name.split("-")[0]
    if transport == "shm":
        yield f"shm://stress-{uuid.uuid4().hex}", SETTINGS[name]
        return
    # Holding the port keeps a `connect` that retries from reaching some other program.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        options = {"transport": transport, "authkey": uuid.uuid4().hex} | options_of(name)
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}", options
