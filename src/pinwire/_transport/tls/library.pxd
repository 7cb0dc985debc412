# The part of OpenSSL's ABI that pinwire uses, so that the build needs none of its headers. It is
# the same in versions 3 and 4.

from libc.stdint cimport uint64_t

cdef enum:
    TLS1_3_VERSION = 0x0304
    SSL_CTRL_SET_SESS_CACHE_MODE = 44
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123
    SSL_OP_ALLOW_NO_DHE_KEX = 1 << 10
    SSL_VERIFY_PEER = 1
    SSL_KEY_UPDATE_NOT_REQUESTED = 0
    BIO_TYPE_SOURCE_SINK = 0x0400
    BIO_CTRL_FLUSH = 11
    BIO_FLAGS_READ = 1
    BIO_FLAGS_SHOULD_RETRY = 8
    OPENSSL_VERSION = 0

ctypedef int (*UsePsk)(
    void* ssl, void* digest, const char** identity, size_t* size, void** psk
) noexcept nogil
ctypedef int (*FindPsk)(void* ssl, const char* identity, size_t size, void** psk) noexcept nogil
ctypedef int (*BioTransfer)(void* bio, char* data, int size) noexcept nogil
ctypedef long (*BioControl)(void* bio, int command, long number, void* argument) noexcept nogil

# In the order of `library.SYMBOLS`.
cdef struct OpenSslCalls:
    const char* (*OpenSSL_version)(int which) noexcept nogil
    unsigned long (*ERR_peek_last_error)() noexcept nogil
    const char* (*ERR_reason_error_string)(unsigned long code) noexcept nogil
    void (*ERR_clear_error)() noexcept nogil

    void* (*BIO_meth_new)(int kind, const char* name) noexcept nogil
    int (*BIO_meth_set_read)(void* method, BioTransfer read) noexcept nogil
    int (*BIO_meth_set_write)(void* method, BioTransfer write) noexcept nogil
    int (*BIO_meth_set_ctrl)(void* method, BioControl control) noexcept nogil
    void* (*BIO_new)(void* method) noexcept nogil
    void (*BIO_set_data)(void* bio, void* data) noexcept nogil
    void* (*BIO_get_data)(void* bio) noexcept nogil
    void (*BIO_set_flags)(void* bio, int flags) noexcept nogil
    void (*BIO_clear_flags)(void* bio, int flags) noexcept nogil

    void* (*TLS_method)() noexcept nogil
    void* (*SSL_CTX_new)(void* method) noexcept nogil
    void (*SSL_CTX_free)(void* context) noexcept nogil
    long (*SSL_CTX_ctrl)(void* context, int command, long number, void* argument) noexcept nogil
    uint64_t (*SSL_CTX_clear_options)(void* context, uint64_t options) noexcept nogil
    int (*SSL_CTX_set_ciphersuites)(void* context, const char* names) noexcept nogil
    int (*SSL_CTX_set_num_tickets)(void* context, size_t count) noexcept nogil
    void (*SSL_CTX_set_psk_use_session_callback)(void* context, UsePsk use) noexcept nogil
    void (*SSL_CTX_set_psk_find_session_callback)(void* context, FindPsk find) noexcept nogil

    void* (*SSL_SESSION_new)() noexcept nogil
    void (*SSL_SESSION_free)(void* psk) noexcept nogil
    int (*SSL_SESSION_set1_master_key)(void* psk, const char* key, size_t size) noexcept nogil
    int (*SSL_SESSION_set_cipher)(void* psk, void* cipher) noexcept nogil
    int (*SSL_SESSION_set_protocol_version)(void* psk, int version) noexcept nogil
    void* (*SSL_CIPHER_find)(void* ssl, const char* code) noexcept nogil
    const char* (*SSL_CIPHER_get_name)(void* cipher) noexcept nogil

    void* (*SSL_new)(void* context) noexcept nogil
    void (*SSL_free)(void* ssl) noexcept nogil
    void (*SSL_set_bio)(void* ssl, void* reading, void* writing) noexcept nogil
    void* (*SSL_get_rbio)(void* ssl) noexcept nogil
    void (*SSL_set_verify)(void* ssl, int mode, void* callback) noexcept nogil
    void (*SSL_set_connect_state)(void* ssl) noexcept nogil
    void (*SSL_set_accept_state)(void* ssl) noexcept nogil
    int (*SSL_do_handshake)(void* ssl) noexcept nogil
    int (*SSL_session_reused)(void* ssl) noexcept nogil
    const char* (*SSL_get_version)(void* ssl) noexcept nogil
    void* (*SSL_get_current_cipher)(void* ssl) noexcept nogil
    int (*SSL_read)(void* ssl, void* data, int size) noexcept nogil
    int (*SSL_pending)(void* ssl) noexcept nogil
    int (*SSL_write)(void* ssl, const void* data, int size) noexcept nogil
    int (*SSL_key_update)(void* ssl, int kind) noexcept nogil

cdef OpenSslCalls calls

cdef void enter() noexcept nogil
cdef void leave() noexcept nogil
cdef const char* take_error() noexcept nogil
