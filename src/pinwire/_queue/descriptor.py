"""A file descriptor that several objects can share, and that can go to another process."""

import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any


class OwnedDescriptor:
    """Closes `fd` when the last reference goes, so a call that is under way keeps it open."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def fileno(self) -> int:
        return self.fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnedDescriptor.from_copy, (DupFd(self.fd),)

    @staticmethod
    def from_copy(copy: Any) -> "OwnedDescriptor":
        """Takes what `DupFd` made in another process."""
        descriptor = OwnedDescriptor(copy.detach())
        os.set_inheritable(descriptor.fd, False)
        return descriptor
