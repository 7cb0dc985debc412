"""Finds a group's other ranks on this host, and shares one file of memory with them.

No host name is trusted. Every rank tries to bind the same abstract Unix socket, whose name derives
from the group's secret. The one that succeeds makes the file, and hands it to those that connect.
"""

import errno
import hmac
import os
import socket
import struct
import time
from collections.abc import Generator
from contextlib import ExitStack

from pinwire._linux import fork
from pinwire._transport.shm.group_segment import HostFile, create_file
from pinwire._util.deadline import Deadline
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire._util.unpatched import Socket, select
from pinwire._wireup.acceptor import shared_acceptor

_ANSWER = struct.Struct("32sQ")  # the owner's proof, and the number that names the file


def join(
    secret: bytes, rank: int, size: int, is_alone: bool, deadline: Deadline, cleanup: ExitStack
) -> tuple[HostFile, int]:
    """Returns the file, and a number that names it. Its maker hands it out until `cleanup`."""
    name = b"\0pinwire-group/" + _derive(secret, b"name")[:16].hex().encode()
    number = int.from_bytes(os.urandom(8)) >> 1
    while not is_alone:
        try:
            server = _open_socket(cleanup)
            server.bind(name)
        except PermissionError:  # a sandbox may forbid Unix sockets
            break
        except OSError as error:
            reraise_interrupt(error)
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return _serve(server, secret, _create(rank, size), number, cleanup), number
        with suppress(ConnectionError, BlockingIOError), ExitStack() as attempt:
            return _fetch(_open_socket(attempt), name, secret, rank, size, deadline)
        if deadline.left() == 0:
            raise TimeoutError
        time.sleep(0.001)  # the owner has bound the name, but does not listen yet
    return _create(rank, size), number


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(secret, purpose, "sha256")


def _open_socket(cleanup: ExitStack) -> socket.socket:
    sock = cleanup.enter_context(Socket(socket.AF_UNIX))
    cleanup.callback(fork.forget, fork.close_on_fork(sock.fileno()))
    sock.setblocking(False)
    return sock


def _create(rank: int, size: int) -> HostFile:
    fd = create_file(size)
    try:
        file = HostFile(fd, rank, size)
    finally:
        os.close(fd)
    file.reserve(size)  # for the first group
    return file


def _serve(
    server: socket.socket, secret: bytes, file: HostFile, number: int, cleanup: ExitStack
) -> HostFile:
    server.listen(socket.SOMAXCONN)

    def hand_over(client: socket.socket) -> Generator[None, None, None]:
        proof = None
        while proof is None:
            try:
                proof = client.recv(32)
            except BlockingIOError:
                yield
        if hmac.compare_digest(proof, _derive(secret, b"client")):
            answer = _ANSWER.pack(_derive(secret, b"owner"), number)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file.fd)
            client.sendmsg([answer], [rights], socket.MSG_NOSIGNAL)

    cleanup.callback(shared_acceptor().close, server)
    shared_acceptor().open(server, "a group's shared memory", hand_over)
    return file


def _fetch(
    sock: socket.socket, name: bytes, secret: bytes, rank: int, size: int, deadline: Deadline
) -> tuple[HostFile, int]:
    sock.connect(name)
    sock.sendall(_derive(secret, b"client"), socket.MSG_NOSIGNAL)
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    while not poller.poll(deadline.at_most(0.1) * 1000):
        if deadline.left() == 0:
            raise TimeoutError
    answer, fds, flags, _ = socket.recv_fds(sock, _ANSWER.size, 1, socket.MSG_CMSG_CLOEXEC)
    try:
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if len(answer) != _ANSWER.size or not fds:
            raise ConnectionResetError
        proof, number = _ANSWER.unpack(answer)
        if not hmac.compare_digest(proof, _derive(secret, b"owner")):
            raise ConnectionResetError
        return HostFile(fds[0], rank, size), number
    finally:
        for fd in fds:
            os.close(fd)
