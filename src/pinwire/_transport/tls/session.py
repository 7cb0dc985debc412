"""One end of a TLS connection: its settings, its handshake, and its use until a link takes it."""

import os

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_void, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._transport.tls import library, records
from cython.cimports.pinwire._transport.tls.library import calls
from cython.cimports.pinwire._transport.tls.records import BATCH, KEY_SIZE, MAX_RECORD, Records
from cython.cimports.posix.uio import iovec

from pinwire._transport.tls.library import load_library
from pinwire.errors import ProtocolError, UnavailableError

context = cython.declare(p_void, NULL)
bio_method = cython.declare(p_void, NULL)


def prepare() -> str:
    """Loads OpenSSL and sets it up, once. Returns its name and version."""
    global context, bio_method
    name = load_library()
    if context == NULL:
        library.enter()
        if bio_method == NULL:
            bio_method = records.new_bio_method()
        context = NULL if bio_method == NULL else new_context()
        reason = library.take_error()
        library.leave()
        if context == NULL:
            raise UnavailableError(f"{name} cannot do TLS 1.3 with AES-128-GCM: {reason.decode()}")
    return name


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def new_context() -> p_void:
    made = calls.SSL_CTX_new(calls.TLS_method())
    if made == NULL:
        return NULL
    # The system's configuration may allow a handshake without forward secrecy.
    calls.SSL_CTX_clear_options(made, library.SSL_OP_ALLOW_NO_DHE_KEX)
    calls.SSL_CTX_ctrl(made, library.SSL_CTRL_SET_SESS_CACHE_MODE, 0, NULL)
    calls.SSL_CTX_set_psk_use_session_callback(made, use_psk)
    calls.SSL_CTX_set_psk_find_session_callback(made, find_psk)
    oldest: cython.long = library.TLS1_3_VERSION
    if (
        calls.SSL_CTX_ctrl(made, library.SSL_CTRL_SET_MIN_PROTO_VERSION, oldest, NULL)
        and calls.SSL_CTX_set_ciphersuites(made, b"TLS_AES_128_GCM_SHA256")
        and calls.SSL_CTX_set_num_tickets(made, 0)
    ):
        return made
    calls.SSL_CTX_free(made)
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def use_psk(
    ssl: p_void,
    digest: p_void,
    identity: pointer[p_const_char],
    size: pointer[cython.size_t],
    psk: pointer[p_void],
) -> cython.int:
    identity[0], size[0] = b"pinwire", 7
    return find_psk(ssl, identity[0], size[0], psk)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_psk(
    ssl: p_void, identity: p_const_char, size: cython.size_t, psk: pointer[p_void]
) -> cython.int:
    """Gives OpenSSL the connection's key. There is only one, so the identity does not matter."""
    key: p_char = cast(pointer[Records], calls.BIO_get_data(calls.SSL_get_rbio(ssl))).key
    cipher = calls.SSL_CIPHER_find(ssl, b"\x13\x01")  # TLS_AES_128_GCM_SHA256
    made = calls.SSL_SESSION_new()
    if (
        made != NULL
        and cipher != NULL
        and calls.SSL_SESSION_set1_master_key(made, key, KEY_SIZE)
        and calls.SSL_SESSION_set_cipher(made, cipher)
        and calls.SSL_SESSION_set_protocol_version(made, library.TLS1_3_VERSION)
    ):
        psk[0] = made
        return 1
    calls.SSL_SESSION_free(made)
    return 0


@cython.final
@cython.cclass
class Session:
    """Its methods never wait. As a socket's do, they raise BlockingIOError instead."""

    def __init__(
        self, fd: cython.int, key: bytes, is_client: bint, records_per_key: uint64_t
    ) -> None:
        """The socket stays the caller's."""
        prepare()
        assert len(key) == KEY_SIZE
        state = address(self.records)
        state.layer.send, state.layer.recv = records.send, records.recv
        state.fd, state.records_per_key = fd, records_per_key
        memcpy(state.key, cast(p_char, key), KEY_SIZE)
        state.gathered = cast(p_char, malloc(MAX_RECORD + 2 * BATCH))
        library.enter()
        state.ssl = NULL if state.gathered == NULL else calls.SSL_new(context)
        bio = NULL if state.ssl == NULL else calls.BIO_new(bio_method)
        if bio != NULL:
            state.incoming.data = state.gathered + MAX_RECORD
            state.outgoing.data = state.incoming.data + BATCH
            calls.BIO_set_data(bio, state)
            calls.SSL_set_bio(state.ssl, bio, bio)
            if is_client:
                # No authority is trusted, so this refuses a server that offers a certificate.
                calls.SSL_set_verify(state.ssl, library.SSL_VERIFY_PEER, NULL)
                calls.SSL_set_connect_state(state.ssl)
            else:
                calls.SSL_set_accept_state(state.ssl)
        calls.ERR_clear_error()
        library.leave()
        if bio == NULL:
            raise MemoryError("cannot allocate the state of an encrypted connection")

    def __dealloc__(self) -> None:
        self.release()

    def release(self) -> cython.void:
        """Sends nothing, so a forked child may call it too."""
        if self.records.ssl != NULL:
            library.enter()
            calls.SSL_free(self.records.ssl)
            library.leave()
        free(self.records.gathered)
        self.records.ssl = self.records.gathered = NULL

    def do_handshake(self) -> None:
        state = address(self.records)
        records.begin_reading(state)
        library.enter()
        is_done: bint = calls.SSL_do_handshake(state.ssl) == 1
        if not is_done:
            records.note_failure(state)
        elif not calls.SSL_session_reused(state.ssl):  # which is true of a pre-shared key
            is_done, state.failure = False, b"the peer did not use the key"
        library.leave()
        # After a failure this sends the alert, which keeps a client from trying again.
        if not records.flush(state) and state.failure == NULL:
            raise self.explain()
        if not is_done:
            records.report_no_input(state)
            raise self.explain()
        memset(state.key, 0, KEY_SIZE)
        self.version = calls.SSL_get_version(state.ssl).decode()
        self.cipher = calls.SSL_CIPHER_get_name(calls.SSL_get_current_cipher(state.ssl)).decode()

    def sendall(self, data: bytes, flags: cython.int) -> None:
        """For a few bytes, which the kernel takes at once. The flags are always MSG_NOSIGNAL."""
        run = iovec(cast(p_char, data), len(data))
        if records.send(address(self.records.layer), address(run), 1) < len(data):
            raise self.explain()

    def recv(self, size: cython.size_t) -> bytes:
        data = bytearray(size)
        run = iovec(cast(p_char, data), size)
        received: int64_t = records.recv(address(self.records.layer), address(run), 1)
        if received < 0:
            raise self.explain()
        return bytes(data[:received])

    def explain(self) -> object:
        """Returns the exception for a call that has just failed."""
        code: cython.int = errno.errno
        if self.records.failure != NULL:
            return ProtocolError(
                f"TLS failed ({self.records.failure.decode()}), although both ends hold the "
                "authkey; something between them may be changing the traffic"
            )
        if not code:
            return ConnectionResetError("the peer hung up during the handshake")
        return OSError(code, os.strerror(code))
