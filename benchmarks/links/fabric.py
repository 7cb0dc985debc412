"""pinwire over one of libfabric's providers, and libfabric's own `fi_pingpong`."""

import socket
import subprocess
import time

from benchmarks.links.ours import PinwireSocket


def provider_for(name):
    """Native TCP is `net` before libfabric 1.18."""
    from pinwire._transport.fabric import providers

    return "net" if name == "tcp" and providers.version() < (1, 18) else name


class Native(PinwireSocket):
    transport, provider = "fabric", "tcp"

    def connect(self):
        return super().connect(provider=provider_for(self.provider))


class Rxm(Native):
    provider = "tcp;ofi_rxm"


def fi_pingpong(link, provider, size, count):
    """Each process runs one end, which inherits its core. Returns the seconds one way."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    theirs = link.exchange(port)
    command = ["fi_pingpong", "-p", provider_for(provider), "-e", "rdm", "-d", "lo"]
    command += ["-S", str(size), "-I", str(count)]
    command += ["-B", str(port)] if link.first else ["-P", str(theirs), "127.0.0.1"]
    for _ in range(100):
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if link.first or "refused" not in done.stderr:
            break
        time.sleep(0.05)  # the other end is not up yet
    if done.returncode:
        raise RuntimeError(f"fi_pingpong failed: {done.stderr}")
    names, figures = (line.split() for line in done.stdout.splitlines()[-2:])
    return float(figures[names.index("usec/xfer")]) / 1e6
