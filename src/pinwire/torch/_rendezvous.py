"""Forms a group, whose ranks agree on its address and key through PyTorch's store.

Rank 0 posts an invitation, every other rank answers it, and rank 0 then posts the address. A store
can hold the keys of an earlier group of the same name, as after a restart. So every key but the
invitation's has a new token in it, and a rank answers each invitation at most once.
"""

import ipaddress
import json
import os
import secrets
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

import pinwire
from pinwire.torch._errors import timed_out

_INVITATION = "pinwire/invitation"
_SAME_HOST = "same host"


def join(store: Store, rank: int, size: int, timeout: timedelta, name: str) -> pinwire.Group:
    with ExitStack() as held:
        if rank == 0:
            address, key = _invite(store, size, timeout, name, held)
        else:
            address, key = _answer(store, rank, size, timeout, name)
        authkey = os.environ.get("PINWIRE_AUTHKEY") or key
        if authkey is None:
            raise ValueError(f"{name}: rank 0 has PINWIRE_AUTHKEY set, and rank {rank} has not")
        group = pinwire.group(address, rank, size, timeout=timeout, name=name, authkey=authkey)
        if rank == 0 and key and address.startswith("tcp:") and group.stats()["encrypted"]:
            warnings.warn(
                f"{name} is encrypted, but its key went through PyTorch's store in the clear; "
                "set PINWIRE_AUTHKEY on every rank",
                stacklevel=1,
            )
        return group


def _invite(
    store: Store, size: int, timeout: timedelta, name: str, held: ExitStack
) -> tuple[str, str | None]:
    token = secrets.token_hex(12)
    with suppress(PermissionError):  # a sandbox may forbid Unix sockets, which leaves TCP
        held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(_beacon(token))
    store.set(_INVITATION, token)
    keys = [_answer_key(token, rank) for rank in range(1, size)]
    for _ in _polls(timeout):
        if not keys or store.check(keys):
            break
    else:
        raise _missing(store, token, size, timeout, name)
    answers = [store.get(key).decode() for key in keys]
    remote = [answer for answer in answers if answer != _SAME_HOST]
    address = f"shm://torch-{token}"
    if remote:
        address = _reserve_port(_own_address(store, remote), held)
    key = None if os.environ.get("PINWIRE_AUTHKEY") else secrets.token_hex(32)
    store.set(f"pinwire/{token}/address", json.dumps([address, key]))
    return address, key


def _answer(
    store: Store, rank: int, size: int, timeout: timedelta, name: str
) -> tuple[str, str | None]:
    token, is_new = "", False
    for _ in _polls(timeout):
        if store.check([_INVITATION]) and (latest := store.get(_INVITATION).decode()) != token:
            token = latest
            is_new = store.add(f"pinwire/{token}/seen/{rank}", 1) == 1
            if is_new:
                answer = _SAME_HOST if _sees_beacon(token) else _own_address(store, [])
                store.set(_answer_key(token, rank), answer)
        if is_new and store.check([f"pinwire/{token}/address"]):
            address, key = json.loads(store.get(f"pinwire/{token}/address"))
            return address, key
    raise _missing(store, token if is_new else None, size, timeout, name)


def _answer_key(token: str, rank: int) -> str:
    return f"pinwire/{token}/answer/{rank}"


def _missing(
    store: Store, token: str | None, size: int, timeout: timedelta, name: str
) -> Exception:
    """Names the ranks that have not answered the invitation, or else rank 0."""
    absent = [
        rank for rank in range(1, size) if token and not store.check([_answer_key(token, rank)])
    ]
    absent = absent or [0]
    return timed_out(
        f"{name}: ranks {absent} did not join within {timeout.total_seconds():g} s", absent
    )


def _polls(timeout: timedelta) -> Iterator[None]:
    """A store's own waits take no Ctrl-C, and do not say which key is missing."""
    end, pause = time.monotonic() + timeout.total_seconds(), 0.0005
    yield
    while time.monotonic() < end:
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
        yield


def _beacon(token: str) -> str:
    return f"\0pinwire-torch/{token}"


def _sees_beacon(token: str) -> bool:
    """Whether rank 0's abstract Unix socket is in reach, and so an address of `shm://` too."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(_beacon(token))
        return True
    return False


def _own_address(store: Store, peers: list[str]) -> str:
    """This host's address on the route to the store, to a peer, or to its own name.

    A host often knows its own name as a loopback address, so such a route is the last choice.
    """
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    hosts = [store.host] if isinstance(store, TCPStore) else []
    for host in [*hosts, os.environ.get("MASTER_ADDR"), *peers, socket.gethostname()]:
        for address in _sources(host) if host else ():
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return "127.0.0.1"


def _sources(host: str) -> Iterator[str]:
    """The addresses from which this host would reach that one, those of IPv4 first."""
    found = []
    with suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, where in sorted(found, key=lambda one: one[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(where)  # chooses a route, and sends nothing
                source = probe.getsockname()[0]
        except OSError:
            continue
        yield source


def _reserve_port(host: str, held: ExitStack) -> str:
    """A socket that is bound but does not listen keeps the port free for the group's listener."""
    holder = held.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
