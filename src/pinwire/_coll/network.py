"""Runs the schedules between hosts, on ordinary connections and without the GIL."""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.pinwire._coll import kernels
from cython.cimports.pinwire._coll.call import (
    DONE,
    FAULTED,
    MALFORMED,
    MOVED,
    NO_MEMORY,
    RANK_CLOSED,
    RANK_LOST,
    Part,
)
from cython.cimports.pinwire._coll.communicator import (
    POLL_INTERVAL,
    Communicator,
    Schedule,
    ScheduleRow,
)
from cython.cimports.pinwire._coll.network import (
    IN_FLIGHT,
    MAX_CARRIED,
    MESSAGES,
    SEGMENT_SIZE,
    Comparison,
    HostMessage,
)
from cython.cimports.pinwire._linux.atomics import load
from cython.cimports.pinwire._linux.syscalls import futex_wait, now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol import op as protocol
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.channel import Channel, free_envelope
from cython.cimports.pinwire._protocol.op import Envelope, Op, header_of, is_finished
from cython.cimports.pinwire._protocol.progress import wait
from cython.cimports.pinwire._util.buffer import extend


def exchange(
    comm: Communicator, rank: cython.int, sent: pointer[Part], received: pointer[Part]
) -> cython.int:
    """Sends one part to a rank while receiving another. Either may be NULL or empty."""
    messages = cython.declare(HostMessage[2])
    clear(messages, 2)
    if received != NULL:
        messages[0].pieces, messages[0].nbytes = received.pieces, received.nbytes
    if sent != NULL:
        messages[1].pieces, messages[1].nbytes = sent.pieces, sent.nbytes
    return run_pair(comm, rank, messages)


def compare(
    comm: Communicator, check: pointer[Comparison], type: cython.int, size: uint64_t
) -> cython.int:
    """Merges the checks of all hosts by recursive doubling, and reduces `size` carried bytes."""
    other = cython.declare(Comparison)
    messages = cython.declare(HostMessage[2])
    for step in comm.doubling.steps[: comm.doubling.count]:
        clear(messages, 2)
        if step.receive_to:
            set_flat(address(messages[0]), cast(p_char, address(other)), sizeof(Comparison))
            messages[0].may_be_shorter = True
        if step.send_to:
            set_flat(
                address(messages[1]), cast(p_char, check), sizeof(Comparison) - MAX_CARRIED + size
            )
        ending = run_pair(comm, leader_of(comm, step.host), messages)
        if ending:
            return ending
        if not step.receive_to:
            continue
        check.differs |= other.differs != 0 or other.hash != check.hash
        check.balance = other.balance + (check.balance if step.reduces else 0)
        if check.differs or not size:
            continue
        if messages[0].nbytes != sizeof(Comparison) - MAX_CARRIED + size:
            return MALFORMED
        if step.reduces:
            combine(comm, type, step.host, check.carried, other.carried, size)
        else:
            memcpy(check.carried, other.carried, size)
    return DONE


def allreduce(comm: Communicator, type: cython.int, data: p_char, size: uint64_t) -> cython.int:
    """Reduces in place by recursive halving."""
    block: uint64_t = (size + 64 * comm.corners - 1) // (64 * comm.corners) * 64
    comm.arrivals.size = 0
    arrivals = extend(address(comm.arrivals), min(size, IN_FLIGHT * SEGMENT_SIZE))
    ending = NO_MEMORY if arrivals == NULL else DONE
    for number in range(comm.halving.count):
        ending = ending or run_step(comm, comm.halving.steps + number, type, data, size, block)
    return ending


def broadcast(comm: Communicator, root: cython.int, part: pointer[Part]) -> cython.int:
    schedule: Schedule = comm.broadcasts[comm.host_of[root]]
    ending: cython.int = DONE
    for step in schedule.steps[: schedule.count]:
        ending = ending or exchange(
            comm,
            leader_of(comm, step.host),
            part if step.send_to else NULL,
            part if step.receive_to else NULL,
        )
    return ending


def allgather(comm: Communicator, parts: pointer[Part]) -> cython.int:
    """`parts` has one for each rank, of which this host's are filled."""
    sent = cython.declare(Part)
    received = cython.declare(Part)
    for step in comm.gathering.steps[: comm.gathering.count]:
        comm.pieces.size = 0
        if not (
            join(comm, parts, step.send_from, step.send_to, address(sent))
            and join(comm, parts, step.receive_from, step.receive_to, address(received))
        ):
            return NO_MEMORY
        sent.pieces = cast(pointer[Piece], comm.pieces.data)  # the second list may have moved it
        ending = exchange(comm, leader_of(comm, step.host), address(sent), address(received))
        if ending:
            return ending
    return DONE


def join(
    comm: Communicator,
    parts: pointer[Part],
    first: cython.int,
    last: cython.int,
    joined: pointer[Part],
) -> bint:
    """Makes one part of those of a range of hosts, at the end of `comm.pieces`."""
    joined.count = joined.nbytes = 0
    for position in range(comm.host_starts[first], comm.host_starts[last]):
        part: pointer[Part] = parts + comm.by_host[position]
        room = extend(address(comm.pieces), part.count * sizeof(Piece))
        if room == NULL:
            return False
        if part.count:
            memcpy(room, part.pieces, part.count * sizeof(Piece))
        joined.count += part.count
        joined.nbytes += part.nbytes
    end = cast(pointer[Piece], extend(address(comm.pieces), 0))
    joined.pieces = NULL if end == NULL else end - joined.count
    return end != NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run_step(
    comm: Communicator,
    step: pointer[ScheduleRow],
    type: cython.int,
    data: p_char,
    size: uint64_t,
    block: uint64_t,
) -> cython.int:
    """Runs one step over contiguous blocks, with several segments in flight each way."""
    sent: uint64_t = min(step.send_from * block, size)
    sent_end: uint64_t = min(step.send_to * block, size)
    received: uint64_t = min(step.receive_from * block, size)
    received_end: uint64_t = min(step.receive_to * block, size)
    segment: uint64_t = SEGMENT_SIZE
    count: uint64_t = (max(sent_end - sent, received_end - received) + segment - 1) // segment
    rank = leader_of(comm, step.host)
    ending = connect(comm, rank) if count else DONE
    if ending or not count:
        return ending
    messages = cython.declare(HostMessage[MESSAGES])
    clear(messages, MESSAGES)
    wait.begin_driving(cast(Channel, comm.channels[rank]))
    for turn in range(count + IN_FLIGHT):
        pair: pointer[HostMessage] = messages + 2 * (turn % IN_FLIGHT)
        if turn >= IN_FLIGHT:
            ending = finish_pair(comm, rank, pair)
            if ending:
                break
            if step.reduces and pair.nbytes:
                own = data + received + (turn - IN_FLIGHT) * segment
                combine(comm, type, step.host, own, pair.piece.base, pair.nbytes)
        if turn < count:
            start: uint64_t = min(received + turn * segment, received_end)
            arrival = comm.arrivals.data + turn % IN_FLIGHT * segment
            set_flat(
                pair, arrival if step.reduces else data + start, min(received_end - start, segment)
            )
            start = min(sent + turn * segment, sent_end)
            set_flat(pair + 1, data + start, min(sent_end - start, segment))
            post_pair(comm, rank, pair)
    return end_driving(comm, rank, messages, MESSAGES, ending)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def combine(
    comm: Communicator,
    type: cython.int,
    host: cython.int,
    own: p_char,
    other: p_char,
    size: uint64_t,
) -> cython.void:
    """The lower host's operand comes first on both hosts, so that both get the same bits."""
    sources = cython.declare(p_char[2])
    sources[host < comm.host], sources[host > comm.host] = own, other
    kernels.reduce(type, comm.call.op, own, sources, 2, size, 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run_pair(comm: Communicator, rank: cython.int, pair: pointer[HostMessage]) -> cython.int:
    if not (pair[0].nbytes or pair[1].nbytes):
        return DONE
    ending = connect(comm, rank)
    if ending:
        return ending
    wait.begin_driving(cast(Channel, comm.channels[rank]))
    post_pair(comm, rank, pair)
    return end_driving(comm, rank, pair, 2, finish_pair(comm, rank, pair))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def connect(comm: Communicator, rank: cython.int) -> cython.int:
    """Waits until the connection, which was asked for when the call was posted, has been made."""
    comm.release_gil()
    while True:
        ticket = load(address(comm.events))
        if comm.channels[rank] != NULL:
            return DONE
        ending = comm.poll()
        if ending:
            return ending
        futex_wait(address(comm.events), ticket, POLL_INTERVAL)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def post_pair(comm: Communicator, rank: cython.int, pair: pointer[HostMessage]) -> cython.void:
    """Posts a receive and then a send, leaving out an empty one."""
    for side in range(2):
        message: pointer[HostMessage] = pair + side
        op = address(message.op)
        if not message.nbytes:
            continue
        free_envelope(op.recv.envelope)
        op.recv.envelope = NULL
        protocol.reset(op, wire.USER)
        op.storages, message.header = comm.call.storages, comm.number
        if side == 0:
            op.recv.place, op.recv.context = place, message
            post.post_receive(cast(Channel, comm.channels[rank]), op, NULL, True)
            continue
        op.send.header, op.send.header_size = cast(p_char, address(message.header)), 8
        op.nbytes = message.nbytes
        layout.start(address(op.cursor), message.pieces)
        comm.counters.messages += 1
        comm.counters.bytes_sent += message.nbytes
        post.post_send(cast(Channel, comm.channels[rank]), op, True)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    message = cast(pointer[HostMessage], op.recv.context)
    if protocol.arrays_size(envelope) != 8 or envelope.viewed:
        return protocol.MALFORMED
    if (
        message.may_be_shorter
        and sizeof(Comparison) - MAX_CARRIED <= envelope.nbytes < message.nbytes
    ):
        message.nbytes = envelope.nbytes
    if envelope.nbytes != message.nbytes or memcmp(header_of(envelope), address(message.header), 8):
        return protocol.MALFORMED
    layout.start(address(op.cursor), message.pieces)
    return protocol.OK


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def finish_pair(comm: Communicator, rank: cython.int, pair: pointer[HostMessage]) -> cython.int:
    for side in range(2):
        op = address(pair[side].op)
        while not is_finished(op):
            ending = comm.poll()
            if ending:
                return ending
            end: int64_t = min(comm.deadline, now() + POLL_INTERVAL // 2)
            wait.drive(cast(Channel, comm.channels[rank]), op, end)
        if op.error:
            return explain(comm, rank, op.error)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def explain(comm: Communicator, rank: cython.int, error: cython.int) -> cython.int:
    """Finds the cause of a failed message. Its peer may have left because of some other rank."""
    if error == protocol.MOVED:
        return MOVED
    if error != protocol.PEER_CLOSED and error != protocol.PEER_LOST:
        return MALFORMED if error == protocol.MALFORMED else NO_MEMORY
    # In that case it has sent its fault on another connection, which may take a moment longer.
    is_closed: bint = error == protocol.PEER_CLOSED
    end = now() + (20 if is_closed else 2) * cast(int64_t, POLL_INTERVAL)
    while now() < end:
        ticket = load(address(comm.events))
        ending = comm.poll()
        if ending:
            return ending
        futex_wait(address(comm.events), ticket, POLL_INTERVAL)
    comm.blame(RANK_CLOSED if is_closed else RANK_LOST, rank, comm.number)
    return FAULTED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def end_driving(
    comm: Communicator,
    rank: cython.int,
    messages: pointer[HostMessage],
    count: cython.int,
    ending: cython.int,
) -> cython.int:
    """Withdraws what has not finished, and returns `ending`."""
    channel: p_void = comm.channels[rank]
    for number in range(count):
        op = address(messages[number].op)
        if not is_finished(op):
            post.withdraw(cast(Channel, channel), op)
    wait.end_driving(cast(Channel, channel))
    for number in range(count):
        free_envelope(messages[number].op.recv.envelope)
        free_envelope(messages[number].op.recv.spare)
    return ending


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def clear(messages: pointer[HostMessage], count: cython.int) -> cython.void:
    memset(messages, 0, count * sizeof(HostMessage))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def set_flat(message: pointer[HostMessage], data: p_char, size: uint64_t) -> cython.void:
    layout.set_flat(address(message.piece), data, size)
    message.pieces, message.nbytes = address(message.piece), size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def leader_of(comm: Communicator, host: cython.int) -> cython.int:
    return comm.by_host[comm.host_starts[host]]
