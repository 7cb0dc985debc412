"""Connection management for FI_EP_MSG endpoints, which pinwire uses on verbs.

Such an endpoint is one queue pair and nothing more. `ofi_rxm` would connect it for us, but pins
35 MiB for each endpoint, hides the failure of a queue pair, and can crash as it closes.

An event queue takes several descriptors, so the connections share one. Whichever thread reads an
event notes it in the `Connector` that it is for. `guard` covers the connectors and the queues.
"""

import cython
from cython import NULL, address, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcmp, memcpy, memset, strcmp, strdup
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._transport.fabric import library, ofi
from cython.cimports.pinwire._transport.fabric.cm import Connector, SharedFabric, getrandom
from cython.cimports.pinwire._transport.fabric.ofi import fi_info, fid_cq, fid_domain, fid_ep

guard = cython.declare(Mutex)
fabrics = cython.declare(pointer[SharedFabric], NULL)  # under the guard of `library`


def join(info: pointer[fi_info], shared: pointer[pointer[SharedFabric]]) -> cython.int:
    """Finds or opens the fabric. Returns 0 or a negative code. Call it after `library.enter`."""
    global fabrics
    found = fabrics
    while found != NULL and strcmp(found.name, info.fabric_attr.name):
        found = found.next
    if found == NULL:  # there is one for each of the host's RDMA networks, so none is ever freed
        found = cast(pointer[SharedFabric], calloc(1, sizeof(SharedFabric)))
        name = strdup(info.fabric_attr.name)
        if found == NULL or name == NULL:
            free(found)
            free(name)
            return -errno.ENOMEM
        found.name, found.next, fabrics = name, fabrics, found
    if not found.users:
        wishes = cython.declare(ofi.fi_eq_attr)
        memset(address(wishes), 0, sizeof(wishes))
        wishes.wait_obj = ofi.FI_WAIT_NONE
        code = library.open_fabric(info, address(found.fabric))
        if code:
            return code
        code = ofi.fi_eq_open(found.fabric, address(wishes), address(found.eq), NULL)
        if code:
            ofi.fi_close(address(found.fabric.fid))
            return code
    found.users += 1
    shared[0] = found
    return 0


def leave(shared: pointer[SharedFabric]) -> cython.void:
    """Undoes `join`. Call it after `library.enter`."""
    shared.users -= 1
    if not shared.users:
        ofi.fi_close(address(shared.eq.fid))
        ofi.fi_close(address(shared.fabric.fid))


def listen(
    connector: pointer[Connector],
    info: pointer[fi_info],
    name: p_char,
    size: pointer[cython.size_t],
) -> cython.int:
    """Writes the name for the peer to dial: a secret, and then an address."""
    secret, shared = address(connector.secret), connector.shared
    if getrandom(secret, sizeof(uint64_t), 0) != sizeof(uint64_t):
        return -ofi.FI_EIO
    memcpy(name, secret, sizeof(uint64_t))
    size[0] -= sizeof(uint64_t)
    code = ofi.fi_passive_ep(shared.fabric, info, address(connector.listener), connector)
    if code:
        connector.listener = NULL
        return code
    code = (
        ofi.fi_pep_bind(connector.listener, address(shared.eq.fid), 0)
        or ofi.fi_listen(connector.listener)
        or ofi.fi_getname(address(connector.listener.fid), name + sizeof(uint64_t), size)
    )
    size[0] += sizeof(uint64_t)
    return code


def dial(
    connector: pointer[Connector],
    domain: pointer[fid_domain],
    info: pointer[fi_info],
    cq: pointer[fid_cq],
    ep: pointer[pointer[fid_ep]],
    name: p_char,
    size: cython.size_t,
) -> cython.int:
    """Starts to connect to the name that the peer's `listen` wrote."""
    if size <= sizeof(uint64_t):
        return -ofi.FI_EINVAL
    peer: p_char = name + sizeof(uint64_t)
    # libfabric 1.17 resolves the address as it makes the endpoint.
    info.dest_addr, info.dest_addrlen = peer, size - sizeof(uint64_t)
    code = open_endpoint(connector, domain, info, cq, ep)
    info.dest_addr, info.dest_addrlen = NULL, 0
    return code or ofi.fi_connect(ep[0], peer, name, sizeof(uint64_t))


def advance(
    connector: pointer[Connector],
    domain: pointer[fid_domain],
    cq: pointer[fid_cq],
    ep: pointer[pointer[fid_ep]],
) -> cython.int:
    """Returns 0 once connected, -FI_EAGAIN until then, or another negative code on failure.

    The call that makes the endpoint does not accept yet, so that receives can be posted first.
    """
    lock(address(guard))
    while read_event(connector.shared):
        pass
    if connector.must_accept:
        connector.must_accept = False
        connector.error = connector.error or -ofi.fi_accept(ep[0], NULL, 0)
    elif connector.request != NULL and not connector.error:
        connector.error = -open_endpoint(connector, domain, connector.request, cq, ep)
        connector.must_accept = not connector.error
        if ep[0] != NULL:  # the endpoint has taken over the request
            library.free_info(connector.request)
            connector.request = NULL
        stop_listening(connector)
    code = -connector.error or (0 if connector.is_established else -ofi.FI_EAGAIN)
    unlock(address(guard))
    return code


def close(connector: pointer[Connector], ep: pointer[fid_ep]) -> cython.void:
    """Closes the endpoint, if there is one. No event for the connector is read afterwards."""
    lock(address(guard))
    stop_listening(connector)
    if ep != NULL:
        ofi.fi_close(address(ep.fid))
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_endpoint(
    connector: pointer[Connector],
    domain: pointer[fid_domain],
    info: pointer[fi_info],
    cq: pointer[fid_cq],
    ep: pointer[pointer[fid_ep]],
) -> cython.int:
    code = ofi.fi_endpoint(domain, info, ep, connector)
    if code:
        ep[0] = NULL
        return code
    return (
        ofi.fi_ep_bind(ep[0], address(connector.shared.eq.fid), 0)
        or ofi.fi_ep_bind(ep[0], address(cq.fid), ofi.FI_TRANSMIT | ofi.FI_RECV)
        or ofi.fi_enable(ep[0])
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stop_listening(connector: pointer[Connector]) -> cython.void:
    if connector.request != NULL:
        reject(connector, connector.request)
    if connector.listener != NULL:
        ofi.fi_close(address(connector.listener.fid))
    connector.request, connector.listener = NULL, NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reject(connector: pointer[Connector], request: pointer[fi_info]) -> cython.void:
    ofi.fi_reject(connector.listener, request.handle, NULL, 0)
    library.free_info(request)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_event(shared: pointer[SharedFabric]) -> cython.bint:
    """Returns False if there is none."""
    event = cython.declare(ofi.CmEvent)
    failure = cython.declare(ofi.EqError)
    kind: uint32_t = 0
    connector: pointer[Connector]
    size = ofi.fi_eq_read(shared.eq, address(kind), address(event), sizeof(event), 0)
    if size == -ofi.FI_EAVAIL:
        memset(address(failure), 0, sizeof(failure))
        if ofi.fi_eq_readerr(shared.eq, address(failure.entry), 0) <= 0:
            return False
        connector = cast(pointer[Connector], failure.entry.fid.context)
        connector.error = abs(failure.entry.err) or errno.EIO
        return True
    if size <= 0:
        return False
    connector = cast(pointer[Connector], event.fid.context)
    if kind == ofi.FI_CONNECTED:
        connector.is_established = True
    elif kind == ofi.FI_SHUTDOWN:
        connector.error = errno.ECONNRESET
    elif kind == ofi.FI_CONNREQ:
        is_whole: cython.bint = event.data + sizeof(uint64_t) <= cast(p_char, address(event)) + size
        is_peer: cython.bint = is_whole and not memcmp(event.data, address(connector.secret), 8)
        if is_peer and connector.request == NULL:
            connector.request = event.info
        else:
            reject(connector, event.info)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    """The parent's fabrics belong to its copy of libfabric, and a child never touches them."""
    global fabrics
    fabrics = NULL
    guard.state = guard.waiters = 0


pthread_atfork(NULL, NULL, in_child)
