"""Connections over libfabric's software providers, or over verbs under `make test-verbs`."""

import os
import socket
import sys
from pathlib import Path

from pinwire._transport.fabric import providers
from pinwire._wireup import negotiation
from support.peers import Wire

HELPERS = Path(__file__).parents[2] / "build/libfabric/helpers"
RXM = "tcp;ofi_rxm"
# Each is a provider, or None for native TCP, and options. The first two are enough for `make test`.
SETTINGS = {
    "fabric-native-hardware": (None, {"faults": "hardware_mr=1:1"}),
    "fabric-rxm": (RXM, {}),
    "fabric-native": (None, {}),
    "fabric-native-faults": (None, {"faults": "read_err=1:3:5,ring_full=1:4:7", "spin": 0}),
    "fabric-verbs": ("verbs", {}),
}


def settings(config):
    if config.getoption("--verbs"):
        return ["fabric-verbs"]
    return list(SETTINGS)[: 4 if config.getoption("--all-fabrics") else 2]


def native():
    return "net" if providers.version() < (1, 18) else "tcp"


def wire_for(setting, cleanup):
    provider, options = SETTINGS[setting]
    return Wire(cleanup, "fabric", provider=provider or native(), **options)


def leave_out_shm(monkeypatch):
    """Makes `auto` choose as it would between two hosts."""
    remote = {name: steps for name, steps in negotiation.TRANSPORTS.items() if name != "shm"}
    monkeypatch.setattr(negotiation, "TRANSPORTS", remote)


def pinned_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmPin:")[2].split()[0])


def listening():
    """The hosts and ports at which this process listens for TCP."""
    links = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.is_symlink()}
    found = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in links:
                host, port = row[1].split(":")
                words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                found.add((socket.inet_ntop(family, packed), int(port, 16)))
    return found
