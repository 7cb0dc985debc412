"""Turns the ending of a collective into an exception that names the ranks."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeVar

from pinwire._coll.call import CallKind, Ending, FaultKind
from pinwire._coll.communicator import Communicator
from pinwire._coll.names import OPS
from pinwire._memory.array import dtypes
from pinwire._util.interrupts import suppress
from pinwire.errors import (
    ClosedError,
    GroupTimeoutError,
    LimitError,
    MismatchError,
    PeerClosedError,
    PeerLostError,
    PinwireError,
    ProtocolError,
)

_Error = TypeVar("_Error", bound=PinwireError)
_MAX_LISTED = 8
# The structs `Signature` and `Summary` of `_coll/call.pxd`.
_SIGNATURE = struct.Struct("3QIiii6q32s")
_SUMMARY = struct.Struct(f"Q4i{_SIGNATURE.size}s{_SIGNATURE.size}s")

_FAULTS: dict[int, tuple[type[PinwireError], str]] = {
    FaultKind.RANK_LOST: (PeerLostError, "{} died, or gave up on an error"),
    FaultKind.RANK_CLOSED: (PeerClosedError, "{} closed the group"),
    FaultKind.RANK_LATE: (GroupTimeoutError, "{} did not come in time"),
    FaultKind.RANK_GAVE_UP: (PeerLostError, "{} gave up on an interrupt or an error"),
    FaultKind.RANK_SHRINKS: (PeerLostError, "{} left the group by calling shrink"),
    FaultKind.CALLS_DIFFERED: (MismatchError, "{} found that the ranks' calls differ"),
}
_OWN_ERRORS: dict[int, tuple[type[Exception], str]] = {
    Ending.NO_MEMORY: (MemoryError, "this rank ran out of memory"),
    Ending.TOO_LARGE: (LimitError, "an object for this rank is larger than max_message_bytes"),
    Ending.MALFORMED: (ProtocolError, "a rank's message was malformed, or changed on its way"),
    Ending.MOVED: (ValueError, "a tensor's memory was moved or freed while its collective ran"),
}


class _Summary(NamedTuple):
    hash: int
    kind: int
    op: int
    root: int
    sender: int
    arrays: bytes
    sent: bytes


class FailureReport:
    """What broke a group. It is kept, so that a request can raise it after the group has closed."""

    def __init__(self, name: str, comm: Communicator) -> None:
        self._name = name
        self._comm: Communicator | None = comm
        self._cause: tuple[type[PinwireError], str, tuple[int, ...]] | None = None
        self._is_told = self.has_shrunk = False

    def freeze(self) -> None:
        if self._cause is None and self._comm is not None and self._comm.is_broken:
            self._cause = _find_cause(self._comm)

    def detach(self) -> None:
        self.freeze()
        self._comm = None

    def error(self, ending: int, kind: int) -> Exception:
        self.freeze()
        call = CallKind(kind).name.lower()
        if ending in _OWN_ERRORS:
            own, text = _OWN_ERRORS[ending]
            self._is_told = True
            return own(f"{self._name}: {call} failed: {text}. That breaks the group")
        if ending == Ending.CLOSED or self._cause is None:
            return ClosedError(f"{self._name} was closed before its {call} had finished")
        error, text, ranks = self._cause
        if self.has_shrunk:
            text = f"{call} is refused: use the group that shrink returned. Before that, {text}"
        elif self._is_told:
            text = f"{call} is refused until shrink, since the group is broken: {text}"
        else:
            text = f"{call} failed: {text}"
        self._is_told = True
        return with_ranks(error(f"{self._name}: {text}"), ranks)


def with_ranks(error: _Error, ranks: Iterable[int]) -> _Error:
    error.ranks = tuple(sorted(ranks))
    return error


def spell_ranks(ranks: Iterable[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0, 2 and 5 to 9"."""
    numbers, words = sorted(ranks), []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        words += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    if len(numbers) < 2:
        return f"rank {words[0]}" if words else "some rank"
    if len(words) > _MAX_LISTED:
        words[_MAX_LISTED:] = ["others"]
    return f"ranks {', '.join(words[:-1])}{' and ' * (len(words) > 1)}{words[-1]}"


def _find_cause(comm: Communicator) -> tuple[type[PinwireError], str, tuple[int, ...]] | None:
    if (data := comm.summary_bytes()) is not None:
        return MismatchError, *_compare([_Summary(*row) for row in _SUMMARY.iter_unpack(data)])
    fault = comm.known_fault()
    if fault is None:
        return None
    kind, ranks, _ = fault
    if (
        comm.is_closed
        and ranks == (comm.rank,)
        and kind in (FaultKind.RANK_CLOSED, FaultKind.RANK_LOST)
    ):
        return None  # its own close has ended the collective
    error, text = _FAULTS[kind]
    if kind == FaultKind.RANK_LATE and not ranks:
        return error, "every rank came, but it did not finish in time", ()
    if ranks == (comm.rank,) and kind in (FaultKind.RANK_GAVE_UP, FaultKind.RANK_SHRINKS):
        error = PinwireError
    return error, text.format(spell_ranks(ranks)), ranks


def _compare(summaries: list[_Summary]) -> tuple[str, tuple[int, ...]]:
    """Says who called what, and returns the ranks that differ from the commonest call."""
    callers = defaultdict(list)
    for rank, summary in enumerate(summaries):
        callers[summary.hash].append(rank)
    if len(callers) == 1:
        return _compare_pairs(summaries)
    commonest, *others = sorted(
        callers.values(),
        key=lambda ranks: (-len(ranks), summaries[ranks[0]].kind == CallKind.REFUSED),
    )
    calls = [_describe(summaries[ranks[0]]) for ranks in (commonest, *others)]
    lines = [
        f"{spell_ranks(ranks)} {call}"
        for ranks, call in zip((commonest, *others[:_MAX_LISTED]), calls, strict=False)
    ]
    if len(set(calls)) < len(calls):
        lines.append("those that read alike differ in a later array, a key, or what they expect")
    return f"the ranks' calls differ: {'; '.join(lines)}", tuple(sorted(chain(*others)))


def _compare_pairs(summaries: list[_Summary]) -> tuple[str, tuple[int, ...]]:
    pairs = [(one.sender, rank, one) for rank, one in enumerate(summaries) if one.sender >= 0]
    lines = [
        f"rank {sender} sends {_arrays(one.sent)} to rank {rank}, "
        f"which expects {_arrays(one.arrays)}"
        for sender, rank, one in pairs[:_MAX_LISTED]
    ]
    ends = [{sender, rank} for sender, rank, _ in pairs] or [set()]
    ranks = set.intersection(*ends) or set.union(*ends)
    return f"the ranks' calls of alltoall_into differ: {'; '.join(lines)}", tuple(sorted(ranks))


def _describe(summary: _Summary) -> str:
    if summary.kind == CallKind.REFUSED or summary.kind not in list(CallKind):
        return "refused the arguments of a call"
    arguments = [_arrays(summary.arrays)]
    if 0 <= summary.op < len(OPS):
        arguments.append(f'"{OPS[summary.op]}"')
    if summary.root >= 0:
        arguments.append(f"root={summary.root}")
    return f"called {CallKind(summary.kind).name.lower()}({', '.join(filter(None, arguments))})"


def _arrays(signature: bytes) -> str:
    _, _, nbytes, count, ndim, code, _, *shape, text = _SIGNATURE.unpack(signature)
    if ndim < 0:
        return ""
    dtype: Any = "a structured dtype"
    with suppress(ValueError, IndexError):
        dtype = dtypes.CODED[code - 1] if code else dtypes.from_text(text.rstrip(b"\0"))
    first = f"{dtype} of shape {tuple(shape[:ndim])}{'...' * (ndim > len(shape))}"
    return (
        f"a structure of {count} array{'s' * (count > 1)} and {nbytes} bytes, the first {first}"
        if count
        else first
    )
