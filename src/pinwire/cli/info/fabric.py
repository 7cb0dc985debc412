"""The check of libfabric, which is not loaded into the command's own process."""

import time
from typing import TYPE_CHECKING

from pinwire._transport.fabric import providers
from pinwire._wireup import over_fabric
from pinwire.cli.children import ChildError, in_child
from pinwire.cli.info.finding import Finding, State
from pinwire.errors import UnavailableError

if TYPE_CHECKING:
    from pinwire._transport.fabric.library import Provider

_ADVICE = (
    "Nothing is needed for one host, or for plain sockets. For RDMA between hosts, install "
    "libfabric 1.17 or later with its headers (Debian: libfabric-dev), and then pinwire."
)


def check() -> Finding:
    nothing: dict[str, object] = {"version": None, "providers": [], "rdma": [], "ports": {}}
    try:
        found = in_child(_probe)
    except ChildError as error:
        return Finding("the library does not work", nothing).limited(str(error), _ADVICE)
    if isinstance(found, str):
        return Finding("not available", nothing, State.ABSENT, found, _ADVICE)
    version, names, ports = found
    rdma = [name for name in names if name in providers.RDMA]
    summary = f"version {version}, providers: {providers.listing(names)}"
    opened = providers.listing(name for name, trouble in ports.items() if trouble is None)
    summary += f"; ports opened: {opened}"
    if not rdma:
        summary += " (no RDMA, so auto takes the socket)"
    facts = {"version": version, "providers": names, "rdma": rdma, "ports": ports}
    finding = Finding(summary, facts)
    troubles = [f"{name}: {trouble}." for name, trouble in ports.items() if trouble is not None]
    if troubles:
        return finding.limited(
            " ".join(troubles),
            "Check that the card's link is up (rdma link) and that ulimit -l is high. "
            "FI_LOG_LEVEL=warn makes libfabric say more.",
        )
    if providers.has_adapter() and not rdma:
        return finding.limited(
            f"pinwire cannot use the RDMA card {providers.listing(providers.adapters())}.",
            f"{providers.CARD_NEEDS}.",
        )
    return finding


def _probe() -> tuple[str, list[str], dict[str, str | None]] | str:
    """Returns the version, the providers and each port's trouble, or why there is no libfabric."""
    try:
        major, minor = providers.version()
    except UnavailableError as error:
        return str(error)
    found = providers.configurations("127.0.0.1")
    ports: dict[str, str | None] = {}
    for choice in [choice for choice in found if choice.name in providers.RDMA] or found[:1]:
        if providers.full_name(choice) not in ports:
            ports[providers.full_name(choice)] = _try_port(choice)
    return f"{major}.{minor}", [choice.name for choice in providers.present(None)], ports


def _try_port(choice: "Provider") -> str | None:
    """Sends a packet each way between two ports. Returns why that failed, or None."""
    deadline = time.monotonic() + over_fabric.CONNECT_TIMEOUT
    try:
        sides = [over_fabric.open_packets(choice, dials) for dials in (True, False)]
        for side, other in zip(sides, reversed(sides), strict=True):
            side.set_peer(other.card)
        while not all([side.greet() for side in sides]):
            if time.monotonic() > deadline:
                return "no packet came through"
            time.sleep(0.001)
    except UnavailableError as error:
        return str(error)
    return None
