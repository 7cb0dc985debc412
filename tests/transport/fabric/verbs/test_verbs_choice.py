"""Choosing a card, and saying why none was chosen."""

import pytest
from support import fabric
from support.payloads import noise, same
from support.peers import PATIENCE, Wire
from support.stage import MIB

import pinwire
from pinwire.cli.info import fabric as info


def card_of(conn):
    return conn.stats()["fabric"]["provider"], conn.stats()["fabric"]["card"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("host", "card"), [("127.0.0.1", "rxe0"), ("[::1]", "rxe0"), ("198.51.100.2", "rxe2")]
)
def test_auto_takes_the_card_at_the_address_or_else_the_first(cleanup, monkeypatch, host, card):
    fabric.leave_out_shm(monkeypatch)
    wire = Wire(cleanup, "auto")
    with pinwire.listen(f"tcp://{host}:0", **wire.options) as listener:
        wire.own(pinwire.connect(listener.address, **wire.options))
        assert card_of(wire.own(listener.accept(PATIENCE))) == ("verbs", card)


@pytest.mark.parametrize(
    ("name", "card"), [("rxe1", "rxe1"), (" Verbs: RXE2", "rxe2"), ("verbs;ofi_rxm", "rxe0")]
)
def test_provider_names_a_card(verbs, name, card):
    assert {card_of(conn) for conn in verbs.pair(provider=name)} == {("verbs", card)}


def test_a_missing_card_lists_those_present(verbs):
    with pytest.raises(pinwire.UnavailableError, match="verbs:rxe0, verbs:rxe1, verbs:rxe2"):
        verbs.listen(provider="verbs:mlx5_0")


def test_info_opens_a_port_on_each_card():
    finding = info.check()
    assert finding.state == "ok"
    assert finding.facts["ports"] == {f"verbs:rxe{number}": None for number in range(3)}


@pytest.mark.quick
def test_a_child_forked_after_a_connection_uses_the_card(verbs):
    verbs.pair()
    conn, child = verbs.spawn(lambda conn: conn.send(noise(MIB)))
    assert same(conn.recv(timeout=PATIENCE), noise(MIB))
    assert conn.stats()["fabric"]["bytes_read"] == MIB
    child.finish()
