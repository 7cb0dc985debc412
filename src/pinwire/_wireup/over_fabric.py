"""The steps of the handshake that agree on a libfabric provider, and connect through it."""

import time
from collections.abc import Generator
from typing import TYPE_CHECKING

from pinwire._log import log
from pinwire._options import Options
from pinwire._transport.fabric import providers
from pinwire._util.interrupts import reraise_interrupt
from pinwire._wireup.control import Exchange, LinkOrReason, Step
from pinwire.errors import ProtocolError, UnavailableError

if TYPE_CHECKING:
    from pinwire._transport.fabric.library import Provider
    from pinwire._transport.fabric.packets import Packets

CONNECT_TIMEOUT = 5.0
_QUICK_ROUNDS = 20

_has_warned = False


class _Choice(Step):
    named: bool  # the sender's options name a provider


class _Providers(Step):
    providers: list[str]


class _Address(Step):
    card: str  # the provider's address of the sender, in hex
    trouble: str


class _Progress(Step):
    done: bool
    trouble: str


def check(options: Options) -> None:
    """Refuses a forced transport or a named provider that this side lacks."""
    try:
        providers.candidates(None, True, options.provider)
    except UnavailableError as error:
        raise UnavailableError(f"{error}. Other transports present: shm, socket") from None


def set_up(exchange: Exchange) -> Generator[float | None, None, LinkOrReason]:
    global _has_warned
    outcome = yield from _set_up(exchange)
    is_passed_over = isinstance(outcome, str) and not exchange.is_forced
    if is_passed_over and not _has_warned and providers.has_adapter():
        _has_warned = True
        log.warning(
            "using the socket, and not the RDMA card %s: %s. Run `pinwire info` on both hosts to "
            "check their cards, choose one with provider=, or pass transport='socket' "
            "to silence this",
            providers.listing(providers.adapters()),
            outcome,
        )
    return outcome


def open_packets(choice: "Provider", dials: bool, like_hardware: bool = False) -> "Packets":
    from pinwire._transport.fabric import pinned
    from pinwire._transport.fabric.domain import FabricDomain
    from pinwire._transport.fabric.packets import Packets

    try:
        return Packets(FabricDomain(choice, like_hardware), dials)
    except UnavailableError:
        pinned.budget.get().shrink_to(0)  # idle registrations may have used up `ulimit -l`
    return Packets(FabricDomain(choice, like_hardware), dials)


def _set_up(exchange: Exchange) -> Generator[float | None, None, LinkOrReason]:
    choice = yield from _agree(exchange)
    if isinstance(choice, str):
        return choice
    from pinwire._transport.fabric import mr
    from pinwire._transport.fabric.link import FabricLink

    options, card, trouble = exchange.options, b"", ""
    try:
        mr.check_cache(options.cache)
        packets = open_packets(choice, exchange.is_client, "hardware_mr" in options.faults)
        card = packets.card
    except UnavailableError as error:
        trouble = f"{choice.name}: {error}"
    exchange.send(_Address(card.hex(), trouble))
    message = yield from exchange.receive(_Address)
    if trouble or message.trouble:
        return trouble or f"at the peer, {message.trouble:.300}"
    try:
        packets.set_peer(bytes.fromhex(message.card))
    except ValueError as error:
        reraise_interrupt(error)
        raise ProtocolError("the peer sent a libfabric address that makes no sense") from None
    trouble = yield from _connect(exchange, packets)
    if trouble:
        return f"{choice.name}: {trouble}"
    return lambda: FabricLink(exchange.sock, packets, options, exchange.is_self, exchange.is_client)


def _agree(exchange: Exchange) -> Generator[None, None, "Provider | str"]:
    """Returns the client's first provider that the listener has too, or why there is none."""
    options, trouble = exchange.options, ""
    exchange.send(_Choice(options.provider is not None))
    forced = (yield from exchange.receive(_Choice)).named or exchange.is_forced
    host = exchange.sock.getsockname()[0]
    if "." in host:
        host = host.removeprefix("::ffff:")  # an IPv4 peer of a listener at [::]
    try:
        found = providers.candidates(host, forced, options.provider)
    except UnavailableError as error:
        found, trouble = [], str(error)
    ours = {providers.label(choice): choice for choice in found}
    exchange.send(_Providers(list(ours)))
    theirs = [label[:40] for label in (yield from exchange.receive(_Providers)).providers]
    for label in ours if exchange.is_client else theirs:
        if label in ours and label in theirs:
            return ours[label]
    here, there = (
        providers.listing(label.partition("/")[0] for label in side) for side in (ours, theirs)
    )
    kind = "provider" if forced or options.provider else "RDMA provider"
    return trouble or f"the two sides share no {kind} (here: {here}; at the peer: {there})"


def _connect(exchange: Exchange, packets: "Packets") -> Generator[float | None, None, str]:
    """Exchanges a first packet, and returns why that failed, or an empty string.

    Each round of polling ends with a control message, so neither side waits on anything but TCP.
    """
    deadline = time.monotonic() + CONNECT_TIMEOUT
    rounds = 0
    while True:
        done, trouble = False, ""
        try:
            done = packets.greet()
        except UnavailableError as error:
            trouble = str(error)
        if time.monotonic() > deadline:
            trouble = (
                "no packet came through; a firewall may be closing the provider's ports, or the "
                "two sides' cards may be on different networks"
            )
        exchange.send(_Progress(done, trouble))
        message = yield from exchange.receive(_Progress)
        trouble = trouble or message.trouble[:300]
        if trouble or (done and message.done):
            return trouble
        rounds += 1
        if rounds > _QUICK_ROUNDS and exchange.is_client:
            yield 0.001
