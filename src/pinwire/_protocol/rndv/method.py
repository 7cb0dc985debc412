"""The interface of a rendezvous method, like UCX's `ucp_proto_t`.

The drivers, `sender` and `receiver`, know a method only through this class. A method never calls a
driver: it returns what happened. Everything is called with the channel's lock held.
"""

import cython
from cython import NULL, address, bint, cast, p_const_char, p_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, send_control
from cython.cimports.pinwire._protocol.op import OK, Op
from cython.cimports.pinwire._protocol.rndv.method import (
    COPYING,
    NO,
    SENT_ALL,
    RndvTransfer,
    Step,
    landed,
    methods,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame, new_control

installed = cython.declare(list, [])  # keeps the objects of `methods` alive


@cython.cclass
class Method:
    """The base class. Its defaults suit a receiver that copies from memory on this host.

    `path` is what `Status.path` will say. `reads_source` is set if the receiver goes on reading the
    sender's registered memory after the CTS.
    """

    # The receiver's side

    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        """Whether it can move this payload: NO, YES or IF_FASTEST."""
        return NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        """Tells the sender how the payload will move."""
        send_cts(channel, transfer, self.number, 0)
        return landed(0)

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        """What `step` could do now: NO_WORK, LIGHT_WORK or COPYING."""
        return COPYING

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        """Moves at most about STEP bytes. The driver adds them to `transfer.moved`."""
        return landed(0)

    def on_control(
        self, channel: Channel, transfer: pointer[RndvTransfer], control: pointer[ControlFrame]
    ) -> Step:
        """Takes the PUSHED frame that answers the latest CTS."""
        return landed(0)

    def confirm(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        """Called after the device copies have ended. Returns OK, or why the bytes are invalid."""
        return OK

    def abort(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
        """Called however the method ends. Afterwards nothing more may land in the target."""

    # The sender's side

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        """Returns NULL if the CTS is valid for this send, and otherwise what is wrong with it."""
        if channel.remote:
            return b"a CTS for a method that needs the same host"
        return NULL

    def sends(self, cts: pointer[ControlFrame]) -> bint:
        """Whether the CTS leaves the sender anything to do."""
        return False

    def send(self, channel: Channel, op: pointer[Op], chunks: cython.int) -> cython.int:
        """Moves bytes from `op.send.cts.offset` on, and advances that and the cursor.

        It writes at most `chunks` frames. Returns BLOCKED, SENT_SOME, SENT_ALL or SEND_FAILED.
        """
        return SENT_ALL


def install(method: Method, number: cython.int, path: cython.int) -> cython.int:
    method.number, method.path = number, path
    installed.append(method)
    methods[number] = cast(p_void, method)
    return 0


def next_control(
    channel: Channel, transfer: pointer[RndvTransfer], kind: cython.int
) -> ControlFrame:
    """Begins a new attempt, and returns the frame that is to announce it."""
    channel.receiving.last_attempt += 1
    if channel.receiving.last_attempt == 0:  # it has wrapped, and 0 stands for no attempt
        channel.receiving.last_attempt = 1
    transfer.attempt = channel.receiving.last_attempt
    return new_control(kind, transfer.envelope.slot, transfer.envelope.id, transfer.attempt)


def send_cts(
    channel: Channel, transfer: pointer[RndvTransfer], method: cython.int, size: uint64_t
) -> cython.void:
    """Asks for the next `size` bytes or, if that is 0, for all the rest."""
    cts = next_control(channel, transfer, wire.CTS)
    cts.method, cts.offset, cts.value = method, transfer.moved, size
    send_control(channel, address(cts))
