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
        """What the transport adds to a connection's counters."""
        return {}

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        """Room for a frame, or NULL. After NULL, new room counts as news."""

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        """Sends the frame that was just reserved."""

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        """The next frame, or NULL. The peer can still write to it: copy before checking."""

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        """Drops the frame that was just seen."""

    def flush(self, urgent: bint) -> bint:
        """Wakes those in the peer who wait, and if urgent its progress thread. True if any."""

    def call_for_room(self) -> cython.void:
        """If the message lane is full, asks the peer's progress thread to empty it."""

    def wake_peer_thread(self) -> cython.void:
        """Has the peer's progress thread read what was sent."""

    # Payload that passes through no buffer, where `max_zcopy` is not 0.

    def send_zcopy(
        self, frame: p_char, runs: pointer[iovec], count: uint64_t, size: uint32_t
    ) -> bint:
        """Sends a bulk frame of FRAME_ALIGNMENT bytes, and the runs. False as for `reserve`."""

    def recv_zcopy(self, runs: pointer[iovec], count: uint64_t) -> uint64_t:
        """Reads what has come of `zcopy_left`. The last byte consumes the frame."""

    # Descriptors, on a local link. Each is passed before the frame that speaks of it.

    def pass_descriptor(self, fd: cython.int) -> bint:
        """False if there is no room, as for `reserve`."""

    def next_descriptor(self) -> cython.int:
        """The oldest one that the peer passed; -EMFILE, -ENOMEM, or -EPROTO if there is none."""
        return -errno.EPROTO

    def take_descriptor(self) -> cython.void:
        """The caller now owns that descriptor."""

    # The peer

    def peer_state(self) -> PeerState:
        """Frames that the peer sent before its fate was read can still be seen. No lock."""

    def refresh(self) -> PeerState:
        """Takes note of new room and of the peer's fate, so that they are no longer news."""

    def poll(self) -> bint:
        """Whether there is a frame, new room or a new fate. A hint for spinning; no lock."""

    def read_socket(self) -> cython.void:
        """Reads what made `descriptor` readable."""

    def tick(self) -> cython.void:
        """Looks for a silent host, a few times a second. No lock."""

    def announce(self, peer_state: PeerState) -> cython.void:
        """Tells the peer our own fate. Never needs room."""

    def delivery(self) -> Delivery:
        """Works on an announced end, and says how far that is. `sleep` ends when it may change."""

    def release(self) -> cython.void:
        """Frees descriptors and memory. Nothing may be called afterwards."""

    # Waiting. Each way is: say so, look once more, then wait.

    def register(self, epoll: cython.int) -> cython.void:
        """`descriptor` is about to join the progress thread's epoll."""

    def shares_core(self) -> bint:
        """Whether the peer last ran on this core, where spinning only holds it up. No lock."""

    def prepare_sleep(self) -> uint32_t:
        """Returns the ticket for `sleep`. No lock."""

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        """Returns at any news since the ticket was taken. True if a signal ended it. No lock."""

    def watch(self) -> cython.void:
        """Asks for `event_fd` to be signalled at the next news. No lock."""

    def arm_async(self, on: bint) -> bint:
        """Sets whether urgent frames call the progress thread. True if some may have come."""

    def wake_waiters(self) -> cython.void:
        """Wakes this side's sleepers and watchers."""

    def set_busy(self, on: bint) -> cython.void:
        """Sets whether this side may have a receive posted."""

    def peer_pid(self, is_open: bint) -> cython.int:
        """As this process numbers it, or 0. It may be asked after `release` too."""
        return 0

    def peer_is_busy(self) -> bint:
        return True

    # Offers. Over a remote link verdicts travel in frames, and these have nothing to add.

    def open_rndv(self, slot: uint32_t, id: uint32_t) -> cython.void:
        """Opens one of our slots for a verdict."""

    def is_rndv_open(self, slot: uint32_t, id: uint32_t) -> bint:
        """Whether one of the peer's offers is undecided."""
        return True

    def resolve(
        self, ours: bint, slot: uint32_t, id: uint32_t, outcome: RndvOutcome
    ) -> RndvOutcome:
        """Gives a verdict, without waiting for the peer. Returns the one that stands."""
        return outcome

    # Reads of a remote peer's memory, where `min_read` is not 0. They belong to an epoch, which
    # either side ends in order to stop all of them. Their progress counts as news.

    def hold(self, pieces: pointer[Piece], count: cython.size_t, for_peer: bint) -> MrSet:
        """Registers memory, for the peer to read or as a target. With the GIL and no lock."""

    def forget(self, mrs: MrSet) -> cython.int:
        """Releases it, and keeps none of its registrations. With the GIL and no lock."""
        return 0

    def allow_reads(self) -> int64_t:
        """Serves the peer's reads until `end_reads`. Returns the epoch, or -1 if it cannot."""
        return -1

    def end_reads(self, epoch: int64_t, may_be_read: bint) -> cython.void:
        """Ends the epoch, if the peer may still read what was shown."""

    def read(
        self,
        epoch: int64_t,
        target: p_char,
        size: uint64_t,
        local: pointer[Registered],
        source: uint64_t,
        key: uint64_t,
    ) -> cython.int:
        """Starts one. Returns 0, -EAGAIN, or another negative errno."""
        return -errno.ENOSYS

    def count_reads(self, epoch: int64_t) -> cython.int:
        """How many are unfinished, or -1 if the epoch is over."""
        return -1

    def stop_reading(self, epoch: int64_t) -> cython.void:
        """Nothing lands afterwards. Never waits for the peer."""

    # Direct access to the peer's memory. Failures are negative errnos.

    def pull(
        self,
        local: pointer[iovec],
        local_count: uint64_t,
        remote: pointer[iovec],
        remote_count: uint64_t,
    ) -> int64_t:
        """Reads from the peer. Returns the bytes read: perhaps short, never 0."""

    def grant(self, attempt: uint32_t, runs: pointer[iovec], count: uint64_t) -> cython.int:
        """Lets the peer `push` once into these runs. EBUSY passes; other failures last."""

    def recall(self) -> bint:
        """Ends the grant if the peer has not begun to use it. Never waits."""

    def revoke(self) -> cython.void:
        """Ends the grant. Nothing lands afterwards, even from a peer that was stopped."""

    def push(self, attempt: uint32_t, local: pointer[iovec], count: uint64_t) -> int64_t:
        """Writes to what the peer granted. Returns the bytes written, or 0 if it was revoked."""
