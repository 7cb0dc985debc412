"""Finds this host's libfabric providers, and those that a connection may use."""

import glob
import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pinwire.errors import UnavailableError

if TYPE_CHECKING:
    from pinwire._transport.fabric.library import Provider

# Both lists are in order of preference. `net` is the name that native `tcp` had before 1.18.
RDMA = ("efa", "verbs;ofi_rxm", "opx", "psm2")
SOFTWARE = ("tcp", "net", "tcp;ofi_rxm")
_ADAPTERS = ("/sys/class/infiniband/*", "/dev/hfi1*")


def version() -> tuple[int, int]:
    """Loads libfabric, or raises UnavailableError with the reason."""
    if not _is_compiled():
        raise UnavailableError(
            "this pinwire was built without libfabric's headers; install them and build it again"
        )
    from pinwire._transport.fabric import library

    return library.load()


def _is_compiled() -> bool:
    spec = importlib.util.find_spec("pinwire._transport.fabric.library")
    return spec is not None and str(spec.origin).endswith(".so")


def has_adapter() -> bool:
    """Whether an RDMA provider could exist, without the cost of loading the library."""
    return any(glob.glob(pattern) for pattern in _ADAPTERS)


def present(host: str | None) -> list["Provider"]:
    """Lists one configuration of each provider, best first. IP providers are bound to `host`."""
    version()
    from pinwire._transport.fabric import library

    found: dict[str, Provider] = {}
    for devices in (True, False):
        anywhere = library.choices(None, devices)
        at_host = library.choices(host, devices) if host else anywhere
        bound = [choice for choice in at_host if choice.by_ip]
        others = [choice for choice in anywhere if not choice.by_ip]
        for choice in bound + others:
            if choice.name in RDMA + SOFTWARE:
                found.setdefault(choice.name, choice)
    return sorted(found.values(), key=lambda choice: (RDMA + SOFTWARE).index(choice.name))


def candidates(host: str | None, forced: bool, provider: str | None) -> list["Provider"]:
    """Lists the providers that this side accepts. Raises only if the user asked for libfabric."""
    if not forced and provider is None:
        try:
            found = present(host) if has_adapter() else []
        except UnavailableError:
            return []
        return [choice for choice in found if choice.name in RDMA]
    found = present(host)
    wanted = [choice for choice in found if provider in (None, choice.name)]
    wanted = wanted or [choice for choice in found if choice.name.partition(";")[0] == provider]
    if not wanted:
        missing = "no usable provider" if provider is None else f"no usable provider {provider!r}"
        where = "" if host is None else f" at {host}"
        names = listing(choice.name for choice in found)
        raise UnavailableError(f"libfabric has {missing}{where}; those present: {names}")
    return wanted


def label(choice: "Provider") -> str:
    """Names the provider and its protocol. Two sides can connect if their labels are equal."""
    return "{}/{}.{}".format(choice.name, *choice.protocol)


def listing(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
