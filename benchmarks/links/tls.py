"""The standard library's TLS sockets, on loopback."""

import socket
import ssl

import trustme

from benchmarks.links.base import Link


class Ssl(Link):
    """Both sides know each message's size, so it sends no header."""

    def open(self):
        pem = self.path("certificate")
        if self.first:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(pem)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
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
