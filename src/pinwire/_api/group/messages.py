"""What ranks say to each other outside collectives. msgspec checks each message in decoding it."""

from typing import Annotated

import msgspec

Rank = Annotated[int, msgspec.Meta(ge=0, lt=4096)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Ballot = tuple[Count, Rank]


class GroupMessage(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


# While a group forms, between rank 0 and each other rank.


class Apply(GroupMessage, frozen=True):
    rank: Rank
    size: int
    transport: str


class Admit(GroupMessage, frozen=True):
    token: bytes


class Refuse(GroupMessage, frozen=True):
    reason: str


class Entry(GroupMessage, frozen=True):
    """How to reach a rank, and the random number that names the shared memory of its host."""

    address: str
    host: Count
    may_pickle: bool
    wants_encryption: bool


class Table(GroupMessage, frozen=True):
    entries: list[Entry]


class ApplyEncrypted(GroupMessage, frozen=True):
    """Another rank wants encryption, so this one is to apply again on an encrypted connection."""


class WhoIsMissing(GroupMessage, frozen=True):
    pass


class Missing(GroupMessage, frozen=True):
    ranks: list[Rank]
    have_died: bool
    refusals: list[str]


Forming = Apply | Admit | Refuse | Entry | Table | ApplyEncrypted | WhoIsMissing | Missing


class Hello(GroupMessage, frozen=True):
    """The first message on a connection between ranks. `rank` is the sender's in the mesh."""

    token: bytes
    purpose: int
    context: Count
    rank: Rank


# Within one group, by its ranks.


class Revoke(GroupMessage, frozen=True):
    kind: Annotated[int, msgspec.Meta(ge=1, le=6)]
    ranks: tuple[Rank, ...]
    first_call: Count


class WhoIsLate(GroupMessage, frozen=True):
    call: Count


class Late(GroupMessage, frozen=True):
    call: Count
    ranks: list[Rank]


# The agreement of `shrink`.


class Membership(msgspec.Struct, array_like=True, frozen=True):
    """A new group: its ranks in the old one, and where each would put its host's segment."""

    context: Count
    ranks: tuple[Rank, ...]
    offsets: tuple[Count, ...]


class Ping(GroupMessage, frozen=True):
    asks_to_lead: bool


class Pong(GroupMessage, frozen=True):
    pass


class Prepare(GroupMessage, frozen=True):
    ballot: Ballot


class Promise(GroupMessage, frozen=True):
    ballot: Ballot
    seconds_left: float | None  # None unless its user is in `shrink`
    offset: Count
    accepted: tuple[Ballot, Membership] | None


class Reject(GroupMessage, frozen=True):
    promised: Ballot


class Accept(GroupMessage, frozen=True):
    ballot: Ballot
    value: Membership


class Accepted(GroupMessage, frozen=True):
    ballot: Ballot


class Decide(GroupMessage, frozen=True):
    value: Membership


class NoMajority(GroupMessage, frozen=True):
    absent: tuple[Rank, ...]


class Closed(GroupMessage, frozen=True):
    """The answer of a rank that has closed the group."""


Agreeing = (
    Ping | Pong | Prepare | Promise | Reject | Accept | Accepted | Decide | NoMajority | Closed
)
Control = Revoke | WhoIsLate | Late | Agreeing

encode = msgspec.msgpack.encode
decode_forming = msgspec.msgpack.Decoder(Forming).decode
decode_hello = msgspec.msgpack.Decoder(Hello).decode
decode_control = msgspec.msgpack.Decoder(tuple[Count, Control]).decode
