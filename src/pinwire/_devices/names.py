"""The names of devices."""

import re
from typing import NamedTuple

KINDS = ("cpu", "cuda", "rocm", "neuron")
DEFAULT_STREAMS = {"cuda": 1, "rocm": 0}  # as DLPack numbers them
_NAME = re.compile(r"\s*([a-z]+)\s*(?::\s*([0-9]{1,4})\s*)?")
_GOOD = "cpu, cuda:N, rocm:N or neuron:N, where :N may be left out for the first"


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.number}"


HOST = Device("cpu")


def parse_device(name: object) -> Device:
    """Parses a `torch.device`, or a name such as "cuda:0" in upper or lower case."""
    if isinstance(name, Device):
        return name
    from_torch = (type(name).__module__, type(name).__name__) == ("torch", "device")
    if not from_torch and not isinstance(name, str):
        raise TypeError(f"device must be a torch.device or one of {_GOOD}; got {name!r}")
    match = _NAME.fullmatch(str(name).lower())
    if match and match[1] in KINDS:
        device = Device(match[1], int(match[2] or 0))
        if device.kind != "cpu" or device == HOST:
            return device
    raise ValueError(f"unknown device {str(name)!r}; use {_GOOD}")
