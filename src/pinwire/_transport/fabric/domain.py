"""Each connection has its own libfabric domain, so that a key is valid only for its peer.

A thread must hold the domain's mutex to use the domain or any object in it.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_int, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy, memset, strcmp
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._transport.fabric import cm, library, ofi
from cython.cimports.pinwire._transport.fabric.cm import getrandom
from cython.cimports.pinwire._transport.fabric.domain import MAX_NAME, Port
from cython.cimports.pinwire._transport.fabric.library import QUEUE_DEPTH, Provider
from cython.cimports.pinwire._transport.fabric.ofi import MrRequest, Signals, fid_mr
from cython.cimports.pinwire._transport.fabric.workarounds import leaked_sockets, shared_signal
from cython.cimports.pinwire._transport.mr_set import Registered
from cython.cimports.pinwire._util.buffer import free_buffer

from pinwire._transport.fabric import providers


@cython.final
@cython.cclass
class FabricDomain:
    def __init__(self, choice: Provider, like_hardware: bint = False) -> None:
        """`like_hardware` turns on the modes of registration that verbs and EFA demand."""
        self.choice, self.generation, self.users = choice, fork.generation, 1
        wishes = choice.info.domain_attr
        if like_hardware:
            wishes.mr_mode |= ofi.FI_MR_LOCAL | ofi.FI_MR_VIRT_ADDR
            wishes.mr_mode |= ofi.FI_MR_ALLOCATED | ofi.FI_MR_PROV_KEY
        self.needs_local = wishes.mr_mode & ofi.FI_MR_LOCAL != 0
        self.by_address = wishes.mr_mode & ofi.FI_MR_VIRT_ADDR != 0
        self.by_hardware = choice.name in providers.RDMA
        saved = cython.declare(Signals)
        with cython.nogil:
            library.enter(address(saved))
            if choice.is_connected:
                code = cm.join(choice.info, address(self.shared))
                self.fabric = NULL if code else self.shared.fabric
            else:
                code = library.open_fabric(choice.info, address(self.fabric))
            if code:
                self.fabric = NULL
            else:
                code = ofi.fi_domain(self.fabric, choice.info, address(self.domain), NULL)
            library.leave(address(saved))
        if code:
            self.domain = NULL
            raise library.error_of("fi_fabric" if self.fabric == NULL else "fi_domain", code)

    def close(self) -> None:
        """Closes the domain once its last region is deregistered. Close its ports first."""
        if not self.closed and self.generation == fork.generation:
            self.closed = True
            lock(address(self.mutex))
            self.drop_user()
            unlock(address(self.mutex))

    def __dealloc__(self) -> None:
        if not self.closed and self.generation == fork.generation and self.users:
            self.drop_user()

    def drop_user(self) -> cython.void:
        saved = cython.declare(Signals)
        self.users -= 1
        if self.users:
            return
        library.enter(address(saved))
        if self.domain != NULL:
            ofi.fi_close(address(self.domain.fid))
        if self.shared != NULL:
            cm.leave(self.shared)
        elif self.fabric != NULL:
            ofi.fi_close(address(self.fabric.fid))
        library.leave(address(saved))
        self.domain, self.fabric = NULL, NULL
        free_buffer(address(self.for_peer))
        leaked_sockets.close_all(address(self.suspects))

    def register(self, request: pointer[MrRequest], region: pointer[pointer[fid_mr]]) -> cython.int:
        """Returns 0 or a negative code. The key is random, unless the provider chooses it."""
        if self.closed:
            return -ofi.FI_EINVAL
        key: uint64_t = 0
        size = self.choice.info.domain_attr.mr_key_size
        if getrandom(address(key), sizeof(uint64_t), 0) != sizeof(uint64_t):
            return -ofi.FI_EIO
        request.attr.requested_key = key >> (65 - 8 * max(size, 1))
        code = ofi.fi_mr_regattr(self.domain, address(request.attr), request.flags, region)
        self.users += code == 0
        return code

    def deregister(self, region: pointer[fid_mr]) -> cython.void:
        entry = self.find_shown(ofi.fi_mr_key(region))
        if entry != NULL:
            self.for_peer.size -= sizeof(Registered)
            entry[0] = cast(pointer[Registered], self.for_peer.data + self.for_peer.size)[0]
        ofi.fi_close(address(region.fid))
        self.drop_user()

    def find_shown(self, key: uint64_t) -> pointer[Registered]:
        entries = cast(pointer[Registered], self.for_peer.data)
        for index in range(self.for_peer.size // sizeof(Registered)):
            if entries[index].key == key:
                return entries + index
        return NULL

    def open_port(self, port: pointer[Port], dials: bint, beside: pointer[Port]) -> cython.int:
        """Returns 0 or a negative code. A failure closes the port and sets its `failed_call`.

        The port uses the completion queue of `beside`, unless that is NULL.
        """
        saved = cython.declare(Signals)
        code: cython.int = 0
        port.dials, port.borrows_queue, port.connector.shared = dials, beside != NULL, self.shared
        library.enter(address(saved))
        port.failed_call = b"fi_cq_open"
        if beside == NULL:
            shared_signal.share(self.shared != NULL)
            code = self.open_queue(port)
            shared_signal.share(False)
        else:
            port.cq = beside.cq
        if not code and self.shared == NULL:
            code = self.open_endpoint(port)
        elif not code and dials:
            port.name_size = 1  # the peer needs no address, but an empty name means a closed port
        elif not code:
            port.failed_call, port.name_size = b"fi_listen", MAX_NAME
            info, size = self.choice.info, address(port.name_size)
            code = cm.listen(address(port.connector), info, port.name, size)
        library.leave(address(saved))
        if code:
            call, port.name_size = port.failed_call, 0
            self.close_port(port)
            port.failed_call = call
        return code

    def open_endpoint(self, port: pointer[Port]) -> cython.int:
        """Opens an FI_EP_RDM endpoint, with its address vector."""
        table = cython.declare(ofi.fi_av_attr)
        memset(address(table), 0, sizeof(table))
        table.type, table.count = ofi.FI_AV_TABLE, 1
        port.failed_call = b"fi_av_open"
        code = ofi.fi_av_open(self.domain, address(table), address(port.av), NULL)
        if code:
            port.av = NULL
        if not code:
            port.failed_call = b"fi_endpoint"
            code = ofi.fi_endpoint(self.domain, self.choice.info, address(port.ep), NULL)
            if code:
                port.ep = NULL
        if not code:
            port.failed_call, port.name_size = b"fi_enable", MAX_NAME
            code = (
                ofi.fi_ep_bind(port.ep, address(port.av.fid), 0)
                or ofi.fi_ep_bind(port.ep, address(port.cq.fid), ofi.FI_TRANSMIT | ofi.FI_RECV)
                or ofi.fi_enable(port.ep)
                or ofi.fi_getname(address(port.ep.fid), port.name, address(port.name_size))
            )
        return code

    def introduce(self, port: pointer[Port], name: p_const_char, size: cython.size_t) -> cython.int:
        """Makes `name` the port's peer. Returns 0 or a negative code."""
        padded = cython.declare(uint64_t[32])  # the provider may read more than `size` bytes
        if not 0 < size <= MAX_NAME:
            return -ofi.FI_EINVAL
        memset(padded, 0, sizeof(padded))
        memcpy(padded, name, size)
        if self.shared == NULL:
            count = ofi.fi_av_insert(port.av, padded, 1, address(port.peer), 0, NULL)
            return 0 if count == 1 else -ofi.FI_EINVAL
        if not port.dials:
            return 0
        connector, info, ep = address(port.connector), self.choice.info, address(port.ep)
        return cm.dial(connector, self.domain, info, port.cq, ep, cast(p_char, padded), size)

    def connect(self, port: pointer[Port]) -> cython.int:
        """Returns 0 once operations may be posted, -FI_EAGAIN until then, or another code."""
        if self.shared == NULL or port.is_connected:
            return 0
        code = cm.advance(address(port.connector), self.domain, port.cq, address(port.ep))
        port.is_connected = code == 0
        return code

    def open_queue(self, port: pointer[Port]) -> cython.int:
        wishes = cython.declare(ofi.fi_cq_attr)
        memset(address(wishes), 0, sizeof(wishes))
        # Two ports may share the queue, and verbs reserves a place for each possible receive.
        wishes.size = 4 * QUEUE_DEPTH
        wishes.format, wishes.wait_obj = ofi.FI_CQ_FORMAT_DATA, ofi.FI_WAIT_FD
        # EFA's `fi_trywait` never clears the descriptor, so a wait on it would spin.
        is_efa: bint = strcmp(self.choice.info.fabric_attr.prov_name, b"efa") == 0
        if not (is_efa or ofi.fi_cq_open(self.domain, address(wishes), address(port.cq), NULL)):
            if not ofi.fi_control(address(port.cq.fid), ofi.FI_GETWAIT, address(port.descriptor)):
                port.has_descriptor = True
                return 0
            ofi.fi_close(address(port.cq.fid))
        wishes.wait_obj = ofi.FI_WAIT_NONE
        code = ofi.fi_cq_open(self.domain, address(wishes), address(port.cq), NULL)
        if code:
            port.cq = NULL
        return code

    def close_port(self, port: pointer[Port]) -> cython.void:
        """Drops what either side has posted, so that the provider stops using that memory."""
        saved = cython.declare(Signals)
        if port.cq == NULL:
            return
        if port.name_size and self.choice.by_ip and not (port.is_connected or self.by_hardware):
            leaked_sockets.find(address(self.suspects), port.name, port.name_size)
        library.enter(address(saved))
        if self.shared != NULL:
            cm.close(address(port.connector), port.ep)
        elif port.ep != NULL:
            ofi.fi_close(address(port.ep.fid))
        if not port.borrows_queue:
            ofi.fi_close(address(port.cq.fid))
        if port.av != NULL:
            ofi.fi_close(address(port.av.fid))
        library.leave(address(saved))
        memset(port, 0, sizeof(Port))

    def may_sleep(self, port: pointer[Port]) -> bint:
        """Returns False if the caller must make progress before it blocks on the port."""
        if not port.has_descriptor:
            return True
        queue = address(port.cq.fid)
        return ofi.fi_trywait(self.fabric, address(queue), 1) == 0


def complete(
    port: pointer[Port], entries: pointer[ofi.fi_cq_data_entry], most: cython.int, error: p_int
) -> cython.int:
    """Drives the provider, and returns the number of completions.

    A failed operation is returned alone, with its errno in `error`.
    """
    failure = cython.declare(ofi.CqError)
    error[0] = 0
    count = ofi.fi_cq_read(port.cq, entries, most)
    if count >= 0 or count == -ofi.FI_EAGAIN or count == -ofi.FI_EINTR:
        return max(count, 0)
    memset(address(failure), 0, sizeof(failure))
    if count == -ofi.FI_EAVAIL and ofi.fi_cq_readerr(port.cq, address(failure.entry), 0) != 1:
        return 0
    error[0] = abs(failure.entry.err) or cast(cython.int, ofi.FI_EIO)
    entries.op_context, entries.len, entries.flags = failure.entry.op_context, 0, 0
    return 1
