"""`group`, and the `Group` that it returns."""

from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, SupportsIndex, Unpack

from pinwire._api import shutdown
from pinwire._api.connection import Connection
from pinwire._api.group.bootstrap import Bootstrap
from pinwire._api.group.collectives import Collectives
from pinwire._api.group.failure import FailureReport
from pinwire._api.group.member import Member
from pinwire._api.group.mesh import Mesh
from pinwire._api.group.request import CollectiveRequest
from pinwire._api.request import Request
from pinwire._coll.call import CallKind, FaultKind
from pinwire._coll.executor import DEFAULT_TIMEOUT
from pinwire._options import Keywords, resolve
from pinwire._transport.shm.group_segment import FIRST_OFFSET, SLOT_BYTES
from pinwire._util.deadline import Deadline, Timeout, check_timeout
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.integers import read_integer
from pinwire._util.interrupts import reraise_interrupt
from pinwire._wireup import launcher
from pinwire._wireup.unix_address import Where
from pinwire.errors import ClosedError

_MIN_FOR_BARRIER = 10.0  # seconds, once every rank is known to be there


def group(
    address: Where | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    timeout: Timeout = 300.0,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> "Group":
    """Joins `size` processes in a group. Rank 0 listens at `address`, and the others connect.

    Under torchrun, mpiexec or srun the first three arguments can be left out. `timeout` limits the
    wait for the other ranks, and is each collective's default.
    """
    deadline, settings = Deadline(timeout), resolve(options, "group" if name is None else name)
    name = settings.name or "group"
    placement = launcher.resolve(address, rank, size)
    descriptors = 3 * placement.size if placement.rank == 0 else 12
    with explain_descriptors("a group", descriptors), ExitStack() as kept:
        formed = Bootstrap(placement, name, timeout, dict(options), settings, kept).run()
        mesh = Mesh(placement.rank, formed, settings)
        world = _make(mesh, 1, list(range(placement.size)), FIRST_OFFSET, name, timeout)
        kept.push(world)
        world._open().start()
        if len(world._open().hosts) > 1:  # shows at once whether the hosts can reach each other
            left = deadline.left()
            world.barrier(timeout=None if left is None else max(left, _MIN_FOR_BARRIER))
        kept.pop_all()
    return world


def _make(
    mesh: Mesh, context: int, world: list[int], offset: int, name: str, timeout: Timeout
) -> "Group":
    made = Group.__new__(Group)
    member = made._member = Member(mesh, context, world, offset, name, timeout)
    made._rank, made._size, made._name, made._label = member.rank, member.size, name, member.name
    made._failure, made._shrunk, made._executor = member.failure, None, member.executor
    return made


class Group(Collectives):
    """Processes that make the same collective calls in the same order.

    Each method whose name starts with `i` is the collective of the remaining name, but returns a
    `Request` at once. Leave its arrays alone until that has finished.
    """

    __slots__ = (
        "__weakref__",
        "_failure",
        "_label",
        "_member",
        "_name",
        "_rank",
        "_shrunk",
        "_size",
    )
    _member: Member | None
    _failure: FailureReport
    _shrunk: "Group | None"
    _rank: int
    _size: int
    _name: str
    _label: str

    def __init__(self) -> None:
        raise TypeError("groups come from pinwire.group, split and shrink")

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def ibarrier(self, *, timeout: Timeout = DEFAULT_TIMEOUT) -> Request:
        """Starts `barrier`, and returns its request."""
        return self._post(CallKind.BARRIER, timeout)

    def iallreduce(
        self,
        arrays: object,
        op: str = "sum",
        *,
        out: object = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> Request:
        """Starts `allreduce`, and returns its request."""
        return self._post(CallKind.ALLREDUCE, timeout, arrays, out, op)

    def ireduce(
        self,
        arrays: object,
        op: str = "sum",
        *,
        root: SupportsIndex = 0,
        out: object = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> Request:
        """Starts `reduce`, and returns its request."""
        return self._post(CallKind.REDUCE, timeout, arrays, out, op, root)

    def ireduce_scatter(
        self, array: object, out: object, op: str = "sum", *, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `reduce_scatter`, and returns its request."""
        return self._post(CallKind.REDUCE_SCATTER, timeout, array, out, op)

    def ibroadcast(
        self, obj: object = None, *, root: SupportsIndex = 0, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `broadcast`, and returns its request."""
        return self._post(CallKind.BROADCAST, timeout, obj, root=root)

    def ibroadcast_into(
        self, arrays: object, *, root: SupportsIndex = 0, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `broadcast_into`, and returns its request."""
        return self._post(CallKind.BROADCAST_INTO, timeout, arrays, root=root)

    def iallgather(self, obj: object, *, timeout: Timeout = DEFAULT_TIMEOUT) -> Request:
        """Starts `allgather`, and returns its request."""
        return self._post(CallKind.ALLGATHER, timeout, obj)

    def iallgather_into(
        self, array: object, out: object, *, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `allgather_into`, and returns its request."""
        return self._post(CallKind.ALLGATHER_INTO, timeout, array, out)

    def igather(
        self, obj: object, *, root: SupportsIndex = 0, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `gather`, and returns its request."""
        return self._post(CallKind.GATHER, timeout, obj, root=root)

    def iscatter(
        self,
        objs: Sequence[object] | None = None,
        *,
        root: SupportsIndex = 0,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> Request:
        """Starts `scatter`, and returns its request."""
        return self._post(CallKind.SCATTER, timeout, objs, root=root)

    def ialltoall(self, objs: Sequence[object], *, timeout: Timeout = DEFAULT_TIMEOUT) -> Request:
        """Starts `alltoall`, and returns its request."""
        return self._post(CallKind.ALLTOALL, timeout, objs)

    def ialltoall_into(
        self, arrays: object, outs: object, *, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Request:
        """Starts `alltoall_into`, and returns its request."""
        return self._post(CallKind.ALLTOALL_INTO, timeout, arrays, outs)

    def connection(self, rank: SupportsIndex, *, timeout: Timeout = DEFAULT_TIMEOUT) -> Connection:
        """Returns this group's connection to another rank, which need not have asked for it yet."""
        member, number = self._open(), read_integer(rank, "rank")
        if not 0 <= number < self._size or number == self._rank:
            raise ValueError(
                f"{self._label}: rank must be another one, from 0 to {self._size - 1}; got {number}"
            )
        return member.connection(number, member.timeout if timeout is DEFAULT_TIMEOUT else timeout)

    def split(
        self,
        color: SupportsIndex | str | None,
        key: SupportsIndex | None = None,
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> "Group | None":
        """A collective that returns a new group of the ranks with this `color`, or None for None.

        They are ordered by `key`, which defaults to the rank, and then by rank.
        """
        member = self._open()
        try:
            if color is not None:
                color = (
                    str.__str__(color) if isinstance(color, str) else read_integer(color, "color")
                )
            order = self._rank if key is None else read_integer(key, "key")
            if timeout is not DEFAULT_TIMEOUT and timeout is not None:
                check_timeout(timeout)
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            member.executor.run_alone(member.executor.refuse)
            raise
        calls = member.executor.calls
        try:
            return self._split(member, color, order, timeout)
        except BaseException:
            if member.executor.calls != calls:  # the others are in the middle of it
                member.comm.revoke(FaultKind.RANK_GAVE_UP, [self._rank], member.executor.calls + 1)
            raise

    def _split(self, member: Member, color: object, order: int, timeout: Timeout) -> "Group | None":
        choices = self._exchange_for_split((color, order), timeout)
        ranks = [rank for rank in range(self._size) if choices[rank][0] == color]
        ranks.sort(key=lambda rank: choices[rank][1])
        local = sorted(set(ranks).intersection(member.local))
        reserves = color is not None and self._rank == local[0]
        context, name = member.derive_context(member.executor.calls, color), f"{self._name}/{color}"
        offset = member.mesh.file.reserve(len(local)) if reserves else 0
        offsets = self._exchange_for_split(offset, timeout)
        if color is None:
            return None
        world = [member.world[rank] for rank in ranks]
        made = _make(member.mesh, context, world, offsets[local[0]], name, member.timeout)
        made._open().start()
        return made

    def shrink(self, *, timeout: Timeout = DEFAULT_TIMEOUT) -> "Group":
        """Returns a new group of the ranks that call this within the timeout, in their old order.

        It needs more than half of the ranks that are not known to be dead. This group takes no
        more collectives afterwards, and its unfinished ones fail.
        """
        member = self._open()
        timeout = member.timeout if timeout is DEFAULT_TIMEOUT else timeout
        return member.executor.run_alone(self._shrink, member, timeout)

    def _shrink(self, member: Member, timeout: Timeout) -> "Group":
        """After an interrupt, another call takes up where this one left off."""
        if self._shrunk is None:
            agreed = member.agree(timeout)
            offsets = dict(zip(agreed.ranks, agreed.offsets, strict=True))
            offset = offsets[min(offsets.keys() & member.local)]
            world = [member.world[rank] for rank in agreed.ranks]
            self._shrunk = _make(
                member.mesh, agreed.context, world, offset, self._name, member.timeout
            )
        if self._shrunk._member is not None:
            self._shrunk._member.start()
        self._failure.has_shrunk = True
        return self._shrunk

    def stats(self) -> dict[str, Any]:
        """Returns a dict of this rank's counters."""
        member = self._open()
        return {
            "hosts": len(member.hosts),
            "local_ranks": len(member.local),
            "collectives": member.comm.finished,
            "broken": member.comm.is_broken,
            "connections": len(member.connections),
            "encrypted": member.mesh.options.encrypt,
            "shared_bytes": SLOT_BYTES,
            **member.comm.counts(),
        }

    def close(self) -> None:
        """Leaves the group, and waits for nobody. Groups that were made from it stay open."""
        self._close(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(shutdown.is_failure(error))

    def __del__(self) -> None:
        if shutdown is not None and getattr(self, "_member", None) in shutdown.open_groups:
            self._close(shutdown.is_crashing())

    def __repr__(self) -> str:
        return f"<pinwire.Group {self._label}{', closed' * (self._member is None)}>"

    def __reduce__(self) -> str:
        raise TypeError(f"{self._label} cannot be pickled: each process calls pinwire.group itself")

    def _close(self, has_crashed: bool) -> None:
        if self._member is not None:
            self._member.close(has_crashed)
            self._member = self._executor = self._shrunk = None

    def _open(self) -> Member:
        if self._member is None:
            raise self._closed_error()
        self._member.executor.check_open()
        return self._member

    def _post(
        self,
        kind: CallKind,
        timeout: Timeout,
        first: object = None,
        second: object = None,
        op: object = None,
        root: object = None,
    ) -> Request:
        member = self._open()
        collective = member.executor.post(self, kind, first, second, op, root, timeout)
        return CollectiveRequest(member, collective, kind, self._error)

    def _closed_error(self) -> Exception:
        return ClosedError(f"{self._label} is closed")

    def _error(self, ending: int, kind: int) -> Exception:
        if self._member is not None:  # the process may exit before its thread could do this
            self._member.executor.check_process()
            self._member.tell_neighbours()
        return self._failure.error(ending, kind)
