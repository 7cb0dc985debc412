"""Loads OpenSSL, and keeps a fork from happening in the middle of a call to it."""

import os

import cython
from cython import NULL, address, cast, p_const_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t
from cython.cimports.pinwire._linux.atomics import Mutex, add, fence, load, lock, swap, unlock
from cython.cimports.pinwire._linux.syscalls import futex_block, futex_wake, pthread_atfork
from cython.cimports.pinwire._transport.tls.library import OPENSSL_VERSION, OpenSslCalls
from cython.cimports.posix.dlfcn import RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

from pinwire.errors import UnavailableError

SYMBOLS = b"""
    OpenSSL_version ERR_peek_last_error ERR_reason_error_string ERR_clear_error BIO_meth_new
    BIO_meth_set_read BIO_meth_set_write BIO_meth_set_ctrl BIO_new BIO_set_data BIO_get_data
    BIO_set_flags BIO_clear_flags TLS_method SSL_CTX_new SSL_CTX_free SSL_CTX_ctrl
    SSL_CTX_clear_options SSL_CTX_set_ciphersuites SSL_CTX_set_num_tickets
    SSL_CTX_set_psk_use_session_callback SSL_CTX_set_psk_find_session_callback SSL_SESSION_new
    SSL_SESSION_free SSL_SESSION_set1_master_key SSL_SESSION_set_cipher
    SSL_SESSION_set_protocol_version SSL_CIPHER_find SSL_CIPHER_get_name SSL_new SSL_free
    SSL_set_bio SSL_get_rbio SSL_set_verify SSL_set_connect_state SSL_set_accept_state
    SSL_do_handshake SSL_session_reused SSL_get_version SSL_get_current_cipher SSL_read SSL_pending
    SSL_write SSL_key_update
"""

calls = cython.declare(OpenSslCalls)
is_loaded = cython.declare(cython.bint, False)
guard = cython.declare(Mutex)  # held across a fork
is_forking = cython.declare(uint32_t, 0)
callers = cython.declare(uint32_t, 0)  # the threads between `enter` and `leave`


def load_library() -> str:
    """Returns the library's name and version."""
    global is_loaded
    if not is_loaded:
        handle = dlopen(b"libssl.so.3", RTLD_NOW | RTLD_LOCAL)
        if handle == NULL:
            error = unavailable()
            handle = dlopen(b"libssl.so.4", RTLD_NOW | RTLD_LOCAL)
            if handle == NULL:
                raise error
        names = SYMBOLS.split()
        assert len(names) * sizeof(p_void) == sizeof(OpenSslCalls)
        slots = cast(pointer[p_void], address(calls))
        index: cython.int
        for index, name in enumerate(names):
            slots[index] = dlsym(handle, name)
            if slots[index] == NULL:
                raise unavailable()
        is_loaded = True
    return calls.OpenSSL_version(OPENSSL_VERSION).decode()


@cython.cfunc
def unavailable() -> object:
    reason: bytes = dlerror()
    return UnavailableError(
        f"encryption needs OpenSSL 3 or 4, which cannot be loaded: {os.fsdecode(reason)}"
    )


def take_error() -> p_const_char:
    """Returns why a call has failed. It empties the thread's queue, which `ssl` reads too."""
    reason = calls.ERR_reason_error_string(calls.ERR_peek_last_error())
    calls.ERR_clear_error()
    if reason == NULL:
        return b"no reason given"
    return reason


def enter() -> cython.void:
    """Precedes calls to OpenSSL, whose global locks a forked child could otherwise inherit held.

    Until `leave`, the thread must run no Python code, and wait for nothing.
    """
    while True:
        add(address(callers), 1)
        fence()  # either we see `is_forking`, or `before_fork` sees us
        if not load(address(is_forking)):
            return
        leave()
        lock(address(guard))
        unlock(address(guard))


def leave() -> cython.void:
    add(address(callers), -1)
    fence()
    if load(address(is_forking)):
        futex_wake(address(callers))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))
    swap(address(is_forking), 1)
    fence()
    while count := load(address(callers)):
        futex_block(address(callers), count)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    swap(address(is_forking), 0)
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global is_forking, callers
    is_forking = callers = guard.state = guard.waiters = 0


pthread_atfork(before_fork, in_parent, in_child)
