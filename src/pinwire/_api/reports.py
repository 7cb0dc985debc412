"""What a connection reports: its peer, pending work, paths and fallbacks."""

from dataclasses import dataclass

from pinwire._log import log

# PATHS and FALLBACKS are indexed by the protocol's codes for paths and fallbacks.
PATHS = (
    "inline",
    "eager",
    "stream",
    "cma-get",
    "cma-put",
    "mapped",
    "view",
    "device-ipc",
    "bounce",
    "socket",
    "fabric",
)
FALLBACKS = (
    "",
    "CMA is not permitted (ptrace policy, seccomp or another user)",
    "CMA is absent from this kernel or sandbox",
    "CMA cannot see the peer (another PID namespace)",
    "a CMA call failed",
    "the array is too finely strided for CMA",
    "the peer's device memory could not be mapped",
    "the peer's device is not visible here",
    "there was no address space to map the peer's shared memory",
)


@dataclass(frozen=True)
class Peer:
    """The other end of a connection. What is not known is None."""

    pid: int | None
    address: str | None


@dataclass(frozen=True)
class Pending:
    """An unfinished request or a queued message, which has been waiting for `age` seconds."""

    kind: str
    tag: int | None
    nbytes: int | None
    age: float


_warned: set[int] = set()


def warn_of_fallback(reason: int, name: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        log.warning("%s: %s; large messages are streamed instead", name, FALLBACKS[reason])
