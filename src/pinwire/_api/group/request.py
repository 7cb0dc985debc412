"""A collective that is under way."""

from collections.abc import Callable
from typing import Any

from pinwire._api.group.member import Member
from pinwire._api.request import Request
from pinwire._coll.call import CallKind
from pinwire._coll.collective import Collective
from pinwire._linux.poller import EventFd
from pinwire._util.deadline import Timeout, check_timeout
from pinwire._util.unpatched import RLock


class CollectiveRequest(Request):
    """What `iallreduce` and its like return. The collective goes on even if this is dropped."""

    def __init__(
        self,
        member: Member,
        collective: Collective,
        kind: CallKind,
        explain: Callable[[int, int], Exception],
    ) -> None:
        self._member: Member | None = member
        self._collective, self._kind, self._explain = collective, kind, explain
        self._event, self._lock = member.event, RLock()

    def wait(self, timeout: Timeout = None) -> Any:
        """Returns or raises what the blocking call would. A timeout here breaks nothing."""
        if timeout is not None:
            check_timeout(timeout)
        member = self._member
        if member is not None and not member.executor.wait(self._collective, timeout):
            name = f"i{self._kind.name.lower()}"
            raise TimeoutError(
                f"{member.name}: {name} did not end in {check_timeout(timeout):.6g} s"
            )
        self._member = None
        if self._collective.ending:
            raise self._explain(self._collective.ending, self._kind)
        with self._lock:  # the result is built once
            return self._collective.result()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        member = self._member
        return member is None or member.executor.wait(self._collective, 0)

    def cancel(self) -> bool:
        """Returns False, since the other ranks rely on this one."""
        return False

    @property
    def status(self) -> None:
        """Always None: a collective has no tag and no single path."""
        return None

    def __repr__(self) -> str:
        state = "finished" if self._collective.has_ended else "pending"
        return f"<pinwire.Request for i{self._kind.name.lower()}, {state}>"

    def _ready(self) -> bool:
        return self.done()

    def _source(self) -> EventFd:
        return self._event
