"""Forms a group: rank 0 collects every rank's address, and hands the whole table to all."""

import ipaddress
import os
import socket
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import msgspec

from pinwire._api.connect import connect
from pinwire._api.connection import Connection
from pinwire._api.group.failure import spell_ranks, with_ranks
from pinwire._api.group.messages import (
    Admit,
    Apply,
    ApplyEncrypted,
    Entry,
    Forming,
    Missing,
    Refuse,
    Table,
    WhoIsMissing,
    decode_forming,
    encode,
)
from pinwire._api.listener import Listener, listen
from pinwire._api.wait import wait
from pinwire._options import Options
from pinwire._transport.shm.group_segment import HostFile
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire._util.unpatched import Socket
from pinwire._wireup import host_file
from pinwire._wireup.launcher import Placement
from pinwire._wireup.tcp_address import HostAddress, join
from pinwire._wireup.unix_address import Address
from pinwire.errors import (
    GroupTimeoutError,
    PeerClosedError,
    PeerLostError,
    PinwireError,
    ProtocolError,
)

_ANSWER_TIMEOUT = 1.0  # seconds, for rank 0 to say who is missing
_Expected = TypeVar("_Expected")


class Formed(NamedTuple):
    token: bytes
    entries: list[Entry]
    listener: Listener
    file: HostFile
    authkey: bytes | None  # for the connections between ranks


class Bootstrap:
    """One rank's part in forming a group. What it returns closes with `kept`."""

    def __init__(
        self,
        placement: Placement,
        name: str,
        timeout: Timeout,
        keywords: dict[str, Any],
        options: Options,
        kept: ExitStack,
    ) -> None:
        self._rank, self._size, self._address, self._is_public = placement
        self._name, self._timeout, self._deadline = name, timeout, Deadline(timeout)
        self._keywords, self._options, self._kept = keywords, options, kept
        self._cleanup = ExitStack()
        self._prepared: tuple[Formed, Entry] | None = None
        is_tcp = isinstance(self._address, HostAddress)
        if is_tcp and options.authkey is None:
            raise ValueError(
                f"{name}: a group at {self._address} needs a key that all its ranks hold: pass "
                "authkey= or set PINWIRE_AUTHKEY"
            )
        self._star: dict[str, Any] = {
            "name": name,
            "authkey": options.authkey,
            "transport": "socket" if is_tcp else "shm",
            "encrypt": options.encrypt,
            "allow_pickle": False,
            "max_message_bytes": 16 << 20,
            "peer_timeout": options.peer_timeout,
        }

    def run(self) -> Formed:
        with self._cleanup:
            if self._rank == 0:
                return self._collect()
            while (formed := self._apply()) is None:
                self._star["encrypt"] = True
            return formed

    def _apply(self) -> Formed | None:
        """Returns None if rank 0 asks for an encrypted connection instead."""
        try:
            root = connect(str(self._address), timeout=self._deadline.left(), **self._star)
        except TimeoutError as error:
            reraise_interrupt(error)
            raise self._failure(Missing([0], False, [str(error)])) from None
        with root:
            try:
                root.send(encode(Apply(self._rank, self._size, self._options.transport)))
                token = self._hear(root, Admit).token
                formed, entry = self._prepared = self._prepared or self._prepare(token)
                root.send(encode(entry))
                answer = self._hear(root, Table, ApplyEncrypted)
            except (PeerClosedError, PeerLostError) as error:
                reraise_interrupt(error)
                if error.ranks:
                    raise
                failure = self._failure(Missing([0], True, []))
            except (GroupTimeoutError, ValueError) as error:
                reraise_interrupt(error)
                failure = (
                    error  # raised after a clean close, which rank 0 does not take for a death
                )
            else:
                if not isinstance(answer, Table):
                    return None
                entries = answer.entries
                if len(entries) != self._size:
                    raise ProtocolError(f"{self._name}: rank 0 sent a table of the wrong size")
                return formed._replace(entries=[self._locate(entry) for entry in entries])
        try:
            raise failure
        finally:
            del failure  # or the error and this frame would keep each other alive

    def _hear(self, root: Connection, *kinds: type[_Expected]) -> _Expected:
        if not root.poll(self._deadline.left()):
            root.send(encode(WhoIsMissing()))
            if not root.poll(_ANSWER_TIMEOUT):
                raise self._failure(Missing([0], False, []))
        message = _receive(root)
        if isinstance(message, Missing):
            raise self._failure(message)
        if isinstance(message, Refuse):
            raise ValueError(f"{self._name}: {message.reason}")
        if not isinstance(message, kinds):
            raise ProtocolError(f"{self._name}: what listens at {self._address} is not a rank 0")
        return message

    def _collect(self) -> Formed:
        token = os.urandom(32)
        listener = self._listen_as_root()
        formed, own = self._prepare(token)
        entries, refusals = {0: own}, list[str]()
        ranks: dict[Connection, int | None] = {}
        seen = {0}

        def missing() -> Missing:
            absent = set(range(self._size)) - entries.keys()
            return Missing(sorted(absent - seen or absent), False, refusals[:3])

        def end(message: Table | Missing) -> None:
            listener.close()  # or a rank that is quick to form another group could find this one
            data = encode(message)
            for conn, rank in ranks.items():
                with suppress(PinwireError):
                    conn.isend(data) if rank is not None else conn._abort()
            deadline = Deadline(max(self._deadline.at_most(30), _ANSWER_TIMEOUT))
            for conn in ranks:
                with suppress(PinwireError, TimeoutError):
                    conn.close(deadline.left())

        while len(entries) < self._size:
            waited: list[Listener | Connection] = [listener, *ranks]
            ready = wait(waited, self._deadline.left())
            for item in ready:
                if isinstance(item, Listener):
                    ranks[accepted := item.accept()] = None
                    self._cleanup.callback(accepted._abort)
                    continue
                rank = ranks[item]
                try:
                    message = _receive(item)
                    if isinstance(message, Apply) and rank is None:
                        reason = self._refusal(message, ranks)
                        item.isend(encode(Refuse(reason) if reason else Admit(token)))
                        if reason:
                            refusals.append(reason)
                        else:
                            ranks[item] = message.rank
                    elif isinstance(message, Entry) and rank is not None:
                        entries[rank] = message
                        seen.add(rank)
                    else:
                        item.isend(encode(missing()))
                except PinwireError as error:
                    reraise_interrupt(error)
                    del ranks[item]
                    item._abort()
                    if rank is not None and not isinstance(error, PeerClosedError):
                        end(Missing([rank], True, []))
                        raise self._failure(Missing([rank], True, [])) from None
                    entries.pop(-1 if rank is None else rank, None)
            if len(entries) == self._size:
                self._recall_unencrypted(ranks, entries)
            if self._deadline.left() == 0 and len(entries) < self._size:
                end(missing())
                raise self._failure(missing())
        table = [entries[rank] for rank in range(self._size)]
        end(Table(table))
        return formed._replace(entries=[self._locate(entry) for entry in table])

    def _recall_unencrypted(
        self, ranks: dict[Connection, int | None], entries: dict[int, Entry]
    ) -> None:
        """If any rank wants encryption, has those that came without it apply again.

        The table tells them to encrypt, so it must not travel where it could be changed.
        """
        if any(entry.wants_encryption for entry in entries.values()):
            for conn, rank in ranks.items():
                if rank is not None and conn.transport != "shm" and "tls" not in conn.stats():
                    ranks[conn] = None
                    del entries[rank]
                    with suppress(PinwireError):
                        conn.isend(encode(ApplyEncrypted()))

    def _refusal(self, message: Apply, ranks: dict[Connection, int | None]) -> str:
        if message.size != self._size:
            return f"rank {message.rank} has the size {message.size}, and rank 0 has {self._size}"
        if message.transport != (ours := self._options.transport):
            return (
                f"rank {message.rank} has transport={message.transport:.20}, and rank 0 has {ours}"
            )
        if message.rank >= self._size:
            return f"rank {message.rank} is out of range for the size {self._size}"
        if message.rank == 0 or message.rank in ranks.values():
            return f"rank {message.rank} came twice: another process has joined as it"
        return ""

    def _listen_as_root(self) -> Listener:
        address = self._address
        if isinstance(address, HostAddress):
            address = HostAddress(self._interface(address, True), address.port)
        try:
            return self._cleanup.enter_context(listen(str(address), **self._star))
        except OSError as error:
            reraise_interrupt(error)
            text = f"{self._name}: {error.strerror}. Only rank 0 listens there: did it come twice?"
            raise type(error)(error.errno, text) from None

    def _prepare(self, token: bytes) -> tuple[Formed, Entry]:
        """Finds this host's shared memory, and listens for the other ranks."""
        options = self._options
        is_alone = options.transport in ("socket", "fabric")
        secret = token + (options.authkey or b"")
        try:
            file, host = host_file.join(
                secret, self._rank, self._size, is_alone, self._deadline, self._cleanup
            )
        except TimeoutError as error:
            reraise_interrupt(error)
            raise self._failure(Missing([], False, ["a rank of this host has stopped"])) from None
        address, authkey, suffix = self._address, options.authkey, f"{token[:6].hex()}-{self._rank}"
        if isinstance(address, HostAddress):
            where = f"tcp://{join(self._interface(address, False), 0)}"
        elif is_alone:
            where, authkey = "tcp://127.0.0.1:0", secret
        elif address.is_file:
            where = str(Address(os.path.join(os.path.dirname(address.name), f"pinwire-{suffix}")))
        else:
            where = f"shm://rank-{suffix}"
        keywords: dict[str, Any] = self._keywords | {"authkey": authkey, "name": self._name}
        listener = self._kept.enter_context(listen(where, **keywords))
        entry = Entry(listener.address, host, options.allow_pickle, options.encrypt)
        return Formed(token, [], listener, file, authkey), entry

    def _interface(self, root: HostAddress, is_root: bool) -> str:
        """The address to listen at: the one by which this host reaches rank 0.

        A host often knows its own name as a loopback address, which other hosts cannot reach. Its
        ranks then listen on every interface.
        """
        found = socket.getaddrinfo(root.host, root.port or 1, type=socket.SOCK_DGRAM)
        for family, _, _, _, where in sorted(found, key=lambda one: one[0] != socket.AF_INET):
            with suppress(OSError), Socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(where)  # chooses a route, and sends nothing
                host: str = probe.getsockname()[0]
                if self._is_public and ipaddress.ip_address(host).is_loopback:
                    return "0.0.0.0" if family == socket.AF_INET else "::"
                return root.host if is_root else host
        return root.host

    def _locate(self, entry: Entry) -> Entry:
        """A rank that listens on every interface is on rank 0's host."""
        for anywhere in ("tcp://0.0.0.0:", "tcp://[::]:"):
            if entry.address.startswith(anywhere) and isinstance(self._address, HostAddress):
                port = int(entry.address.removeprefix(anywhere))
                return msgspec.structs.replace(
                    entry, address=f"tcp://{join(self._address.host, port)}"
                )
        return entry

    def _failure(self, missing: Missing) -> Exception:
        who = spell_ranks(missing.ranks)
        if missing.have_died:
            text = f"{self._name}: {who} died, or gave up on an error, while the group was forming"
            return with_ranks(PeerLostError(text), missing.ranks)
        text = f"{self._name}: {who} did not join at {self._address}"
        text += (
            f" within {seconds_in(self._timeout)} s" if self._deadline.left() == 0 else " in time"
        )
        return with_ranks(GroupTimeoutError("; ".join([text, *missing.refusals])), missing.ranks)


def _receive(conn: Connection) -> Forming:
    try:
        message: Forming = decode_forming(conn.recv(timeout=_ANSWER_TIMEOUT))
    except (msgspec.DecodeError, TypeError, TimeoutError) as error:
        reraise_interrupt(error)
        raise ProtocolError(f"{conn.name}: the peer is not a rank of a group") from None
    return message
