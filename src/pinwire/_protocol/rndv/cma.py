"""Cross-memory attach (CMA): the receiver gets, the sender puts, or both do at once in a split.

In a split the two processes copy in parallel. The receiver assigns the sender one share at a time,
and itself reads the bytes after that share. It also reads any share that the sender does not write.
If the source is mapped here, the receiver copies its part from that mapping.

A link has one grant for puts, so transfers take turns with it.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, fail, send_control
from cython.cimports.pinwire._protocol.op import MALFORMED, VIA_GET, VIA_MAPPING, VIA_PUT, Op
from cython.cimports.pinwire._protocol.rndv import tuner
from cython.cimports.pinwire._protocol.rndv.cma import (
    MAX_RUNS,
    MAX_SHARE,
    MIN_HUGE_ARRAY,
    MIN_SHARE,
    SPLIT_STEP,
    Shares,
)
from cython.cimports.pinwire._protocol.rndv.method import (
    COPYING,
    IF_FASTEST,
    LIGHT_WORK,
    LIKELY_FASTEST,
    NO,
    NO_WORK,
    SENT_ALL,
    SOURCE_SHARED,
    STEP,
    YES,
    Method,
    RndvTransfer,
    Step,
    fall_back,
    install,
    landed,
    next_control,
    remaining,
    send_cts,
)
from cython.cimports.pinwire._protocol.rndv.tuner import MIN_LARGE, MIN_NONTEMPORAL, MIN_SPLIT
from cython.cimports.pinwire._protocol.wire import ControlFrame, new_control
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import MAX_GRANTED_RUNS
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.pinwire._util.debug import check
from cython.cimports.posix.uio import iovec


@cython.final
@cython.cclass
class CmaGet(Method):
    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        if transfer.source == SOURCE_SHARED:
            return NO
        if transfer.cma == wire.CMA_GET:
            return YES
        if transfer.cma != wire.CMA_AUTO or transfer.cma_obstacle:
            return NO
        # Trials of large messages are costly, and a split without the sender's help is a get
        # anyway.
        is_covered: bint = transfer.op.nbytes >= MIN_LARGE and not channel.receiving.cannot_split
        return NO if is_covered else IF_FASTEST

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        if transfer.cma_obstacle:
            return fall_back(transfer.cma_obstacle)
        error = locate_source(channel, transfer)
        return (
            on_error(channel, transfer, -error) if error else Method.start(self, channel, transfer)
        )

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        size: uint64_t = min(remaining(transfer), cast(uint64_t, STEP))
        pulled = pull(channel, address(transfer.op.cursor), address(transfer.remote), size)
        return on_error(channel, transfer, -pulled) if pulled < 0 else landed(pulled)


@cython.cclass
class CmaPut(Method):
    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return YES if transfer.cma == wire.CMA_PUT else NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        return fall_back(transfer.cma_obstacle) if transfer.cma_obstacle else landed(0)

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return LIGHT_WORK if channel.receiving.granted == NULL else NO_WORK

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        size: uint64_t = min(remaining(transfer), cast(uint64_t, STEP))
        error = grant(channel, transfer, transfer.moved, size)
        if error == -errno.EBUSY:  # a stopped peer is in the middle of an earlier put
            return fall_back(wire.NO_FALLBACK)
        return on_error(channel, transfer, -error) if error else landed(0)

    def on_control(
        self, channel: Channel, transfer: pointer[RndvTransfer], control: pointer[ControlFrame]
    ) -> Step:
        if not end_put(channel, transfer, control):
            return landed(0)
        if control.value <= 0:
            return on_error(channel, transfer, -control.value)
        layout.skip(address(transfer.op.cursor), control.value)
        return landed(control.value)

    def abort(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
        if channel.receiving.granted == transfer:
            channel.link.cma.revoke()
            channel.receiving.granted = NULL

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        if not channel.remote and not cts.value:
            return b"a put past the end of the message"
        if op.on_device:
            return b"a CTS for a method that does not suit the memory"
        return Method.check_cts(self, channel, op, cts)

    def sends(self, cts: pointer[ControlFrame]) -> bint:
        return True

    def send(self, channel: Channel, op: pointer[Op], chunks: cython.int) -> cython.int:
        runs = cython.declare(iovec[MAX_RUNS])
        count: uint64_t = MAX_RUNS
        layout.list_runs(op.cursor, min(op.send.cts.value, MAX_SHARE), runs, address(count))
        reply = new_control(wire.PUSHED, op.send.slot, op.send.id, op.send.cts.attempt)
        reply.value = channel.link.cma.push(op.send.cts.attempt, runs, count)
        send_control(channel, address(reply))
        if reply.value > 0:
            layout.skip(address(op.cursor), reply.value)
            op.send.cts.offset += reply.value
        return SENT_ALL


@cython.final
@cython.cclass
class CmaSplit(CmaPut):
    """Splits a copy from private memory or, as MAPPED_SPLIT, from shared arrays."""

    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        is_mapped: bint = self.number == wire.MAPPED_SPLIT
        if is_mapped != (transfer.source == SOURCE_SHARED) or transfer.op.nbytes < MIN_SPLIT:
            return NO
        if transfer.cma != wire.CMA_AUTO or transfer.cma_obstacle or channel.receiving.cannot_split:
            return NO
        # The kernel pins each page that it copies, which costs little only with huge pages.
        has_huge_pages: bint = transfer.op.nbytes // transfer.runs >= MIN_HUGE_ARRAY
        return LIKELY_FASTEST if is_mapped or has_huge_pages else IF_FASTEST

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        error = locate_source(channel, transfer)
        if error:
            return on_error(channel, transfer, -error)
        deal(channel, transfer)
        # Even without a share, the sender has to learn that a receive has begun.
        if channel.receiving.granted != transfer:
            send_cts(channel, transfer, wire.GET if self.number == wire.SPLIT else wire.MAPPED, 0)
        return landed(0)

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return NO_WORK if shares_of(transfer).awaited else COPYING

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        pulled = pull_share(channel, transfer)
        if pulled >= 0:
            return landed(pulled)
        self.abort(channel, transfer)
        transfer.moved = 0  # what has landed has gaps, so the stream starts from the beginning
        layout.start(address(transfer.op.cursor), transfer.op.cursor.first)
        return on_error(channel, transfer, -pulled)

    def on_control(
        self, channel: Channel, transfer: pointer[RndvTransfer], control: pointer[ControlFrame]
    ) -> Step:
        shares = shares_of(transfer)
        if not end_put(channel, transfer, control):
            return landed(0)
        was_awaited, shares.awaited = shares.awaited, False
        if control.value <= 0:
            channel.receiving.cannot_split = True  # a put may be denied where a get is allowed
            return landed(0)
        layout.skip(address(shares.target), control.value)
        layout.skip(address(shares.source), control.value)
        shares.share -= control.value
        deal(channel, transfer)
        if channel.receiving.granted != transfer:
            balance(channel, transfer, was_awaited)
        return landed(control.value)


def wanted(channel: Channel, flags: cython.int) -> cython.int:
    """The `cma` setting for an RTS with these flags.

    Either side may turn it off. Otherwise a side that names a method wins, the receiver first.
    """
    theirs = flags & wire.CMA_BITS
    if flags & wire.SMALL or theirs == wire.CMA_OFF or channel.link.cma is None:
        return wire.CMA_OFF
    return theirs if channel.settings.cma == wire.CMA_AUTO else channel.settings.cma


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def shares_of(transfer: pointer[RndvTransfer]) -> pointer[Shares]:
    check(sizeof(Shares) <= sizeof(transfer.scratch), "a method's state fits its room")
    return cast(pointer[Shares], transfer.scratch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_error(channel: Channel, transfer: pointer[RndvTransfer], code: int64_t) -> Step:
    is_open = channel.link.is_rndv_open(transfer.envelope.slot, transfer.envelope.id)
    if not is_open or channel.link.peer_state() >= link.CLOSED:
        return fall_back(wire.NO_FALLBACK)  # the sender's array is gone, so CMA is not at fault
    channel.receiving.cma_obstacle = wire.CMA_FAILED
    if code == errno.EPERM or code == errno.EACCES:
        channel.receiving.cma_obstacle = wire.CMA_DENIED
    elif code == errno.ENOSYS:
        channel.receiving.cma_obstacle = wire.CMA_ABSENT
    elif code == errno.ESRCH:
        channel.receiving.cma_obstacle = wire.CMA_UNSEEN
    return fall_back(channel.receiving.cma_obstacle)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def locate_source(channel: Channel, transfer: pointer[RndvTransfer]) -> int64_t:
    """Builds pieces from the sender's runs. If there are several, it reads their list by CMA."""
    if transfer.peer_map.pieces != NULL or transfer.source == SOURCE_SHARED:
        return 0
    envelope = transfer.envelope
    size = envelope.runs * (sizeof(Piece) + sizeof(iovec))
    pieces = cast(pointer[Piece], extend(address(transfer.remote_pieces), size))
    if pieces == NULL:
        return -errno.ENOMEM
    runs = cast(pointer[iovec], pieces + envelope.runs)
    runs[0] = iovec(cast(p_void, envelope.address), envelope.nbytes)
    if envelope.runs > 1:
        local = iovec(runs, envelope.runs * sizeof(iovec))
        remote = iovec(cast(p_void, envelope.address), local.iov_len)
        pulled = channel.link.cma.pull(address(local), 1, address(remote), 1)
        if pulled != cast(int64_t, local.iov_len):
            return pulled if pulled < 0 else -errno.EFAULT
    left: uint64_t = envelope.nbytes
    for index in range(envelope.runs):
        if runs[index].iov_len > left:
            return -errno.EFAULT
        layout.set_flat(pieces + index, cast(p_char, runs[index].iov_base), runs[index].iov_len)
        left -= runs[index].iov_len
    layout.start(address(transfer.remote), pieces)
    return -errno.EFAULT if left else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def pull(
    channel: Channel, target: pointer[Cursor], source: pointer[Cursor], size: uint64_t
) -> int64_t:
    """Reads at most `size` bytes, and moves both cursors past them. A failure is -errno."""
    local = cython.declare(iovec[MAX_RUNS])
    remote = cython.declare(iovec[MAX_RUNS])
    local_count: uint64_t = MAX_RUNS
    remote_count: uint64_t = MAX_RUNS
    size = layout.list_runs(target[0], size, local, address(local_count))
    layout.list_runs(source[0], size, remote, address(remote_count))
    pulled = channel.link.cma.pull(local, local_count, remote, remote_count)
    if pulled > 0:
        layout.skip(target, pulled)
        layout.skip(source, pulled)
    return pulled


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def grant(
    channel: Channel, transfer: pointer[RndvTransfer], offset: uint64_t, size: uint64_t
) -> cython.int:
    """Asks the sender to write at most `size` bytes at the cursor. A failure is -errno."""
    runs = cython.declare(iovec[MAX_RUNS])
    count: uint64_t = MAX_GRANTED_RUNS
    size = layout.list_runs(transfer.op.cursor, size, runs, address(count))
    cts = next_control(channel, transfer, wire.CTS)
    error = channel.link.cma.grant(transfer.attempt, runs, count)
    if not error:
        cts.method, cts.offset, cts.value = transfer.method, offset, size
        channel.receiving.granted, shares_of(transfer).granted = transfer, size
        send_control(channel, address(cts))
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def end_put(
    channel: Channel, transfer: pointer[RndvTransfer], pushed: pointer[ControlFrame]
) -> bint:
    """Takes the grant back. False if the frame does not answer it."""
    if channel.receiving.granted != transfer:
        return False
    if pushed.value > cast(int64_t, shares_of(transfer).granted):
        fail(channel, MALFORMED, b"a put of more than was granted")
        return False
    channel.link.cma.revoke()
    channel.receiving.granted = NULL
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def share_of(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.p_int:
    """Returns the 64ths of a split that the sender writes, which start as a half."""
    timings = tuner.timings_of(address(channel.tuner), transfer.tuner_key)
    timings.share = timings.share or 32
    return address(timings.share)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def balance(
    channel: Channel, transfer: pointer[RndvTransfer], sender_was_late: bint
) -> cython.void:
    """Moves a little of the next split's work to the side that has finished first."""
    share = share_of(channel, transfer)
    share[0] = max(share[0] - 1, 8) if sender_was_late else min(share[0] + 1, 48)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def deal(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
    """Gives the sender its next share, if it has written the last."""
    shares = shares_of(transfer)
    size: uint64_t = (transfer.op.nbytes - shares.dealt) // 64 * share_of(channel, transfer)[0]
    size = min(size - size % 64, cast(uint64_t, MAX_SHARE))
    if (
        shares.share
        or size < MIN_SHARE
        or channel.receiving.cannot_split
        or channel.receiving.granted != NULL
    ):
        return
    error = grant(channel, transfer, shares.dealt, size)
    if error:
        channel.receiving.cannot_split = error != -errno.EBUSY
        return
    shares.target, shares.source, shares.share = transfer.op.cursor, transfer.remote, shares.granted
    shares.dealt += shares.share
    layout.skip(address(transfer.op.cursor), shares.share)
    layout.skip(address(transfer.remote), shares.share)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def pull_share(channel: Channel, transfer: pointer[RndvTransfer]) -> int64_t:
    """Does the receiver's next read in a split. Returns the bytes read, perhaps 0, or -errno."""
    shares = shares_of(transfer)
    size: uint64_t = transfer.op.nbytes - shares.dealt
    if size > 2 * SPLIT_STEP:
        size = SPLIT_STEP
    if size:
        pulled = read(
            channel, transfer, address(transfer.op.cursor), address(transfer.remote), size
        )
        shares.dealt += max(pulled, 0)
        return pulled
    if channel.receiving.granted == transfer:
        shares.awaited = not channel.link.cma.recall()
        if shares.awaited:
            return 0
        channel.receiving.granted = NULL  # the sender is asleep, or busy with something else
    pulled = read(channel, transfer, address(shares.target), address(shares.source), shares.share)
    shares.share -= max(pulled, 0)
    return pulled


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read(
    channel: Channel,
    transfer: pointer[RndvTransfer],
    target: pointer[Cursor],
    source: pointer[Cursor],
    size: uint64_t,
) -> int64_t:
    if transfer.source != SOURCE_SHARED:
        return pull(channel, target, source, size)
    layout.copy_between(target, source, size, transfer.op.nbytes >= MIN_NONTEMPORAL)
    return size


install(CmaGet(), wire.GET, VIA_GET)
install(CmaPut(), wire.PUT, VIA_PUT)
install(CmaSplit(), wire.SPLIT, VIA_GET)
install(CmaSplit(), wire.MAPPED_SPLIT, VIA_MAPPING)
