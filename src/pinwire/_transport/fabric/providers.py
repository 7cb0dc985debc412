"""Finds this host's libfabric providers and cards, and those that a connection may use."""

import glob
import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pinwire.errors import UnavailableError

if TYPE_CHECKING:
    from pinwire._transport.fabric.library import Provider

# Both lists are in order of preference. `net` is the name that native `tcp` had before 1.18.
RDMA = ("efa", "verbs", "opx", "psm2")
SOFTWARE = ("tcp", "net", "tcp;ofi_rxm")
CARD_NEEDS = (
    "A card needs its driver (Debian: ibverbs-providers), access to /dev/infiniband and, for "
    "verbs, an IP address"
)
_ADAPTERS = ("/sys/class/infiniband/*", "/dev/hfi1*", "/dev/cxi*")


def version() -> tuple[int, int]:
    """Loads libfabric, or raises UnavailableError with the reason."""
    if not _is_compiled():
        raise UnavailableError(
            "this pinwire was built without libfabric's headers; install them and build it again"
        )
    from pinwire._transport.fabric import library

    return library.load(has_adapter())


def _is_compiled() -> bool:
    spec = importlib.util.find_spec("pinwire._transport.fabric.library")
    return spec is not None and str(spec.origin).endswith(".so")


def adapters() -> list[str]:
    """Names the RDMA cards that the kernel shows, without the cost of loading the library."""
    paths = [path for pattern in _ADAPTERS for path in glob.glob(pattern)]
    return sorted({path.rpartition("/")[2] for path in paths})


def has_adapter() -> bool:
    return bool(adapters())


def configurations(host: str | None) -> list["Provider"]:
    """Lists every way to use each provider and card, best first.

    A software provider is bound to `host`. Of the cards, the one that has that address is the best.
    """
    version()
    from pinwire._transport.fabric import library

    found: list[Provider] = []
    for devices in (True, False):
        anywhere = library.choices(None, devices, False)
        at_host = library.choices(host, devices, False) if host else anywhere
        found += [choice for choice in at_host if choice.by_ip]
        found += [choice for choice in anywhere if not choice.by_ip]
        found += [
            choice
            for choice in library.choices(None, devices, True)
            if choice.name == "verbs" and choice.host and not choice.card.endswith("-xrc")
        ]
    order = RDMA + SOFTWARE
    own_cards = {choice.card for choice in found if choice.host == host}

    def rank(choice: "Provider") -> tuple[int, bool, bool, bool]:
        if choice.name != "verbs":
            return order.index(choice.name), False, False, False
        # IPv4 comes first, so that two hosts choose the same family.
        is_ipv6 = ":" in choice.host
        return order.index(choice.name), choice.card not in own_cards, is_ipv6, choice.host != host

    return sorted([choice for choice in found if choice.name in order], key=rank)


def present(host: str | None) -> list["Provider"]:
    """Lists the best configuration of each provider, best first."""
    return _first_of_each(configurations(host))


def candidates(host: str | None, forced: bool, provider: str | None) -> list["Provider"]:
    """Lists the providers that this side accepts. Raises if a card or a wish is not served."""
    if not forced and provider is None:
        if not has_adapter():
            return []
        wanted = [choice for choice in present(host) if choice.name in RDMA]
        if not wanted:
            raise UnavailableError(f"libfabric offers none of {listing(RDMA)} here. {CARD_NEEDS}")
        return wanted
    found = configurations(host)
    wanted = _first_of_each(choice for choice in found if provider is None or _is(choice, provider))
    if not wanted:
        missing = "no usable provider" if provider is None else f"no usable provider {provider!r}"
        where = "" if host is None else f" at {host}"
        names = [choice.name for choice in found]
        names += [full_name(choice) for choice in found if choice.name in RDMA]
        names = list(dict.fromkeys(names))
        raise UnavailableError(f"libfabric has {missing}{where}; those present: {listing(names)}")
    exact = [choice for choice in wanted if choice.name == provider]
    return exact or wanted


def _is(choice: "Provider", wish: str) -> bool:
    """Whether the `provider` option names the choice: as "name", "name:card" or an RDMA "card"."""
    # The release before reached verbs through ofi_rxm, and programs may still ask for it so.
    name, _, card = wish.replace("verbs;ofi_rxm", "verbs").replace(" ", "").partition(":")
    cards = (choice.card.lower(), choice.card.lower().removesuffix("-rdm"))  # EFA adds that
    if name in (choice.name, choice.name.partition(";")[0]):
        return not card or card in cards
    return choice.name in RDMA and wish in cards


def _first_of_each(choices: Iterable["Provider"]) -> list["Provider"]:
    found: dict[str, Provider] = {}
    for choice in choices:
        found.setdefault(choice.name, choice)
    return list(found.values())


def full_name(choice: "Provider") -> str:
    """What the `provider` option calls this provider on this card."""
    return f"{choice.name}:{choice.card}"


def label(choice: "Provider") -> str:
    """Names the provider and its protocol. Two sides can connect if their labels are equal."""
    return "{}/{}.{}".format(choice.name, *choice.protocol)


def listing(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
