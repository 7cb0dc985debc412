"""Starts TLS on a TCP connection whose ends have proved that they hold the key.

Whether to do so is among the terms that those proofs cover, so nobody in between can change it.
"""

from collections.abc import Generator

from pinwire._util.interrupts import reraise_interrupt
from pinwire._wireup.control import Exchange, Step
from pinwire.errors import UnavailableError

NO_FABRIC = "encrypt rules out libfabric, whose traffic would not pass through TLS"
# One AES-GCM key is safe for about 2**24.5 full records, and OpenSSL does not change it unasked.
RECORDS_PER_KEY = 2**20


class _Ready(Step):
    """This travels in the clear. Changing it can make the handshake fail, and nothing else."""

    has_openssl: bool


def load_openssl() -> str:
    """Returns the library's name and version, or raises UnavailableError."""
    from pinwire._transport.tls.session import prepare

    return prepare()


def start(exchange: Exchange) -> Generator[None, None, None]:
    """Afterwards the exchange's messages are encrypted."""
    from pinwire._transport.tls.session import Session

    trouble = ""
    try:
        load_openssl()
    except UnavailableError as error:
        reraise_interrupt(error)
        trouble = f"the peer asks for encrypt=yes, and {error}"
    exchange.send(_Ready(not trouble))
    if not (yield from exchange.receive(_Ready)).has_openssl or trouble:
        raise UnavailableError(trouble or "encryption needs OpenSSL, which the peer cannot load")
    key = exchange.derive("tls")
    session = Session(exchange.sock.fileno(), key, exchange.is_client, RECORDS_PER_KEY)
    while exchange.tls is None:
        try:
            session.do_handshake()
            exchange.tls = session
        except BlockingIOError:
            yield
