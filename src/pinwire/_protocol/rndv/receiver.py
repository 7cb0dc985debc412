"""The receiver's driver of rendezvous (rndv): it starts transfers, steps them and sends the FIN.

Payloads move in the order in which their receives were matched, with two exceptions. One that is
much smaller than a transfer under way overtakes it, unless their order matters. And over a remote
link the next CTS goes out early, so that the stream does not idle for a round trip.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.device.copiers import has_failed
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import cancel, match, wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    count_fallback,
    fail,
    free_data,
    send_control,
)
from cython.cimports.pinwire._protocol.op import (
    DEVICE_FAILED,
    MALFORMED,
    MISMATCH,
    NO_MEMORY,
    OK,
    PATH_REFUSED,
    SENDER_WITHDREW,
    Envelope,
    Op,
)
from cython.cimports.pinwire._protocol.rndv import select, stream, transfers, tuner
from cython.cimports.pinwire._protocol.rndv.method import (
    COPYING,
    LIGHT_WORK,
    STEP,
    Method,
    RndvTransfer,
    Step,
    methods,
    remaining,
)
from cython.cimports.pinwire._protocol.rndv.receiver import (
    MAX_PIPELINED,
    MAX_PIPELINED_BYTES,
    MAX_SEARCHED,
    MAX_TRANSFERS,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame, new_control, space_has
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT
from cython.cimports.pinwire._util.debug import check


def take_light_steps(channel: Channel) -> bint:
    """Does all the work that needs no long copy. True if a transfer has such a copy to do."""
    if channel.receiving.may_start:
        start_transfers(channel)
    return step_each(channel, LIGHT_WORK)


def take_copy_steps(channel: Channel) -> cython.void:
    copying = step_each(channel, COPYING)
    channel.has_work |= copying


def read_stream(channel: Channel, chunks: cython.int) -> cython.void:
    """Takes at most `chunks` DATA frames from the bulk lane."""
    control = cython.declare(ControlFrame)
    size: uint32_t = 0
    for _ in range(chunks):
        frame = channel.link.peek(BULK, address(size))
        if frame == NULL:
            return
        control.kind = control.attempt = 0
        if size > FRAME_ALIGNMENT or (size == FRAME_ALIGNMENT and channel.remote):
            memcpy(address(control), frame, sizeof(ControlFrame))
        barrier()
        part: uint64_t = size - FRAME_ALIGNMENT
        if stream.zcopy_left(channel):
            part = stream.zcopy_left(channel)
            control.offset += control.value - part
        transfer: pointer[RndvTransfer] = transfers.find(channel, control.attempt)
        if transfer != NULL and not transfer.streaming:
            transfer = NULL
        if control.kind != wire.DATA or (
            transfer != NULL
            and (control.offset != transfer.moved or part > transfer.stream_end - transfer.moved)
        ):
            fail(channel, MALFORMED, b"streamed data out of place")
            return
        # A window's rows are never restored, so no more of a withdrawn write may land in them.
        is_final: bint = transfer != NULL and space_has(
            transfer.envelope.space, wire.SERVED_BY_THREAD
        )
        if is_final and drop_if_withdrawn(channel, transfer):
            transfer = NULL
        taken = stream.take_data(channel, transfer, frame, size)
        if transfer != NULL and (taken or not part):
            advance(channel, transfer, taken)
        if taken > STEP // 4:
            return


def on_pushed(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    transfer = transfers.find(channel, control.attempt)
    if transfer != NULL:
        method = methods[transfer.method]
        follow(channel, transfer, cast(Method, method).on_control(channel, transfer, control))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_transfers(channel: Channel) -> cython.void:
    channel.receiving.may_start = False
    op = next_to_start(channel)
    while op != NULL and (not channel.pending_error or channel.error):
        start(channel, op)
        op = next_to_start(channel)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def next_to_start(channel: Channel) -> pointer[Op]:
    op = cast(pointer[Op], channel.receiving.matched.first)
    if op == NULL or channel.receiving.transfers == NULL:
        return op
    for _ in range(cast(cython.int, MAX_SEARCHED)):
        if op == NULL or may_join(channel, op):
            return op
        op = cast(pointer[Op], op.node.next)
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def may_join(channel: Channel, op: pointer[Op]) -> bint:
    """Whether a waiting receive may start while other transfers are under way."""
    envelope = op.recv.envelope
    count: cython.int = 0
    largest: uint64_t = 0
    total: uint64_t = 0
    all_committed: bint = True
    follows: bint = False
    could_pass: bint = False  # RDMA reads could land ahead of an earlier message's stream
    other = transfers.newest(channel)
    while other != NULL:
        # The channel has one copier for devices, and a salvaged message is not whole yet.
        if (op.on_device and other.op.on_device) or other.envelope == envelope:
            return False
        count += 1
        total += remaining(other)
        largest = max(largest, remaining(other))
        all_committed &= other.is_committed
        if must_follow(envelope, other.envelope):
            follows = True
            could_pass |= remaining(other) != 0 and envelope.flags & wire.HAS_SOURCE_MAP != 0
        other = other.next
    # Pipelining keeps the order, since the sender serves such messages in the order of their CTS.
    is_next: bint = op.node.prev == NULL and envelope.at_sender
    is_soon: bint = count < MAX_PIPELINED and total < MAX_PIPELINED_BYTES
    if is_next and is_soon and all_committed and not could_pass:
        return True
    if follows or count >= MAX_TRANSFERS or op.nbytes > largest // wire.OVERTAKING_RATIO:
        return False
    earlier = cast(pointer[Op], op.node.prev)
    while earlier != NULL and not must_follow(envelope, earlier.recv.envelope):
        earlier = cast(pointer[Op], earlier.node.prev)
    return earlier == NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def must_follow(later: pointer[Envelope], earlier: pointer[Envelope]) -> bint:
    return wire.keep_order(later.space, later.node.tag, earlier.space, earlier.node.tag)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start(channel: Channel, op: pointer[Op]) -> cython.void:
    transfer = transfers.create(channel, op)
    if transfer == NULL and op == address(channel.receiving.fetch):
        match.stop_fetch(channel)
        return
    if transfer == NULL:
        cancel.end_receive(channel, op, NO_MEMORY)
        return
    if transfer.next != NULL:
        transfer.next.began = 0  # it now shares the link and the core, so its time would mislead
    # An empty payload needs no method, unless a remote sender's frame has to confirm it.
    needs_frame: bint = channel.remote != 0 and transfer.envelope.at_sender
    if op.recv.refusal or (op.nbytes == 0 and not needs_frame):
        conclude(channel, transfer, op.recv.refusal)
    else:
        start_method(channel, transfer, select.choose(channel, transfer))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_method(
    channel: Channel, transfer: pointer[RndvTransfer], number: cython.int
) -> cython.void:
    transfer.method, transfer.op.path = number, cast(Method, methods[number]).path
    memset(transfer.scratch, 0, sizeof(transfer.scratch))
    follow(channel, transfer, cast(Method, methods[number]).start(channel, transfer))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def step_each(channel: Channel, work: cython.int) -> bint:
    """Steps each transfer that has that kind of work, once. True if any has a copy left to do.

    A step can end any transfer, and not only its own, so the search starts again after each.
    """
    channel.receiving.passes += 1
    copying: bint = False
    transfer = transfers.newest(channel)
    while transfer != NULL:
        method = methods[transfer.method]
        found = cast(Method, method).next_work(channel, transfer)
        if found != work or transfer.last_pass == channel.receiving.passes:
            copying |= found == COPYING
            transfer = transfer.next
            continue
        transfer.last_pass = channel.receiving.passes
        if not drop_if_withdrawn(channel, transfer):
            follow(channel, transfer, cast(Method, method).step(channel, transfer))
        transfer, copying = transfers.newest(channel), False
    return copying


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def follow(channel: Channel, transfer: pointer[RndvTransfer], step: Step) -> cython.void:
    """Acts on what a method has reported. The transfer may have ended when this returns."""
    if step.falls_back:
        stream_rest(channel, transfer, step.reason)
    elif step.size or (transfer.op.on_device and not transfer.streaming):
        advance(channel, transfer, step.size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_if_withdrawn(channel: Channel, transfer: pointer[RndvTransfer]) -> bint:
    """Drops a message that its sender has withdrawn, so that no more of it lands."""
    envelope = transfer.envelope
    if not envelope.at_sender or channel.link.is_rndv_open(envelope.slot, envelope.id):
        return False
    match.drop_message(channel, envelope, SENDER_WITHDREW)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stream_rest(
    channel: Channel, transfer: pointer[RndvTransfer], reason: cython.int
) -> cython.void:
    """Falls back to streaming. With a `reason`, it fails if a strict side chose the method."""
    if drop_if_withdrawn(channel, transfer):
        return
    flags = transfer.envelope.flags
    is_strict: bint = channel.settings.strict and channel.settings.cma != wire.CMA_AUTO
    is_strict |= flags & wire.STRICT != 0 and flags & wire.CMA_BITS != wire.CMA_AUTO
    if reason and is_strict:
        transfer.op.fallback = reason
        conclude(channel, transfer, PATH_REFUSED)
        return
    if reason:
        count_fallback(channel, reason, True)
    cast(Method, methods[transfer.method]).abort(channel, transfer)
    transfer.began, transfer.fallback = 0, reason
    if channel.receiving.matched.first != NULL:
        channel.receiving.may_start = channel.has_work = True
    start_method(channel, transfer, wire.STREAM)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def advance(channel: Channel, transfer: pointer[RndvTransfer], size: uint64_t) -> cython.void:
    check(size <= remaining(transfer), "no more lands than the payload has")
    transfer.moved += size
    if transfer.op.on_device and not check_devices(channel, transfer):
        return
    if remaining(transfer):
        is_near_end: bint = remaining(transfer) < MAX_PIPELINED_BYTES <= remaining(transfer) + size
        if is_near_end and transfer.is_committed:
            channel.receiving.may_start = channel.has_work = True
        if transfer.streaming and transfer.moved == transfer.stream_end:
            transfer.streaming, channel.has_work = False, True  # the method goes on from here
        return
    if transfer.began:
        key, elapsed = transfer.tuner_key, now() - transfer.began
        tuner.measure(address(channel.tuner), key, transfer.method, transfer.moved, elapsed)
    conclude(channel, transfer, OK)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def check_devices(channel: Channel, transfer: pointer[RndvTransfer]) -> bint:
    """Waits for the device copies once all have started. False if the transfer has ended."""
    op = transfer.op
    if remaining(transfer) and not has_failed(channel.inbound.failure):
        return True
    op.failure = channel.inbound.finish()
    error = cast(Method, methods[transfer.method]).confirm(channel, transfer)
    if error:
        match.drop_message(channel, transfer.envelope, error)
        return False
    if not has_failed(op.failure):
        return True
    if drop_if_withdrawn(channel, transfer):
        return False
    if space_has(op.space, wire.SERVED_BY_THREAD):  # no caller is there to try again
        conclude(channel, transfer, DEVICE_FAILED)
    else:
        cancel.end_receive(channel, op, DEVICE_FAILED)
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def conclude(channel: Channel, transfer: pointer[RndvTransfer], error: cython.int) -> cython.void:
    """Decides the outcome. If the sender withdrew first, the bytes may be torn and are dropped."""
    op, envelope = transfer.op, transfer.envelope
    if transfers.is_salvage(transfer):
        match.account(channel, envelope)
        return
    # A remote sender waits for a FIN only after a refusal, or in a SERVED_BY_THREAD space.
    awaits_fin: bint = (
        not channel.remote or error or space_has(envelope.space, wire.SERVED_BY_THREAD)
    )
    if envelope.at_sender and awaits_fin:
        outcome: link.RndvOutcome = link.TAKEN
        if error == DEVICE_FAILED:
            outcome = link.REFUSED_DEVICE
        elif error:
            outcome = link.REFUSED_MISMATCH if error == MISMATCH else link.REFUSED_PATH
        if channel.link.resolve(False, envelope.slot, envelope.id, outcome) != outcome:
            match.drop_message(channel, envelope, SENDER_WITHDREW)
            return
        if outcome == link.TAKEN and envelope.viewed:
            imported.confirm(address(channel.receiving.imports), envelope.bundle)
        if envelope.flags & wire.LENT:
            free_data(envelope)  # so the sender can reuse its shared memory after the FIN
        fin = new_control(wire.FIN, envelope.slot, envelope.id, 0)
        fin.fallback, fin.outcome, fin.value = op.fallback, outcome, op.path
        send_control(channel, address(fin))
    transfers.stop(channel, transfer)
    match.complete(channel, op, error)
