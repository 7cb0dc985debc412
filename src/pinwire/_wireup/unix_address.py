"""Addresses, and the Unix sockets that `shm://` stands for."""

import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire._util.unpatched import Socket
from pinwire._util.warn import warn
from pinwire._wireup.tcp_address import FORM, HostAddress, join

_PREFIX = b"\0pinwire/"
_MAX_PATH = 107
_MAX_NAME = _MAX_PATH - len(_PREFIX)
_MAX_FILE_NAME = 80  # leaves room for /proc/self/fd/N/
_LOCK_TIMEOUT = 1.0
_FORMS = f"shm://name, shm:///folder/file or {FORM}"


Where = str | os.PathLike[str] | tuple[str, int]


def parse(address: object) -> "Address | HostAddress":
    if isinstance(address, os.PathLike):
        address = f"shm://{Path(os.fsdecode(address)).expanduser().absolute()}"
    elif isinstance(address, tuple | list) and len(address) == 2 and isinstance(address[0], str):
        host, port = address
        address = f"tcp://{join(host.strip().removeprefix('[').removesuffix(']'), port)}"
    if not isinstance(address, str):
        raise TypeError(
            f"an address must be a str ({_FORMS}), a Path or (host, port); "
            f"got {type(address).__name__}"
        )
    scheme, separator, rest = address.strip().partition("://")
    if scheme.lower() == "tcp" and separator:
        return HostAddress.parse(address, rest.removesuffix("/"))
    return Address.parse(address)


@dataclass(frozen=True)
class Address:
    """A name in the abstract namespace or, if it starts with a slash, a socket file."""

    name: str

    @classmethod
    def parse(cls, address: str) -> "Address":
        scheme, _, name = address.strip().partition("://")
        if scheme.lower() != "shm" or not name or "\0" in name or name.endswith("/"):
            raise ValueError(f"an address must be {_FORMS}; got {address!r}")
        parsed = cls(name)
        size = len(os.fsencode(name))
        if not parsed.is_file and size > _MAX_NAME:
            raise ValueError(f"the name in {address!r} has {size} bytes; the most is {_MAX_NAME}")
        if size > _MAX_PATH and len(os.fsencode(os.path.basename(name))) > _MAX_FILE_NAME:
            raise ValueError(f"the file name in {address!r} is over {_MAX_FILE_NAME} bytes")
        if not parsed.is_file and _looks_like_a_path(name):
            warn(
                f"{address!r} is a name in this network namespace, and not a file. For a file, "
                "give a pathlib.Path, or the absolute path after shm://, as in shm:///folder/file"
            )
        return parsed

    def __str__(self) -> str:
        return f"shm://{self.name}"

    @property
    def is_file(self) -> bool:
        return self.name.startswith("/")

    def connect(self, sock: socket.socket) -> None:
        with self._short_path() as path:
            sock.connect(path)

    def listen(self, sock: socket.socket, open_to_all: bool) -> os.stat_result | None:
        """Listens at the address. Returns the socket file's stat, for `remove`, or None."""
        try:
            if self.is_file:
                return self._listen_at_file(sock, open_to_all)
            sock.bind(_PREFIX + os.fsencode(self.name))
            sock.listen(socket.SOMAXCONN)
        except OSError as error:
            reraise_interrupt(error)
            cause = "another listener has it" if error.errno == errno.EADDRINUSE else error.strerror
            raise OSError(error.errno, f"cannot listen at {self}: {cause}") from None
        return None

    def remove(self, identity: os.stat_result) -> None:
        with suppress(OSError):
            if os.path.samestat(os.lstat(self.name), identity):
                os.unlink(self.name)

    def _listen_at_file(self, sock: socket.socket, open_to_all: bool) -> os.stat_result:
        # Without the lock, two new listeners could each remove the other's file as stale.
        with _locked(os.path.dirname(self.name)):
            self._remove_if_dead()
            with self._short_path() as path:
                sock.bind(path)
            sock.listen(socket.SOMAXCONN)
            if open_to_all:
                os.chmod(self.name, 0o666)
            return os.lstat(self.name)

    def _remove_if_dead(self) -> None:
        with suppress(FileNotFoundError, BlockingIOError), Socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(self.name).st_mode):
                raise OSError(errno.EEXIST, "something that is not a socket has that name")
            probe.setblocking(False)
            try:
                self.connect(probe)
            except ConnectionRefusedError:
                os.unlink(self.name)

    @contextmanager
    def _short_path(self) -> Iterator[bytes]:
        """Yields a path within a socket's 107 bytes, reaching a deep folder by its descriptor."""
        path = os.fsencode(self.name)
        if not self.is_file or len(path) <= _MAX_PATH:
            yield path if self.is_file else _PREFIX + path
            return
        folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
        try:
            yield b"/proc/self/fd/%d/%s" % (folder, os.path.basename(path))
        finally:
            os.close(folder)


def _looks_like_a_path(name: str) -> bool:
    first, slash, _ = name.partition("/")
    return bool(slash) and (first.startswith(("~", "$")) or os.path.isdir(f"/{first}"))


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Locks the folder, but goes on without the lock if it is unreadable or stays locked."""
    with ExitStack() as stack:
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            deadline = time.monotonic() + _LOCK_TIMEOUT
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.001)
                else:
                    stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # a forked child may share fd
                    break
        yield
