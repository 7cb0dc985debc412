"""A port that closes while it is accepting a connection leaves no socket behind."""

import os
import socket
import time

import pytest
from support import fabric, leaks
from support.payloads import LARGE, noise
from support.peers import PATIENCE
from support.stage import linger

import pinwire
from pinwire._transport.fabric import providers
from pinwire._transport.fabric.domain import FabricDomain
from pinwire._transport.fabric.packets import Packets


@pytest.mark.parametrize("steps", range(1, 7))
def test_a_handshake_may_end_at_any_step(wire, steps):
    (choice,) = providers.candidates("127.0.0.1", True, wire.options["provider"])
    before = leaks.descriptors()
    sides = [Packets(FabricDomain(choice), dials) for dials in (True, False)]
    sides[0].set_peer(sides[1].card)
    sides[1].set_peer(sides[0].card)
    for step in range(steps):
        sides[step % 2].greet()
    sides.clear()
    assert leaks.descriptors()["socket"] == before["socket"]


def test_a_peer_may_fall_silent_as_it_dials_the_port_for_reads(wire):
    near, child = wire.spawn(linger)
    child.stop()
    known = fabric.listening()
    request = near.isend(noise(LARGE))
    (place,) = fabric.listening() - known
    before = leaks.descriptors()["socket"]
    with socket.create_connection(place, PATIENCE) as dialler:
        deadline = time.monotonic() + PATIENCE
        while leaks.descriptors()["socket"] < before + 2:  # until it has been accepted
            assert not pinwire.wait([request], 0.01) and time.monotonic() < deadline
        assert request.cancel()
        near.close()
        assert dialler.recv(1) == b""


def test_a_descriptor_that_has_been_used_again_stays_open(wire, cleanup):
    (choice,) = providers.candidates("127.0.0.1", True, wire.options["provider"])
    domain = FabricDomain(choice)
    Packets(domain, True)  # its port closes at once, and frees its descriptors
    ours = [cleanup.enter_context(socket.socket()) for _ in range(20)]
    domain.close()
    for sock in ours:
        os.fstat(sock.fileno())
