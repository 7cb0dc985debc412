"""Connections over libfabric's software providers."""

from pinwire._transport.fabric import providers
from support.peers import Wire

RXM = "tcp;ofi_rxm"
# Each is a provider, or None for native TCP, and options. The first two are enough for `make test`.
SETTINGS = {
    "fabric-native-hardware": (None, {"faults": "hardware_mr=1:1"}),
    "fabric-rxm": (RXM, {}),
    "fabric-native": (None, {}),
    "fabric-native-faults": (None, {"faults": "read_err=1:3:5,ring_full=1:4:7", "spin": 0}),
}


def settings(config):
    return list(SETTINGS)[: None if config.getoption("--all-fabrics") else 2]


def native():
    return "net" if providers.version() < (1, 18) else "tcp"


def wire_for(setting, cleanup):
    provider, options = SETTINGS[setting]
    return Wire(cleanup, "fabric", provider=provider or native(), **options)
