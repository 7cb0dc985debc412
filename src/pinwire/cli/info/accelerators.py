"""Checks of the accelerators' libraries. None is loaded into the command's own process."""

from pinwire._devices.cuda import gdrcopy
from pinwire._memory.device import backends
from pinwire.cli.children import ChildError, in_child
from pinwire.cli.info.finding import Finding, State
from pinwire.errors import UnavailableError

# For each kind: the unit that is counted, and the advice for a machine that has none.
_KINDS = {
    "cuda": (
        "device",
        "install NVIDIA's driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES "
        "(Docker: --gpus all).",
    ),
    "rocm": (
        "device",
        "install ROCm with its lib folder on the loader's path, and check rocminfo and "
        "ROCR_VISIBLE_DEVICES (Docker: --device /dev/kfd --device /dev/dri).",
    ),
    "neuron": (
        "core",
        "install aws-neuronx-runtime-lib with its lib folder on the loader's path, and check "
        "neuron-ls and NEURON_RT_VISIBLE_CORES (Docker: --device /dev/neuron0).",
    ),
}


def check(kind: str) -> Finding:
    """Checks one kind of accelerator. Neuron's cores are counted without reserving them."""
    unit, remedy = _KINDS[kind]
    nothing = {"version": None, "count": 0}
    advice = f"Nothing is needed for host memory. For {kind} memory, {remedy}"
    try:
        found = in_child(_probe, kind)
    except ChildError as error:
        return Finding("the driver does not work", nothing).limited(str(error), advice)
    if isinstance(found, str):
        return Finding("not available", nothing, State.ABSENT, found, advice)
    version, count = found
    summary = f"version {version}, {count} {unit}{'s' * (count != 1)}"
    return Finding(summary, {"version": version, "count": count})


def check_gdrcopy() -> Finding:
    advice = (
        "Nothing is needed. For the gdrcopy option, install GDRCopy and load its gdrdrv module "
        "(Docker: --device /dev/gdrdrv)."
    )
    try:
        version, obstacle = in_child(_probe_gdrcopy)
    except ChildError as error:
        return Finding("the library does not work", {"version": None}).limited(str(error), advice)
    if obstacle:
        return Finding("not available", {"version": version}, State.ABSENT, obstacle, advice)
    return Finding(f"version {version}", {"version": version})


def _probe_gdrcopy() -> tuple[str | None, str]:
    """Returns the version, and the reason why GDRCopy cannot be used, or an empty string."""
    version = None
    try:
        version = gdrcopy.load()
        gdrcopy.Mappings()
    except UnavailableError as error:
        return version, str(error)
    return version, ""


def _probe(kind: str) -> tuple[str, int] | str:
    """Returns the version and the device count, or the reason why there is no device."""
    try:
        runtime = backends.runtime_for(kind)
    except UnavailableError as error:
        return str(error)
    return runtime.version, runtime.count
