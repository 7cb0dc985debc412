"""The list of checks. To add one, write a function that returns a `Finding` and name it here."""

from collections.abc import Callable
from typing import NamedTuple

from pinwire.cli.children import describe
from pinwire.cli.info import accelerators, cma, encryption, fabric, resources, software, transfers
from pinwire.cli.info.finding import Finding, State


class Check(NamedTuple):
    key: str  # in JSON
    title: str
    function: Callable[[], Finding]


CHECKS = (
    Check("versions", "Versions", software.versions),
    Check("shared_memory", "Shared memory", transfers.shared_memory),
    Check("round_trip", "Round trip", transfers.round_trip),
    Check("cma_get", "CMA get", lambda: cma.check("get")),
    Check("cma_put", "CMA put", lambda: cma.check("put")),
    Check("cores", "Cores", resources.cores),
    Check("huge_pages", "Huge pages", resources.huge_pages),
    Check("descriptors", "Descriptors", resources.descriptors),
    Check("memory", "Memory", resources.memory),
    Check("lockable_memory", "Lockable memory", resources.lockable_memory),
    Check("memory_monitor", "Memory monitor", resources.memory_monitor),
    Check("libfabric", "libfabric", fabric.check),
    Check("encryption", "Encryption", encryption.check),
    Check("cuda", "CUDA", lambda: accelerators.check("cuda")),
    Check("gdrcopy", "GDRCopy", accelerators.check_gdrcopy),
    Check("rocm", "ROCm", lambda: accelerators.check("rocm")),
    Check("neuron", "Neuron", lambda: accelerators.check("neuron")),
    Check("frameworks", "Frameworks", software.frameworks),
    Check("options", "Options", software.options),
)


def run() -> dict[Check, Finding]:
    return {check: _attempt(check) for check in CHECKS}


def _attempt(check: Check) -> Finding:
    try:
        return check.function()
    except Exception as error:
        return Finding(
            "could not be checked",
            state=State.UNKNOWN,
            why=describe(error),
            advice="Look for a sandbox rule or a ulimit that denies this.",
        )
