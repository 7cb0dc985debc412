"""A channel in use, with its name, its errors, its counters and its closing."""

import os

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.ref import Py_DECREF
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.arguments import read_selector
from cython.cimports.pinwire._api.endpoint import LINGER_STEP, MIN_LINGER
from cython.cimports.pinwire._api.ops import prepare_device
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import load, swap
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol import close, post, wire
from cython.cimports.pinwire._protocol.channel import Channel, Tally
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.op import (
    CLOSED_HERE,
    DEVICE_FAILED,
    MALFORMED,
    NO_MEMORY,
    PATHS,
    PEER_CLOSED,
    PEER_LOST,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.progress import allocator, channel_set, spin
from cython.cimports.pinwire._transport.link import DELIVERED, UNDER_WAY, Delivery, Link

from pinwire import errors
from pinwire._api import reports
from pinwire._api.reports import warn_of_fallback
from pinwire._log import log
from pinwire._options import Options
from pinwire._protocol.progress.reaper import on_call
from pinwire._transport.shm.link import ShmLink
from pinwire._util.fd_limit import explain_descriptors

CMA_SETTINGS = ("auto", "get", "put", "off")
CALLS, REPLIES = wire.CALLS, wire.REPLIES  # for plain Python

if (len(reports.PATHS), len(reports.FALLBACKS)) != (PATHS, wire.FALLBACKS):
    raise ImportError("reports.PATHS and reports.FALLBACKS must name each of the protocol's codes")

# Every endpoint that has not been closed. The progress thread relies on these references.
open_endpoints = set()
abandoned = cython.declare(set, set())


@cython.cclass
class Held:
    """The owner of an operation, which the channel keeps alive while the operation is pending."""

    def retire(self) -> cython.int:
        return 0


@cython.final
@cython.cclass
class Endpoint(Channel):
    def __init__(
        self,
        link: Link,
        options: Options,
        label: str,
        peer_address: str | None,
        peer_max_queued: int,
        peer_pickles: bool,
    ) -> None:
        """Takes over the link. Call `prepare_process` before this, and `announce` after it.

        It runs no Python code, so no signal handler can leave it half done.
        """
        self.label, self.peer_address = options.name or label, peer_address
        self.hooks, self.generation = [], fork.generation
        self.may_pickle = options.allow_pickle and peer_pickles
        self.max_message_bytes = options.max_message_bytes
        self.settings.eager_limit, self.settings.strict = options.eager_limit, options.strict
        self.settings.max_queued = options.max_queued_bytes
        self.settings.max_mapped = 0 if options.cache == "no" else options.max_mapped_bytes
        self.settings.gdrcopy = options.gdrcopy
        self.sending.credit = self.settings.peer_max_queued = peer_max_queued
        self.settings.cma = CMA_SETTINGS.index(options.cma)
        limit = spin.MEASURED_LIMIT if options.spin is None else int(min(options.spin, 1e6) * 1e9)
        spin.set_limit(address(self.spin), limit)
        self.link, self.transport = link, link.name
        if not link.is_local:
            self.remote, self.settings.cma = reports.PATHS.index(link.name), wire.CMA_OFF
        self.exposures, self.free_windows = {}, []
        open_endpoints.add(self)
        try:
            allocator.register(self)
            channel_set.register(self)
        except BaseException:
            open_endpoints.discard(self)
            allocator.unregister(self)
            self.link.release()
            raise

    def announce(self) -> None:
        close_abandoned()
        cma = CMA_SETTINGS[self.settings.cma]
        log.debug("%s: connected by %s, with cma=%s", self.name, self.transport, cma)

    @property
    def peer_pid(self) -> int | None:
        if self.generation != fork.generation:
            return None
        return post.peer_pid(self) or None

    @property
    def given_name(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        """The name for error messages, which identifies both the connection and its peer."""
        label = self.label if self.label.isprintable() else repr(self.label)
        pid, where = self.peer_pid, self.peer_address
        if pid:
            return f"{label} (peer pid {pid})"
        if where is None or where == label:
            return label
        return f"{label} (peer {where.removeprefix('tcp://')})"

    def check(self) -> cython.int:
        """Raises in a forked child, which has neither the shared memory nor a usable lock."""
        if self.generation != fork.generation:
            raise errors.ClosedError(
                f"{self.name} is in use by the process that this one forked from"
            )
        return 0

    def reap(self) -> cython.int:
        """Retires the operations that finished while no thread was waiting for them."""
        if self.retired == NULL:
            return 0
        owners = []
        op = post.take_retired(self)
        while op != NULL:
            owners.append(cast(object, op.owner))
            Py_DECREF(cast(object, op.owner))
            op = cast(pointer[Op], op.node.next)
        interrupt = None
        for owner in reversed(owners):
            try:
                cast(Held, owner).retire()
            except BaseException as error:  # from a signal handler
                interrupt = error
        if interrupt is not None:
            raise interrupt
        return 0

    def allocate_device(self) -> cython.int:
        return prepare_device.allocate_device(self)

    def report(self, path: cython.int) -> cython.int:
        if not self.logged_paths & 1 << path:
            self.logged_paths |= 1 << path
            log.debug("%s: first message by the path %s", self.name, reports.PATHS[path])
        if load(address(self.counters.unreported)):
            reasons = swap(address(self.counters.unreported), 0)
            for reason in range(cast(cython.int, wire.FALLBACKS)):
                if reasons & 1 << reason:
                    warn_of_fallback(reason, self.name)
        return 0

    def failure(self, error: cython.int) -> object:
        """Returns the exception for an error of the channel as a whole."""
        if error == PEER_CLOSED:
            return errors.PeerClosedError(f"{self.name}: the peer has closed the connection")
        if error == PEER_LOST:
            self.told_of_loss = True
            if self.link.is_silent:
                return errors.PeerLostError(f"{self.name}: its host was silent for peer_timeout")
            return errors.PeerLostError(f"{self.name}: the peer died, or gave up on an error")
        detail = "a malformed frame" if self.detail == NULL else self.detail.decode()
        if error == MALFORMED:
            cause = self.link.damage() or f"the peer sent {detail}"
            return errors.ProtocolError(f"{self.name}: {cause}")
        if error == NO_MEMORY:
            return MemoryError(f"{self.name} was given up: there was no memory for {detail}")
        if error == DEVICE_FAILED:
            return errors.PinwireError(
                f"{self.name} was given up: a device could not save {detail}"
            )
        return errors.ClosedError(f"{self.name} is closed")

    @property
    def closed(self) -> bool:
        return self.closing or self.pending_error != 0 or self.generation != fork.generation

    @property
    def peer_is_here(self) -> bool:
        return self.link.is_self

    @property
    def idle(self) -> bool:
        return self.pending == 0

    def stats(self) -> dict:
        self.check()
        self.reap()
        of_host: dict = post.ipc_stats(self, False)
        of_devices: dict = post.ipc_stats(self, True)
        return {
            "sent": totals(self.counters.sent),
            "received": totals(self.counters.received),
            "unexpected": self.counters.unexpected,
            "queued": self.receiving.queued,
            "ipc_cache": {name: of_host[name] + of_devices[name] for name in of_host},
            "fallbacks": {
                text: self.counters.fallbacks[reason]
                for reason, text in enumerate(reports.FALLBACKS)
                if self.counters.fallbacks[reason]
            },
            **self.link.stats(),
        }

    def watch(self, for_calls: bint = False) -> int:
        """Returns a descriptor that is signalled at the next event, or -1 if none can come.

        With `for_calls`, ordinary messages need not signal it.
        """
        if self.shut or self.generation != fork.generation:
            return -1
        if for_calls:
            self.link.watch_calls()
        else:
            self.link.watch()
        return self.link.event_fd

    def fileno(self) -> int:
        """Returns the eventfd that follows `poll`, which is made at the first call."""
        self.check()
        self.is_awaited = True
        if not (self.ready.is_open or self.closing):
            with explain_descriptors(f"{self.name}: fileno", 1):
                fd: cython.int = fork.close_on_fork(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
                error = post.open_ready_fd(self, fd)
                if not self.ready.is_open or self.ready.fd != fd:
                    fork.close_tracked(fd)
            if error:
                raise OSError(error, f"cannot watch {self.name}: {os.strerror(error)}")
        if self.closing:
            raise self.failure(CLOSED_HERE)
        return self.ready.fd

    @property
    def fast_path_count(self) -> int:
        """How many messages have been sent or received by the fast path."""
        return self.counters.fast_path

    def advance(self) -> None:
        """Does the light work that pending requests wait for."""
        self.check()
        post.make_progress(self, NULL)
        self.reap()

    def discard(self, space: cython.int, tag: object) -> None:
        """Throws away the oldest message with that tag, if there is one."""
        selector = cython.declare(Selector)
        seen = cython.declare(Envelope)
        claimed: pointer[Envelope] = NULL
        read_selector(address(selector), tag, None)
        post.probe(self, space, address(selector), address(seen), address(claimed))
        if claimed != NULL:
            post.unclaim(self, claimed, True)

    def stop_receiving(self) -> bint:
        """Takes the first step of closing. Returns False if it was already taken."""
        first: bint
        with cython.nogil:
            first = close.stop_receiving(self)
        return first

    def part(self, timeout_ns: int64_t) -> bint:
        """Ends the stream of an idle endpoint. Returns False while delivery is still under way."""
        delivery: Delivery = DELIVERED
        self.parted_at = self.parted_at or now()
        if self.remote and not self.shutting:
            with cython.nogil:
                delivery = close.part(self, timeout_ns)
        if not self.shutting:
            self.delivered = delivery == DELIVERED
        return delivery != UNDER_WAY

    def abort(self) -> None:
        """Gives the peer a PeerLostError, unless a close is finishing the sends."""
        if not self.closers or self.generation != fork.generation:
            self.shut_down(False)

    def shut_down(self, complete: bint) -> None:
        """Takes the last step of closing. Unless `complete`, the peer sees a lost connection."""
        if self.generation != fork.generation:
            self.release()
        elif not self.shutting:
            self.shutting, self.unsent = True, self.pending
            with cython.nogil:
                close.stop_receiving(self)
                close.shut(self, complete)
            self.release()
            try:
                self.reap()
            finally:
                for hook in self.hooks[:]:
                    hook()

    def release(self) -> None:
        if not self.released:
            self.released = True
            self.link.release()
            if self.ready.is_open:
                fork.close_tracked(self.ready.fd)
            self.service = None
            open_endpoints.discard(self)
            abandoned.discard(self)
            allocator.unregister(self)
            self.exposures.clear()
            prepare_device.release(self, not open_endpoints)

    def abandon(self) -> None:
        """Closes the endpoint of a dropped connection, now or once its requests have finished."""
        if self.generation == fork.generation and close.abandon(self):
            abandoned.add(self)
        elif self.generation != fork.generation:
            self.release()
        elif self.stop_receiving():
            end = now() + MIN_LINGER
            while not self.part(LINGER_STEP) and now() < end:
                pass
            abandoned.add(self)
            self.close_if_idle()

    def close_if_idle(self) -> None:
        if self.generation != fork.generation or (self.idle and not self.closers and self.part(0)):
            self.shut_down(True)


def close_abandoned() -> None:
    for endpoint in list(abandoned):
        endpoint.close_if_idle()


def reap_all() -> cython.int:
    endpoint: Endpoint
    for endpoint in list(open_endpoints):
        if endpoint.retired != NULL and endpoint.generation == fork.generation:
            endpoint.reap()
    return 0


def tidy_up() -> None:
    reap_all()
    close_abandoned()


def adopt(unused: object, end: object, options: Options, label: str) -> None:
    """Gives an unused end of a pair its endpoint, in one step that no signal handler can split."""
    if unused.endpoint is None and not unused.closed:
        link = ShmLink(end, options.faults)
        limit, pickles = options.max_queued_bytes, options.allow_pickle
        unused.endpoint = Endpoint(link, options, label, None, limit, pickles)


@cython.cfunc
def totals(tallies: pointer[Tally]) -> dict:
    paths = {
        name: {"messages": tallies[index].messages, "bytes": tallies[index].nbytes}
        for index, name in enumerate(reports.PATHS)
        if tallies[index].messages
    }
    return {
        "messages": sum([tally["messages"] for tally in paths.values()]),
        "bytes": sum([tally["bytes"] for tally in paths.values()]),
        "paths": paths,
    }


on_call(tidy_up)
