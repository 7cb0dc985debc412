"""TLS 1.3 over the socket transport, by the system's OpenSSL."""
