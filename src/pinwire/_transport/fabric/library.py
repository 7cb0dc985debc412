"""Loads libfabric, and asks it what its providers offer."""

import os

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_void, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._transport.fabric import ofi
from cython.cimports.pinwire._transport.fabric.library import OLDEST, WITH_DMABUF, FabricCalls
from cython.cimports.pinwire._transport.fabric.ofi import Signals, fi_info
from cython.cimports.posix.dlfcn import RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

from pinwire._log import log
from pinwire.errors import UnavailableError

# These variables are set only while libfabric initialises, and only if the user has not set them.
DEFAULTS = {
    "FI_MR_CACHE_MONITOR": "disabled",  # a monitor patches munmap, or competes for userfaultfd
    "FI_MR_CACHE_MAX_COUNT": "0",
    "FI_EFA_FORK_SAFE": "1",  # on older kernels, EFA otherwise aborts the process at a fork
    "FI_OFI_RXM_MSG_RX_SIZE": "128",  # the default over TCP, 4,096, takes 70 MB for each port
    "IPATH_NO_BACKTRACE": "1",  # keeps PSM from installing signal handlers
}

calls = cython.declare(FabricCalls)
guard = cython.declare(Mutex)
loaded = cython.declare(uint32_t, 0)  # the library's version, or 0 before it is loaded


def load() -> tuple:
    """Returns the library's version."""
    global loaded
    if not loaded:
        added = [name for name in DEFAULTS if name not in os.environ]
        for name in added:
            os.putenv(name, DEFAULTS[name])
        try:
            loaded = start()
        finally:
            for name in added:
                if name not in os.environ:
                    os.unsetenv(name)
        log.debug("loaded libfabric %d.%d", *divmod(loaded, 1 << 16))
    return divmod(loaded, 1 << 16)


def start() -> int:
    saved = cython.declare(Signals)
    with cython.nogil:
        enter(address(saved))
        handle = dlopen(b"libfabric.so.1", RTLD_NOW | RTLD_LOCAL)
        reason: p_char = dlerror() if handle == NULL else NULL
        text = cython.declare(cython.char[512])
        length: cython.int = 0
        while reason != NULL and reason[length] and length < 512:  # `leave` frees `reason`
            text[length] = reason[length]
            length += 1
        leave(address(saved))
    if handle == NULL:
        raise UnavailableError(f"libfabric cannot be loaded: {os.fsdecode(text[:length])}")
    slots = cast(pointer[p_void], address(calls))
    for index, call in enumerate(b"version getinfo dupinfo freeinfo fabric strerror".split()):
        slots[cast(cython.int, index)] = symbol(handle, b"fi_" + call)
    version: uint32_t = calls.version()
    if version < OLDEST:
        raise UnavailableError(
            f"libfabric is version {version >> 16}.{version & 0xFFFF}, and 1.17 or later is needed"
        )
    found: pointer[fi_info] = NULL
    hints = new_hints(False)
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
    return UnavailableError(f"libfabric's {call} failed: {text}")


@cython.final
@cython.cclass
class Provider:
    """One configuration of a provider, as `fi_getinfo` returned it."""

    def __dealloc__(self) -> None:
        if self.info != NULL:
            calls.freeinfo(self.info)


def choices(host: str | None, devices: bint) -> list:
    """Lists the configurations, best first. With a `host`, only those that can listen there."""
    load()
    saved = cython.declare(Signals)
    found: pointer[fi_info] = NULL
    encoded: bytes = (host or "").encode()
    node: p_const_char = cast(p_const_char, encoded) if host else NULL
    flags: uint64_t = ofi.FI_SOURCE if host else 0
    hints = new_hints(devices)
    version: uint32_t = min(loaded, cast(uint32_t, WITH_DMABUF))
    with cython.nogil:
        enter(address(saved))
        calls.getinfo(version, node, NULL, flags, hints, address(found))
        leave(address(saved))
    try:
        listed, info = [], found
        while info != NULL:
            if info.domain_attr.mr_key_size <= 8:
                listed.append(new_choice(info))
            info = info.next
        return listed
    finally:
        calls.freeinfo(hints)
        calls.freeinfo(found)


def open_fabric(choice: Provider, fabric: pointer[pointer[ofi.fid_fabric]]) -> cython.int:
    return calls.fabric(choice.info.fabric_attr, fabric, NULL)


@cython.cfunc
@cython.exceptval(check=True)
def new_hints(devices: bint) -> pointer[fi_info]:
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
    choice.takes_devices = info.caps & ofi.FI_HMEM != 0
    choice.takes_dmabuf = choice.takes_devices and loaded >= WITH_DMABUF
    return choice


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
