"""Cross-memory attach: one copy, by the kernel, between this process and its peer."""

import cython
from cython import NULL, address, cast, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import fence, load, replace, store
from cython.cimports.pinwire._linux.liveness import LivenessPage, has_ended
from cython.cimports.pinwire._linux.process import is_halted, proc_is_ours
from cython.cimports.pinwire._linux.syscalls import now, process_vm_readv, process_vm_writev
from cython.cimports.pinwire._transport.link import MAX_GRANTED_RUNS
from cython.cimports.pinwire._transport.shm.cma import GRANTED, IDLE, PHASE, WRITING, CmaPeer
from cython.cimports.pinwire._transport.shm.segment import Grant
from cython.cimports.pinwire._util.fault import fires
from cython.cimports.posix.uio import iovec
from cython.cimports.posix.unistd import usleep

# One write takes about a millisecond. A peer that claims to be in it for this long is lying.
MAX_WRITE_NS = cython.declare(int64_t, 10_000_000_000)


def read_verified(
    pid: cython.int, life: pointer[LivenessPage], target: p_void, source: uint64_t, size: uint64_t
) -> cython.int:
    """Reads from the owner of `life`, and returns 0 or an errno.

    The same call reads the owner's nonce, since in another PID namespace `pid` is not the owner's.
    """
    nonce: uint64_t = 0
    here = cython.declare(iovec[2])
    there = cython.declare(iovec[2])
    here[0], there[0] = iovec(address(nonce), 8), iovec(cast(p_void, life.nonce_at), 8)
    here[1], there[1] = iovec(target, size), iovec(cast(p_void, source), size)
    copied: int64_t = process_vm_readv(pid, here, 2, there, 2, 0)
    if copied < 0:
        return errno.errno
    if nonce != life.nonce:
        return errno.ESRCH
    return 0 if cast(uint64_t, copied) == size + 8 else errno.EFAULT


def pull(
    peer: pointer[CmaPeer],
    local: pointer[iovec],
    local_count: uint64_t,
    remote: pointer[iovec],
    remote_count: uint64_t,
) -> int64_t:
    error = obstacle(peer)
    if error:
        return -error
    size = process_vm_readv(peer.pid, local, local_count, remote, remote_count, 0)
    if size <= 0:
        return -errno.errno if size else -errno.EIO
    # If the peer is alive now, its pid cannot have passed to another process during the call.
    return -errno.ESRCH if has_ended(peer.life) else size


def grant(
    peer: pointer[CmaPeer],
    own: pointer[Grant],
    attempt: uint32_t,
    runs: pointer[iovec],
    count: uint64_t,
) -> cython.int:
    if peer.pid == 0 or not proc_is_ours():
        return -errno.ESRCH  # `revoke` could not tell a stopped peer from a busy one
    if peer.probed and peer.obstacle:
        return -peer.obstacle
    if load(address(own.state)) & PHASE == WRITING:
        return -errno.EBUSY  # a stopped peer would resume an old write into the new runs
    memcpy(own.runs, runs, count * sizeof(iovec))
    store(address(own.count), count)
    store(address(own.state), attempt << 2 | GRANTED)
    return 0


def recall(own: pointer[Grant]) -> cython.bint:
    state = load(address(own.state))
    return state & PHASE == GRANTED and replace(address(own.state), state, IDLE) == state


def revoke(peer: pointer[CmaPeer], own: pointer[Grant]) -> cython.void:
    """Ends the grant, and returns once the peer can no longer write.

    The peer passes our shared list of runs to the kernel, so clearing the list makes any later call
    write nothing. A call that has begun ends before its thread can stop or sleep, so we wait until
    the peer finishes or halts.
    """
    if recall(own) or load(address(own.state)) & PHASE != WRITING:
        return
    memset(own.runs, 0, sizeof(own.runs))
    fence()
    deadline = now() + MAX_WRITE_NS
    while load(address(own.state)) & PHASE == WRITING and now() < deadline:
        if is_halted(peer.pid):
            return
        usleep(50)


def push(
    peer: pointer[CmaPeer],
    theirs: pointer[Grant],
    attempt: uint32_t,
    local: pointer[iovec],
    count: uint64_t,
) -> int64_t:
    error = obstacle(peer)
    if error:
        return -error
    granted: uint32_t = attempt << 2 | GRANTED
    if replace(address(theirs.state), granted, attempt << 2 | WRITING) != granted:
        return 0
    remote_count: uint32_t = min(load(address(theirs.count)), cast(uint32_t, MAX_GRANTED_RUNS))
    size: int64_t = process_vm_writev(peer.pid, local, count, theirs.runs, remote_count, 0)
    if size < 0:
        size = -errno.errno
    store(address(theirs.state), IDLE)
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def obstacle(peer: pointer[CmaPeer]) -> cython.int:
    """Returns the errno that rules out the next CMA call, or 0."""
    if peer.pid == 0 or peer.life == NULL or has_ended(peer.life):
        return errno.ESRCH
    if not peer.probed:
        peer.probed = True  # permission differs by peer and direction
        peer.obstacle = read_verified(peer.pid, peer.life, NULL, 0, 0)
    if peer.obstacle:
        return peer.obstacle
    return errno.EIO if fires(address(peer.errors)) else 0
