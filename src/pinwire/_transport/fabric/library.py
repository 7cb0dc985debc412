"""Loads libfabric, and asks it what its providers offer."""

import os
import re
import socket
import threading

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_void, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._transport.fabric import ofi
from cython.cimports.pinwire._transport.fabric.library import (
    OLDEST,
    QUEUE_DEPTH,
    WITH_DMABUF,
    FabricCalls,
)
from cython.cimports.pinwire._transport.fabric.ofi import Signals, fi_info
from cython.cimports.pinwire._transport.fabric.workarounds import shared_signal
from cython.cimports.posix.dlfcn import RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

from pinwire._linux.fork import PerProcess
from pinwire._log import log
from pinwire._transport.fabric import private_copy
from pinwire.errors import UnavailableError

# These are set only while pinwire's copy of libfabric starts, unless the user has set them.
DEFAULTS = {
    "FI_MR_CACHE_MONITOR": "disabled",  # a monitor patches munmap, or competes for userfaultfd
    "FI_MR_CACHE_MAX_COUNT": "0",
    "FI_OFI_RXM_MSG_RX_SIZE": "128",  # the default over TCP, 4,096, takes 70 MB for each port
    "FI_PROVIDER_PATH": "/dev/null",  # a provider in a file of its own would serve both copies
    "IPATH_NO_BACKTRACE": "1",  # keeps PSM from installing signal handlers
}
# Before Linux 5.13 a child shares its parent's registered pages, and EFA aborts at a fork unless it
# may have them left out of the child.
_KERNEL = tuple([int(number) for number in re.findall(r"\d+", os.uname().release)[:2]])
if _KERNEL < (5, 13) and os.path.exists("/sys/module/efa"):
    DEFAULTS["FI_EFA_FORK_SAFE"] = "1"

calls = cython.declare(FabricCalls)
guard = cython.declare(Mutex)
loaded = cython.declare(uint32_t, 0)  # the library's version, or 0 before it is loaded
generation = cython.declare(uint32_t, 0)  # of the process that loaded it
loading = PerProcess(threading.RLock)


def load(has_adapter: bint) -> tuple:
    """Returns the library's version. On a host with a card, a forked child loads it anew."""
    global loaded, generation
    with loading.get():
        if not loaded or (has_adapter and generation != fork.generation):
            # Providers in files of their own link to the original, so then there can be no copy.
            is_private: bint = not os.environ.get("FI_PROVIDER_PATH")
            added = [name for name in DEFAULTS if is_private and not os.environ.get(name)]
            for name in added:
                os.putenv(name, DEFAULTS[name])
            try:
                loaded, generation = start(is_private), fork.generation
            finally:
                for name in added:
                    if name in os.environ:
                        os.putenv(name, os.environ[name])
                    else:
                        os.unsetenv(name)
            log.debug("loaded libfabric %d.%d", *divmod(loaded, 1 << 16))
    return divmod(loaded, 1 << 16)


def children_lose_registered_pages() -> bool:
    """Whether libibverbs may have been told to leave registered pages out of a forked child."""
    names = {"FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "IBV_FORK_SAFE"}
    return _KERNEL < (5, 13) and not names.isdisjoint([*os.environ, *DEFAULTS])


@cython.cfunc
@cython.exceptval(check=True)
def open_library(path: bytes) -> p_void:
    saved = cython.declare(Signals)
    name: p_const_char = path
    with cython.nogil:
        enter(address(saved))
        handle = dlopen(name, RTLD_NOW | RTLD_LOCAL)
        reason: p_char = dlerror() if handle == NULL else NULL
        text = cython.declare(cython.char[512])
        length: cython.int = 0
        while reason != NULL and reason[length] and length < 512:  # `leave` frees `reason`
            text[length] = reason[length]
            length += 1
        leave(address(saved))
    if handle == NULL:
        raise UnavailableError(f"libfabric cannot be loaded: {os.fsdecode(text[:length])}")
    return handle


def start(is_private: bint) -> int:
    saved = cython.declare(Signals)
    handle = open_library(b"libfabric.so.1")  # it reads no setting until it is first asked
    if is_private:
        libfabric = os.fsdecode(ofi.file_of(symbol(handle, b"fi_version")))
        in_rdmacm = dlsym(handle, b"rdma_create_id")
        librdmacm = None if in_rdmacm == NULL else os.fsdecode(ofi.file_of(in_rdmacm))
        with private_copy.paths(libfabric, librdmacm) as paths:
            for path in paths:
                handle = open_library(os.fsencode(path))
        shared_signal.install(symbol(handle, b"fi_version"))
    slots = cast(pointer[p_void], address(calls))
    for index, call in enumerate(b"version getinfo dupinfo freeinfo fabric strerror".split()):
        slots[cast(cython.int, index)] = symbol(handle, b"fi_" + call)
    version: uint32_t = calls.version()
    if version < OLDEST:
        raise UnavailableError(
            f"libfabric is version {version >> 16}.{version & 0xFFFF}, and 1.17 or later is needed"
        )
    found: pointer[fi_info] = NULL
    hints = new_hints(False, False)
    with cython.nogil:
        enter(address(saved))
        calls.getinfo(OLDEST, NULL, NULL, 0, hints, address(found))  # providers read the variables
        leave(address(saved))
    calls.freeinfo(found)
    calls.freeinfo(hints)
    return version


@cython.cfunc
@cython.exceptval(check=True)
def symbol(handle: p_void, name: bytes) -> p_void:
    found = dlsym(handle, name)
    if found == NULL:
        raise UnavailableError(f"libfabric has no {name.decode()}")
    return found


def enter(saved: pointer[Signals]) -> cython.void:
    """Precedes any call that may install a signal handler or take a global lock of libfabric."""
    lock(address(guard))
    ofi.save_signals(saved)


def leave(saved: pointer[Signals]) -> cython.void:
    ofi.restore_signals(saved)
    unlock(address(guard))


def error_of(call: str, code: cython.int) -> object:
    text = os.fsdecode(calls.strerror(abs(code)))
    if abs(code) == errno.ENOMEM:
        text += "; raise ulimit -l (Docker: --ulimit memlock=-1)"
    return UnavailableError(f"libfabric's {call} failed: {text}")


@cython.final
@cython.cclass
class Provider:
    """One configuration of a provider, as `fi_getinfo` returned it."""

    def __dealloc__(self) -> None:
        if self.info != NULL:
            calls.freeinfo(self.info)


def choices(host: str | None, devices: bint, connected: bint) -> list:
    """Lists the configurations, best first. With a `host`, only those that can listen there."""
    saved = cython.declare(Signals)
    found: pointer[fi_info] = NULL
    encoded: bytes = (host or "").encode()
    node: p_const_char = cast(p_const_char, encoded) if host else NULL
    flags: uint64_t = ofi.FI_SOURCE if host else 0
    hints = new_hints(devices, connected)
    version: uint32_t = min(loaded, cast(uint32_t, WITH_DMABUF))
    with cython.nogil:
        enter(address(saved))
        calls.getinfo(version, node, NULL, flags, hints, address(found))
        leave(address(saved))
    try:
        listed, info = [], found
        while info != NULL:
            # OPX answers although it does not keep messages in order.
            if info.domain_attr.mr_key_size <= 8 and info.tx_attr.msg_order & ofi.FI_ORDER_SAS:
                listed.append(new_choice(info))
            info = info.next
        return listed
    finally:
        calls.freeinfo(hints)
        calls.freeinfo(found)


def open_fabric(info: pointer[fi_info], fabric: pointer[pointer[ofi.fid_fabric]]) -> cython.int:
    return calls.fabric(info.fabric_attr, fabric, NULL)


def free_info(info: pointer[fi_info]) -> cython.void:
    calls.freeinfo(info)


@cython.cfunc
@cython.exceptval(check=True)
def new_hints(devices: bint, connected: bint) -> pointer[fi_info]:
    hints = calls.dupinfo(NULL)
    if hints == NULL:
        raise MemoryError("cannot allocate a question for libfabric")
    hints.caps = ofi.FI_MSG | ofi.FI_SEND | ofi.FI_RECV | ofi.FI_REMOTE_COMM
    hints.caps |= ofi.FI_RMA | ofi.FI_READ | ofi.FI_REMOTE_READ | (ofi.FI_HMEM if devices else 0)
    hints.caps |= ofi.FI_WRITE | ofi.FI_REMOTE_WRITE
    hints.mode = ofi.FI_CONTEXT | ofi.FI_CONTEXT2
    hints.ep_attr.type = ofi.FI_EP_RDM
    hints.tx_attr.msg_order = hints.rx_attr.msg_order = ofi.FI_ORDER_SAS
    wishes = hints.domain_attr
    wishes.threading, wishes.resource_mgmt = ofi.FI_THREAD_DOMAIN, ofi.FI_RM_ENABLED
    wishes.data_progress = ofi.FI_PROGRESS_MANUAL
    wishes.mr_mode = ofi.FI_MR_LOCAL | ofi.FI_MR_VIRT_ADDR | ofi.FI_MR_ALLOCATED
    wishes.mr_mode |= ofi.FI_MR_PROV_KEY | (ofi.FI_MR_HMEM if devices else 0)
    if connected:
        hints.ep_attr.type = ofi.FI_EP_MSG
        hints.mode |= ofi.FI_RX_CQ_DATA
        wishes.threading = ofi.FI_THREAD_SAFE  # any thread may read the shared event queue
    return hints


@cython.cfunc
def new_choice(info: pointer[fi_info]) -> Provider:
    choice: Provider = Provider.__new__(Provider)
    choice.info = calls.dupinfo(info)
    if choice.info == NULL:
        raise MemoryError("cannot allocate a description of a libfabric provider")
    choice.name = os.fsdecode(info.fabric_attr.prov_name).lower()
    choice.protocol = info.ep_attr.protocol, info.ep_attr.protocol_version
    choice.by_ip = info.addr_format in (ofi.FI_SOCKADDR, ofi.FI_SOCKADDR_IN, ofi.FI_SOCKADDR_IN6)
    choice.card, choice.host = "", ""
    if info.domain_attr.name != NULL:
        choice.card = os.fsdecode(info.domain_attr.name)
    if choice.by_ip and info.src_addr != NULL:
        choice.host = host_of(cast(p_char, info.src_addr)[: info.src_addrlen])
    choice.is_connected = info.ep_attr.type == ofi.FI_EP_MSG
    if choice.is_connected or choice.name == "efa":  # these pin memory for each place in a queue
        sending, receiving = choice.info.tx_attr, choice.info.rx_attr
        sending.size = min(sending.size, cast(cython.size_t, QUEUE_DEPTH))
        receiving.size = min(receiving.size, cast(cython.size_t, QUEUE_DEPTH))
    choice.takes_devices = info.caps & ofi.FI_HMEM != 0
    choice.takes_dmabuf = choice.takes_devices and loaded >= WITH_DMABUF
    return choice


@cython.cfunc
def host_of(sockaddr: bytes) -> str:
    if len(sockaddr) == 16:
        return socket.inet_ntop(socket.AF_INET, sockaddr[4:8])
    host = socket.inet_ntop(socket.AF_INET6, sockaddr[8:24])
    return "" if host.startswith("fe80:") else host  # its scope would mean nothing to the peer


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    guard.state = guard.waiters = 0


pthread_atfork(before_fork, in_parent, in_child)
