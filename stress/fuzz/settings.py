"""Options and addresses, which are only parsed: nothing listens or connects."""

from pinwire._options import FIELDS, resolve
from pinwire._wireup.unix_address import parse

NAMES = ["address", *FIELDS]
_TEXTS = {
    "address": ["shm://name", "shm:///folder/file", "tcp://127.0.0.1:0", "tcp://[::1]:80"],
    "eager_limit": ["64k", "1.5 MB", "1e3", "65_536 KiB"],
    "cma": ["get"],
    "strict": ["yes"],
    "spin": ["measured", "1e-4"],
    "peer_timeout": ["30"],
    "authkey": ["secret"],
    "faults": ["cma_err=1:100:7,ring_full=1:4"],
}
SEEDS = [bytes([NAMES.index(name)]) + text.encode() for name in _TEXTS for text in _TEXTS[name]]


def feed(data):
    name, text = (
        NAMES[data[0] % len(NAMES) if data else 0],
        data[1:].decode(errors="surrogateescape"),
    )
    try:
        parsed = parse(text) if name == "address" else resolve({name: text})
    except ValueError as error:
        # The error is pinwire's own, and not one that escaped from inside.
        assert type(error) is ValueError and (name in str(error) or repr(text) in str(error))
        return "refused"
    if name == "address":
        assert parse(str(parsed)) == parsed
    elif name in ("eager_limit", "max_message_bytes", "max_queued_bytes"):
        assert 0 <= getattr(parsed, name) <= 2**60
    return "accepted"
