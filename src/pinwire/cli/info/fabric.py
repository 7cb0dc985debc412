"""The check of libfabric, which is not loaded into the command's own process."""

from pinwire._transport.fabric import providers
from pinwire.cli.children import ChildError, in_child
from pinwire.cli.info.finding import Finding, State
from pinwire.errors import UnavailableError

_ADVICE = (
    "Nothing is needed for one host, or for plain sockets. For RDMA between hosts, install "
    "libfabric 1.17 or later with its headers (Debian: libfabric-dev), and then pinwire."
)


def check() -> Finding:
    nothing: dict[str, object] = {"version": None, "providers": [], "rdma": []}
    try:
        found = in_child(_probe)
    except ChildError as error:
        return Finding("the library does not work", nothing).limited(str(error), _ADVICE)
    if isinstance(found, str):
        return Finding("not available", nothing, State.ABSENT, found, _ADVICE)
    version, names = found
    rdma = [name for name in names if name in providers.RDMA]
    summary = f"version {version}, providers: {providers.listing(names)}"
    if not rdma:
        summary += " (no RDMA, so auto takes the socket)"
    return Finding(summary, {"version": version, "providers": names, "rdma": rdma})


def _probe() -> tuple[str, list[str]] | str:
    """Returns the version and the providers, or the reason why libfabric is unavailable."""
    try:
        major, minor = providers.version()
    except UnavailableError as error:
        return str(error)
    return f"{major}.{minor}", [choice.name for choice in providers.present(None)]
