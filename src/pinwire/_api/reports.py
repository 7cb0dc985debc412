"""The words for paths and fallbacks, and the log."""

import logging

log = logging.getLogger("pinwire")
log.addHandler(logging.NullHandler())

# Both are in the order of the protocol's own numbers.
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
)

_warned: set[int] = set()


def warn_of_fallback(reason: int, name: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        log.warning("%s: %s; large messages are streamed instead", name, FALLBACKS[reason])
