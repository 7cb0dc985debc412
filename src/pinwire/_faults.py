"""The `faults` option: named places where pinwire fails on purpose, for testing."""

from typing import NamedTuple

SITES = {
    "cma_err": "a cross-memory copy fails",
    "cma_notavail": "cross-memory attach is absent, decided once per connection",
    "read_err": "a read over libfabric fails",
    "packet_lost": "libfabric drops a packet without an error",
    "hardware_mr": "a software provider demands the registrations that verbs and EFA do",
    "ring_full": "a ring has no room, for one attempt",
}
_MAX_NUMBER = 2**32 - 1


class Fault(NamedTuple):
    """Fires on `numerator` of every `denominator` visits, on average."""

    numerator: int = 0
    denominator: int = 1
    seed: int = 0


def parse_faults(value: object) -> dict[str, Fault]:
    """Parses a comma-separated list of `site=num:denom[:seed]`."""
    if not isinstance(value, str):
        raise TypeError
    text = value.strip().lower()
    faults = {}
    for item in [] if text == "none" else filter(str.strip, text.split(",")):
        site, _, rate = map(str.strip, item.partition("="))
        numbers = [int(number) for number in rate.split(":")]
        if site not in SITES or len(numbers) not in (2, 3):
            raise ValueError
        fault = Fault(*numbers)
        if not all(0 <= number <= _MAX_NUMBER for number in fault):
            raise ValueError
        if fault.denominator == 0 or fault.numerator > fault.denominator:
            raise ValueError
        faults[site] = fault
    return faults
