"""Finds out which ranks are late, once a collective has run out of time.

The lowest rank of each other host is asked first. If it is silent, it is late itself, and the rest
of its host are asked.
"""

from collections.abc import Callable, Iterable

from pinwire._api.group.messages import WhoIsLate

_STEP = 0.5  # seconds for a host to say which of its ranks are late


class Inquiry:
    def __init__(
        self,
        call: int,
        late_here: Iterable[int],
        other_hosts: list[list[int]],
        send: Callable[[int, WhoIsLate], None],
        now: float,
    ) -> None:
        self.call, self._hosts, self._send = call, other_hosts, send
        self._late = set(late_here)
        # The ranks that have been asked and have not answered, by their host's lowest rank.
        self._silent = {host[0]: host[:1] for host in other_hosts}
        self._next_step, self._has_asked_all = now + _STEP, False
        for rank in self._silent:
            send(rank, WhoIsLate(call))

    def receive(self, sender: int, late: Iterable[int]) -> None:
        self._late.update(late)
        for host in self._hosts:
            if sender in host:
                self._silent.pop(host[0], None)

    def tick(self, now: float) -> set[int] | None:
        """Returns the late ranks, or None while answers may still come."""
        if self._silent and now >= self._next_step and not self._has_asked_all:
            self._has_asked_all = True
            self._late.update(self._silent)
            for host in self._hosts:
                if host[0] in self._silent and len(host) > 1:
                    self._silent[host[0]], self._next_step = host, now + _STEP
                    for rank in host[1:]:
                        self._send(rank, WhoIsLate(self.call))
        if self._silent and now < self._next_step:
            return None
        return self._late.union(*self._silent.values())
