"""Checks of what is installed and how it is set."""

import importlib.metadata
import importlib.util
import os
import platform
from contextlib import suppress
from typing import Any

from pinwire._options import FIELDS, SIZE, VARIABLES, resolve
from pinwire.cli import text
from pinwire.cli.info.finding import Finding

_FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "cupy": "CuPy"}


def versions() -> Finding:
    facts = {
        "pinwire": importlib.metadata.version("pinwire"),
        "python": platform.python_version(),
        "numpy": importlib.metadata.version("numpy"),
        "linux": platform.release(),
        "machine": platform.machine(),
    }
    summary = "pinwire {pinwire}, Python {python}, NumPy {numpy}, Linux {linux} on {machine}"
    return Finding(summary.format(**facts), facts)


def frameworks() -> Finding:
    """Finds their versions without importing them, which is slow and may load a driver."""
    facts = {module: _installed_version(module) for module in _FRAMEWORKS}
    words = [f"{title} {facts[module] or 'not installed'}" for module, title in _FRAMEWORKS.items()]
    return Finding(", ".join(words), facts)


def _installed_version(module: str) -> str | None:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:  # a bare folder of that name is not the framework
        return None
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(module)
    # CuPy's distributions are named for the runtime, such as cupy-cuda12x.
    for name in importlib.metadata.packages_distributions().get(module, []):
        return importlib.metadata.version(name)
    return "of unknown version"


def options() -> Finding:
    settings, facts, lines = resolve({}), {}, []
    for variable, name in VARIABLES.items():
        value = getattr(settings, name)
        if not FIELDS[name].repr and value is not None:
            value = "(hidden)"
        is_set = bool(os.environ.get(variable, "").strip())
        facts[name] = {"value": value, "source": variable if is_set else "default"}
        lines.append(f"{name} = {_spell(name, value)}" + (f"  (from {variable})" if is_set else ""))
    return Finding("\n".join(lines), facts)


def _spell(name: str, value: Any) -> str:
    if value is None or value == {}:
        return str(FIELDS[name].metadata["default"])
    if FIELDS[name].metadata["kind"] is SIZE:
        return text.size(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ",".join(f"{site}={':'.join(map(str, rate))}" for site, rate in value.items())
    return f"{value:g}" if isinstance(value, float) else str(value)
