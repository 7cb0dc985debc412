"""What a finished send or receive reports."""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._api.arguments import tag_to_int
from cython.cimports.pinwire._protocol.match_queue import Tag

from pinwire._api import reports


@cython.final
@cython.freelist(128)
@cython.cclass
class Status:
    """What was transferred: `tag`, `nbytes`, `path` and, for a receive, `value`."""

    @property
    def tag(self) -> int:
        """The message's tag."""
        return tag_to_int(self.raw_tag)

    @property
    def path(self) -> str:
        """How most of the bytes moved, such as "inline", "stream" or "mapped"."""
        return reports.PATHS[self.raw_path]

    def __repr__(self) -> str:
        return f"Status(tag={self.tag}, nbytes={self.nbytes}, path={self.path!r})"


def new_status(tag: Tag, path: cython.int, nbytes: uint64_t, value: object) -> Status:
    status: Status = Status.__new__(Status)
    status.raw_tag, status.raw_path, status.nbytes, status.value = tag, path, nbytes, value
    return status
