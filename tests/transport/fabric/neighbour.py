"""Uses libfabric as an MPI would, before pinwire does, after it, or alone. Prints what it got."""

import ctypes
import os
import sys

import numpy as np
from support.fabric import pinned_bytes

import pinwire

order, provider, helper = sys.argv[1:]


def use_libfabric():
    ctypes.CDLL("libfabric.so.1", ctypes.RTLD_GLOBAL)
    print("cached:", ctypes.CDLL(helper).caches_registrations(provider.encode()))


def use_pinwire():
    options = {"transport": "fabric", "authkey": "key", "provider": provider}
    with (
        pinwire.listen("tcp://127.0.0.1:0", **options) as listener,
        pinwire.connect(listener.address, **options, cache="no") as near,
        listener.accept() as far,
    ):
        source = np.arange(1 << 17)
        for number in range(2):
            before = pinned_bytes()
            request = near.isend(source + number)
            assert (far.recv() == source + number).all()
            request.wait()
            del request
            # libfabric's own cache would keep the array pinned, and its key alive.
            assert pinned_bytes() - before < source.nbytes
        assert far.stats()["fabric"]["bytes_read"] == 2 * source.nbytes


for step in order.split():
    os.write(2, f"starting {step}\n".encode())
    {"libfabric": use_libfabric, "pinwire": use_pinwire}[step]()
