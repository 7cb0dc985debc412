"""The check of encryption, which makes a real connection on loopback."""

import os

import pinwire
from pinwire._options import Keywords, resolve
from pinwire._wireup.encryption import load_openssl
from pinwire.cli.children import TIMEOUT, in_child
from pinwire.cli.info.finding import Finding, State

_ADVICE = "Only encrypt=yes needs it. Install OpenSSL 3 or 4 (Debian: libssl3)."


def check() -> Finding:
    found = in_child(_probe)
    if isinstance(found, str):
        state = State.FAILED if resolve({}).encrypt else State.ABSENT
        facts = dict.fromkeys(["library", "version", "cipher"])
        return Finding("not available", facts, state, found, _ADVICE)
    return Finding("{version} with {cipher}, by {library}".format(**found), found)


def _probe() -> dict[str, str] | str:
    """Returns what the connection used, or the reason why OpenSSL is unavailable."""
    try:
        library = load_openssl()
    except pinwire.UnavailableError as error:
        return str(error)
    options: Keywords = {"authkey": os.urandom(32), "transport": "socket", "encrypt": True}
    with (
        pinwire.listen("tcp://127.0.0.1:0", **options) as listener,
        pinwire.connect(listener.address, timeout=TIMEOUT / 2, **options) as client,
        listener.accept(TIMEOUT),
    ):
        tls = client.stats()["tls"]
    return {"library": library, "version": tls["version"], "cipher": tls["cipher"]}
