"""The standard library's TLS sockets, on loopback."""

import socket
import ssl
import subprocess

from benchmarks.links.base import Link

NEW_CERTIFICATE = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost"


class Ssl(Link):
    """Both sides know each message's size, so it sends no header."""

    def open(self):
        pem = self.path("certificate")
        if self.first:
            command = [*NEW_CERTIFICATE.split(), "-keyout", pem, "-out", pem]
            subprocess.run(command, check=True, capture_output=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            with socket.create_server(("127.0.0.1", 0)) as door:
                self.exchange(door.getsockname())
                self.socket = context.wrap_socket(door.accept()[0], server_side=True)
        else:
            sock = socket.create_connection(self.exchange(None))
            context = ssl.create_default_context(cafile=pem)
            self.socket = context.wrap_socket(sock, server_hostname="localhost")
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        assert self.socket.cipher()[0] == "TLS_AES_128_GCM_SHA256"
        self.send = self.socket.sendall

    def close(self):
        self.socket.close()

    def recv_into(self, array):
        read, size = self.socket.read, array.nbytes
        done = read(size, array)
        if done < size:
            view = memoryview(array)
            while done < size:
                count = read(size - done, view[done:])
                if not count:
                    raise EOFError
                done += count
