"""The receiver's side of cross-memory attach: reading, granting a write, and both at once.

In a split the two cores copy side by side. The receiver deals the sender one share at a time, and
reads on behind it. A share that the sender does not write, the receiver reads too. Where the source
is mapped here, the receiver copies its part from that mapping.
"""

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, new_control, send_control
from cython.cimports.pinwire._protocol.rndv.cma import (
    MAX_RUNS,
    MAX_SHARE,
    MIN_SHARE,
    SPLIT_STEP,
)
from cython.cimports.pinwire._transport.link import MAX_GRANTED_RUNS
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.posix.uio import iovec


def locate_source(channel: Channel) -> int64_t:
    """Makes pieces of the sender's runs, reading their list from its memory if it has several."""
    transfer = address(channel.transfer)
    envelope = transfer.op.envelope
    size = envelope.runs * (sizeof(Piece) + sizeof(iovec))
    pieces = cast(pointer[Piece], extend(address(transfer.remote_pieces), size))
    if pieces == NULL:
        return -errno.ENOMEM
    runs = cast(pointer[iovec], pieces + envelope.runs)
    runs[0] = iovec(cast(p_void, envelope.address), envelope.nbytes)
    if envelope.runs > 1:
        local = iovec(runs, envelope.runs * sizeof(iovec))
        remote = iovec(cast(p_void, envelope.address), local.iov_len)
        pulled = channel.link.pull(address(local), 1, address(remote), 1)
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
    pulled = channel.link.pull(local, local_count, remote, remote_count)
    if pulled > 0:
        layout.skip(target, pulled)
        layout.skip(source, pulled)
    return pulled


def grant(channel: Channel, method: cython.int, offset: uint64_t, size: uint64_t) -> cython.int:
    """Asks the sender to write at most `size` bytes at the cursor. A failure is -errno."""
    transfer = address(channel.transfer)
    envelope = transfer.op.envelope
    runs = cython.declare(iovec[MAX_RUNS])
    count: uint64_t = MAX_GRANTED_RUNS
    size = layout.list_runs(transfer.op.cursor, size, runs, address(count))
    transfer.attempt += 1
    error = channel.link.grant(transfer.attempt, runs, count)
    if not error:
        control = new_control(wire.CTS, envelope.slot, envelope.id, transfer.attempt)
        control.method, control.offset, control.value, transfer.granted = method, offset, size, size
        send_control(channel, address(control))
    return error


def deal(channel: Channel) -> cython.void:
    """Gives the sender its next share, if it has written the last."""
    transfer = address(channel.transfer)
    split = address(transfer.split)
    size: uint64_t = min((transfer.op.nbytes - split.dealt) // 2, cast(uint64_t, MAX_SHARE))
    if split.share or size < MIN_SHARE or channel.cannot_split:
        return
    error = grant(channel, transfer.method, split.dealt, size)
    if error:
        channel.cannot_split = error != -errno.EBUSY
        return
    split.target, split.source, split.share = transfer.op.cursor, transfer.remote, transfer.granted
    split.dealt += split.share
    layout.skip(address(transfer.op.cursor), split.share)
    layout.skip(address(transfer.remote), split.share)


def pull_share(channel: Channel) -> int64_t:
    """The receiver's next step of a split. Returns the bytes read, perhaps 0, or -errno."""
    transfer = address(channel.transfer)
    split = address(transfer.split)
    size: uint64_t = transfer.op.nbytes - split.dealt
    if size > 2 * SPLIT_STEP:
        size = SPLIT_STEP
    if size:
        pulled = read(channel, address(transfer.op.cursor), address(transfer.remote), size)
        split.dealt += max(pulled, 0)
        return pulled
    if transfer.granted:
        split.awaited = not channel.link.recall()
        if split.awaited:
            return 0
        transfer.granted = 0  # the sender is asleep, or busy with something else
    pulled = read(channel, address(split.target), address(split.source), split.share)
    split.share -= max(pulled, 0)
    return pulled


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read(
    channel: Channel, target: pointer[Cursor], source: pointer[Cursor], size: uint64_t
) -> int64_t:
    if channel.transfer.method == wire.SPLIT:
        return pull(channel, target, source, size)
    layout.copy_between(target, source, size, True)
    return size


def on_share_pushed(channel: Channel, size: int64_t) -> cython.void:
    split = address(channel.transfer.split)
    split.awaited = False
    if size <= 0:
        channel.cannot_split = True  # one side may be allowed what the other is not
        return
    layout.skip(address(split.target), size)
    layout.skip(address(split.source), size)
    split.share -= size
    deal(channel)
