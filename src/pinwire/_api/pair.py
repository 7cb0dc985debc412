"""`pair`, which needs none of the wire-up that `connect` and `listen` do."""

from typing import Unpack

from pinwire._api.connection import Connection, from_pair_end
from pinwire._api.pair_end import new_pair
from pinwire._options import Keywords, check_local, resolve
from pinwire._util import lazy
from pinwire._util.fd_limit import explain_descriptors


def pair(*, name: str | None = None, **options: Unpack[Keywords]) -> tuple[Connection, Connection]:
    """Returns two connected ends. An unused one can go to another process, like an end of a Pipe.

    Error messages refer to them by `name`.
    """
    settings = resolve(options, name)
    check_local(settings)
    with explain_descriptors("a pair", 8):
        lazy.load("msgspec")  # now, so that no send or receive has to, here or in a forked child
        first, second = new_pair(settings)
    return from_pair_end(first), from_pair_end(second)
