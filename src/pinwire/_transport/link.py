"""What the protocol needs from a transport. The defaults suit a remote link.

The protocol holds the connection's lock around each call, except those that say otherwise.
"""

import cython
from cython import bint, p_char, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._transport.link import Delivery, Lane, PeerState, RndvOutcome
from cython.cimports.pinwire._transport.mr_set import MrSet, Registered
from cython.cimports.posix.uio import iovec


@cython.cclass
class Link:
    def stats(self) -> dict:
        """Returns the counters that the transport adds to a connection's own."""
        return {}

    def damage(self) -> str | None:
        """Says what happened to the peer's bytes on their way, if the link can tell."""

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        """Returns room for a frame, or NULL. After NULL, new room counts as an event."""

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        """Sends the frame that was just reserved."""

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        """Returns the next frame, or NULL. The peer can still write it, so copy before checking."""

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        """Drops the frame that `peek` just returned."""

    def flush(self, urgent: bint) -> bint:
        """Wakes the peer's waiters, and if `urgent` its progress thread. True if any was woken."""

    def call_for_room(self) -> cython.void:
        """Before a writer sleeps: asks the peer's progress thread to empty a full message lane."""

    def wake_peer_thread(self) -> cython.void:
        """Wakes the peer's progress thread, so that it reads what was sent."""

    # Descriptors, on a local link. Each is passed before the frame that refers to it.

    def pass_descriptor(self, fd: cython.int) -> bint:
        """Passes `fd` to the peer. Returns False if there is no room, as `reserve` returns NULL."""

    def next_descriptor(self) -> cython.int:
        """Returns the oldest passed descriptor, -EMFILE, -ENOMEM, or -EPROTO if there is none."""
        return -errno.EPROTO

    def take_descriptor(self) -> cython.void:
        """Gives the caller ownership of the descriptor that `next_descriptor` returned."""

    # The peer

    def peer_state(self) -> PeerState:
        """Returns the peer state. Frames sent before that state stay readable. Needs no lock."""

    def refresh(self) -> PeerState:
        """Records new room and the peer state, so that `poll` stops reporting them."""

    def poll(self) -> bint:
        """Hints at a frame, new room or a new peer state, for spinning. Needs no lock."""

    def read_socket(self) -> cython.void:
        """Reads what made `descriptor` readable."""

    def tick(self) -> cython.void:
        """Checks for a silent host. It is called a few times a second, and needs no lock."""

    def announce(self, peer_state: PeerState) -> cython.void:
        """Tells the peer this side's state. It never has to wait for room."""

    def delivery(self) -> Delivery:
        """Advances an announced close and reports its state. `sleep` ends if that may change."""

    def release(self) -> cython.void:
        """Frees descriptors and memory. Nothing may be called afterwards."""

    # Waiting. Every waiter declares that it will wait, checks once more, and then blocks.

    def register(self, epoll: cython.int) -> cython.void:
        """Called just before `descriptor` is added to the progress thread's epoll set."""

    def shares_core(self) -> bint:
        """Whether the peer last ran on this core, so that spinning delays it. Needs no lock."""

    def prepare_sleep(self) -> uint32_t:
        """Returns the ticket for `sleep`. Needs no lock."""

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        """Sleeps until any event since the ticket was taken, or for `ns`.

        Returns True if a signal ended the sleep. Needs no lock.
        """

    def watch(self) -> cython.void:
        """Asks for `event_fd` to be signalled at the next event. Needs no lock."""

    def watch_calls(self) -> cython.void:
        """Like `watch`, but signals only for `wake_handlers` and frames marked by `wrote_call`."""
        self.watch()

    def wake_handlers(self) -> cython.void:
        """Signals `event_fd` if `watch_calls` has asked for that, and `wake_waiters` would not."""

    def arm_async(self, on: bint) -> bint:
        """Sets whether urgent frames wake the progress thread.

        True if some may have been missed.
        """

    def wake_waiters(self) -> cython.void:
        """Wakes this side's sleepers and watchers."""

    def set_busy(self, on: bint) -> cython.void:
        """Sets whether this side may have a receive posted."""

    def peer_pid(self, is_open: bint) -> cython.int:
        """Returns the peer's pid in our namespace, or 0. It may be called after `release`."""
        return 0

    def peer_is_busy(self) -> bint:
        return True

    # Rendezvous outcomes. A remote link sends them in frames, so the defaults keep no state.

    def open_rndv(self, slot: uint32_t, id: uint32_t) -> cython.void:
        """Marks one of our slots as undecided, for the rendezvous message `id`."""

    def is_rndv_open(self, slot: uint32_t, id: uint32_t) -> bint:
        """Whether one of the peer's rendezvous messages is undecided."""
        return True

    def resolve(
        self, ours: bint, slot: uint32_t, id: uint32_t, outcome: RndvOutcome
    ) -> RndvOutcome:
        """Proposes an outcome, without waiting for the peer. Returns the one that was set first."""
        return outcome


@cython.cclass
class ZeroCopyOps:
    """Moves payload between the user's memory and the kernel, through no buffer of the link."""

    def room(self) -> uint64_t:
        """Returns the most bytes that the next `send` should take, or 0 if it has to wait."""

    def send(self, frame: p_char, runs: pointer[iovec], count: uint64_t, size: uint32_t) -> bint:
        """Sends a bulk frame of FRAME_ALIGNMENT bytes, and the runs. False if there is no room."""

    def recv(self, runs: pointer[iovec], count: uint64_t) -> uint64_t:
        """Reads as much of the `left` bytes as has arrived. The last byte consumes the frame."""


@cython.cclass
class RdmaOps:
    """Reads a remote peer's memory.

    Reads belong to an epoch, which either side ends in order to stop all of them. Their progress
    makes `Link.poll` true.
    """

    def hold(self, pieces: pointer[Piece], count: cython.size_t, for_peer: bint) -> MrSet:
        """Registers memory for the peer to read, or as a target. Hold the GIL and no lock."""

    def forget(self, mrs: MrSet) -> cython.int:
        """Releases the MR set and uncaches its registrations. Hold the GIL and no lock."""
        return 0

    def allow_reads(self) -> int64_t:
        """Serves the peer's reads until `end_reads`. Returns the epoch, or -1 if it cannot."""
        return -1

    def end_reads(self, epoch: int64_t, may_be_read: bint) -> cython.void:
        """Undoes one `allow_reads`, and ends the epoch if the peer may still be reading."""

    def read(
        self,
        epoch: int64_t,
        target: p_char,
        size: uint64_t,
        local: pointer[Registered],
        source: uint64_t,
        key: uint64_t,
    ) -> cython.int:
        """Starts one read. Returns 0, -EAGAIN, or another negative errno."""
        return -errno.ENOSYS

    def count_reads(self, epoch: int64_t) -> cython.int:
        """Returns the number of unfinished reads, or -1 if the epoch is over."""
        return -1

    def stop_reading(self, epoch: int64_t) -> cython.void:
        """Stops our reads, so that no data lands afterwards. It never waits for the peer."""


@cython.cclass
class CmaOps:
    """Cross-memory attach, to a peer on this host. Failures are negative errnos."""

    def pull(
        self,
        local: pointer[iovec],
        local_count: uint64_t,
        remote: pointer[iovec],
        remote_count: uint64_t,
    ) -> int64_t:
        """Reads from the peer. Returns the bytes read: perhaps short, never 0."""

    def grant(self, attempt: uint32_t, runs: pointer[iovec], count: uint64_t) -> cython.int:
        """Lets the peer `push` once into these runs. Only EBUSY is a temporary failure."""

    def recall(self) -> bint:
        """Ends the grant if the peer has not begun to use it. Never waits."""

    def revoke(self) -> cython.void:
        """Ends the grant. Nothing lands afterwards, even from a peer that was stopped."""

    def push(self, attempt: uint32_t, local: pointer[iovec], count: uint64_t) -> int64_t:
        """Writes to what the peer granted. Returns the bytes written, or 0 if it was revoked."""
